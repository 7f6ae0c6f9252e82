"""Autograd around a compiled module gives what it does in eager."""

import copy
import gc
import weakref

import pytest
import torch
from cases import Program
from ranks import on_ranks
from reference import assert_close, assert_same_gradients, assert_same_state, plan_for
from small import LAYOUTS, mean_over_batches, own_batch, rows
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import shardwright as sw


def layers(m, x):
    low = m.a(x).tanh()
    high = m.b(m.norm(low)).tanh()
    return m.c(high).square().sum(), high, low


def net(body=layers, **parts):
    torch.manual_seed(0)
    return Program(
        body, a=nn.Linear(4, 8), b=nn.Linear(8, 8), c=nn.Linear(8, 4), norm=nn.LayerNorm(8), **parts
    )


def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    loss = model(x)[0]
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    return loss + (slope.norm(dim=1) - 1).square().sum(), slope


def third_derivative(model, x):
    x = x.clone().requires_grad_()
    value = model(x)[0]
    for _ in range(2):
        value = torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
    return value, value


def hooks_that_change_gradients(model, x):
    loss, high, low = model(x)
    seen = []
    low.register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(-0.1, 0.1))
    high.register_hook(lambda gradient: gradient * 0.5)
    high.register_hook(lambda gradient: gradient * 0).remove()
    return loss + high.sum(), lambda: seen[0]


def retained_outputs(model, x):
    loss, high, low = model(x)
    high.retain_grad(), low.retain_grad()
    return loss + low.sum(), lambda: torch.cat([high.grad, low.grad])


def gradient_of_an_output(model, x):
    loss, high, low = model(x)
    slopes = torch.autograd.grad(loss + high.sum(), [low, high], create_graph=True)
    return loss + slopes[0].square().sum(), torch.cat(slopes)


def gradient_at_an_edge(model, x):
    loss, high, _ = model(x)
    high.retain_grad()
    (slope,) = torch.autograd.grad(
        loss + high.sum(), torch.autograd.graph.get_gradient_edge(high), retain_graph=True
    )
    return loss, lambda: torch.cat([slope, high.grad]) * high.retains_grad


def batched_jacobian(model, x):
    return model(x)[0], torch.autograd.functional.jacobian(lambda x: model(x)[1], x, vectorize=True)


def activation_from_a_removed_hook(model, x):
    kept = {}
    with model.b.register_forward_hook(lambda module, args, output: kept.update(b=output)):
        loss = model(x)[0]
    return loss, torch.autograd.grad(loss, kept["b"], retain_graph=True)[0]


def hook_on_an_unused_weight(model, x):
    model.c.weight.register_hook(lambda gradient: gradient * 2)
    model(x)[1].sum().backward()
    return model(x)[0], x


def other_weights(model, x):
    model(x)
    scale = torch.tensor(0.5, requires_grad=True)
    weights = {name: parameter * scale for name, parameter in model.named_parameters()}
    plain = {name: torch.ones(parameter.shape) * scale for name, parameter in model.named_parameters()}
    copies = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    losses = [torch.func.functional_call(model, given, x)[0] for given in (weights, plain, copies)]
    return sum(losses), lambda: torch.stack([*losses, scale.grad])


def checkpointed(model, x):
    # The second size compiles a program that would fit the first call too.
    loss = sum(checkpoint(model, part, use_reentrant=False)[0] for part in (x, x[:2]))
    return loss + checkpoint(model, x.clone().requires_grad_(), use_reentrant=True)[0], loss


def offloaded(model, x):
    with torch.autograd.graph.save_on_cpu():
        loss = model(x)[0]
    return loss, loss


def hooks_on_every_output(model, x):
    loss, high, low = outputs = model(x)
    seen = []
    for index, output in enumerate(outputs):
        output.register_hook(lambda gradient, index=index: seen.append(gradient.sum() + 1000 * index))
    low.retain_grad()
    for root, inputs in [(loss + low.sum(), model.c.weight), (loss, high), (high.sum(), model.a.bias)]:
        torch.autograd.grad(root, inputs, retain_graph=True)
    assert low.grad.ne(0).any()
    return loss, lambda: torch.stack([*seen, low.grad.sum()])


def hooks_on_several_outputs_at_once(model, x):
    loss, high, low = model(x)
    seen = []

    def note(gradients):
        seen.extend(torch.tensor(-7.0) if gradient is None else gradient.sum() for gradient in gradients)

    torch.autograd.graph.register_multi_grad_hook([high, low, model.a.weight, model.c.bias], note)
    torch.autograd.graph.register_multi_grad_hook([high], lambda gradient: note([gradient]), mode="any")
    with torch.autograd.graph.register_multi_grad_hook([loss, high], note):
        low.sum().backward(retain_graph=True)
    loss.backward(inputs=[model.b.weight], retain_graph=True)
    return loss, lambda: torch.stack(seen).sort().values


def backward_in_two_halves(model, x):
    loss, high, _ = model(x)
    slope, of_head = torch.autograd.grad(loss, [high, model.c.weight])
    return (high * slope).sum(), of_head


def backward_up_to_an_output(model, x):
    loss, high, low = model(x)
    (loss + high.sum()).backward(inputs=[high], retain_graph=True)
    loss.backward(inputs=[low, model.b.bias])
    return model(x)[0], lambda: torch.cat([high.grad, low.grad])


def watched_outputs_in_a_penalty(model, x, order=1):
    x = x.clone().requires_grad_()
    value, high, low = model(x)
    high.register_hook(lambda gradient: gradient.tanh() * 2)
    low.retain_grad()
    for _ in range(order):
        value = value + torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
    return value, lambda: low.grad.detach()


def watched_outputs_in_a_third_derivative(model, x):
    return watched_outputs_in_a_penalty(model, x, order=2)


SCRIPTS = [
    watched_outputs_in_a_penalty,
    watched_outputs_in_a_third_derivative,
    hooks_on_every_output,
    hooks_on_several_outputs_at_once,
    backward_in_two_halves,
    backward_up_to_an_output,
    gradient_penalty,
    third_derivative,
    hooks_that_change_gradients,
    retained_outputs,
    gradient_of_an_output,
    checkpointed,
    offloaded,
    gradient_at_an_edge,
    batched_jacobian,
    activation_from_a_removed_hook,
    other_weights,
    hook_on_an_unused_weight,
]


def run(script, model, x):
    loss, seen = script(model, x)
    loss.backward()
    return seen() if callable(seen) else seen


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
def test_compiled_whole(script):
    model, eager = sw.compile(net()), net()
    for seed in range(2):
        assert_close(run(script, model, rows(seed)), run(script, eager, rows(seed)), tolerance=1e-4)
        assert_same_gradients(model, eager, tolerance=1e-4)


@pytest.mark.parametrize("axes", LAYOUTS, ids=str)
def test_sharded(axes):
    def mean_gradients(script, mesh):
        def gradients(x):
            run(script, eager := net(), x)
            return torch.cat([parameter.grad.flatten() for parameter in eager.parameters()])

        return mean_over_batches(mesh, gradients)

    def work(mesh):
        model = sw.compile(net(), mesh, plan_for(mesh))
        with torch.inference_mode():
            model(own_batch(mesh))
        for script in (
            gradient_penalty,
            hooks_that_change_gradients,
            retained_outputs,
            watched_outputs_in_a_penalty,
            checkpointed,
            other_weights,
        ):
            model.zero_grad()
            x = own_batch(mesh)
            assert_close(run(script, model, x), run(script, net(), x), script.__name__, 1e-4)
            ours = torch.cat([parameter.grad.full_tensor().flatten() for parameter in model.parameters()])
            assert_close(ours, mean_gradients(script, mesh), script.__name__, 1e-4)

    on_ranks(axes, work)


def test_a_second_derivative_in_the_parameters():
    model, eager = sw.compile(net()), net()
    for module in (model, eager):
        gradients = torch.autograd.grad(module(rows(0))[0], list(module.parameters()), create_graph=True)
        sum(gradient.square().sum() for gradient in gradients).backward()
    assert_same_gradients(model, eager, tolerance=1e-4)


def test_double_backward_repeats_dropout_and_no_effects():
    def body(m, x):
        return m.c(nn.functional.dropout(m.spectral(m.stats(m.a(x))))).square().sum()

    def make():
        return net(
            body, stats=nn.BatchNorm1d(8), spectral=nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        )

    eager = make()
    model, x = sw.compile(copy.deepcopy(eager)), rows(0).requires_grad_()
    loss = model(x)
    (with_graph,) = torch.autograd.grad(loss, x, create_graph=True)
    assert_close(with_graph.detach(), torch.autograd.grad(loss, x)[0], tolerance=1e-4)
    eager(x)
    assert_same_state(model, eager)


def test_double_backward_after_the_model_has_changed_is_refused():
    model, x = sw.compile(net(lambda m, x: m.a(x).pow(m.power).sum(), power=2)), rows(0).requires_grad_()
    loss, model.power = model(x), 3
    with pytest.raises(sw.ShardwrightError, match="has changed since"):
        torch.autograd.grad(loss, x, create_graph=True)


class History:
    def __init__(self):
        self.past, self.rows = torch.ones(1, 4), []


@pytest.mark.parametrize(
    "script",
    [gradient_penalty, hooks_that_change_gradients, pytest.param(third_derivative, marks=pytest.mark.slow)],
)
def test_derivatives_see_the_state_that_forward_saw(script):
    def body(m, x, history):
        m.calls += 1
        history.past = torch.cat([history.past, x.detach()])
        history.rows.append(len(history.past))
        return layers(m, x * m.calls / history.rows[-1] + history.past.mean(0))

    def train(model):
        history = History()

        def twice(x):
            first = model(x, history)
            model(x * 2, history)
            return first

        return run(script, twice, rows(0)), model.calls, history.rows, history.past

    model, eager = sw.compile(net(body, calls=0)), net(body, calls=0)
    torch.testing.assert_close(train(model), train(eager), rtol=1e-4, atol=1e-4)
    assert_same_gradients(model, eager, tolerance=1e-4)


def test_overwritten_state_keeps_no_earlier_output_alive():
    def body(m, x, history):
        m.last = history.past = m.a(x)
        return m.last.sum()

    model, history = sw.compile(net(body, last=None)), History()
    model(rows(0), history)
    first = weakref.ref(model.last)
    model(rows(0), history := History())
    second, model.last = weakref.ref(model.last), None
    del history
    gc.collect()
    assert first() is None and second() is None


def test_a_double_backward_goes_through_a_watched_output_or_is_refused():
    def body(m, x):
        return m.a(x).sigmoid()

    def penalty(model, is_watched):
        output = model(x := rows(0).requires_grad_())
        if is_watched:
            output.register_hook(lambda gradient: gradient * 3)
        return torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().sum(), output

    model, eager = sw.compile(net(body)), net(body)
    for module in (model, eager):
        penalty(module, is_watched=True)[0].backward()
    assert_same_gradients(model, eager)
    loss, output = penalty(model, is_watched=False)
    with pytest.raises(sw.ShardwrightError, match="go past an output"):
        torch.autograd.grad(loss + output.sum(), output)
    with output.register_hook(print), pytest.raises(sw.ShardwrightError, match="go past an output"):
        loss.backward()
    loss.backward()


def test_a_hook_that_would_miss_a_part_is_refused():
    def body(m, x):
        first = (hidden := m.a(x))[0]
        return first.square().sum(), hidden, first

    _, hidden, first = sw.compile(net(body))(rows(0))
    hidden[0].retain_grad()
    with pytest.raises(sw.ShardwrightError, match="shares memory"):
        first.retain_grad()


def test_independent_losses():
    def body(m, x):
        return m.a(x).square().sum(), m.c(m.b(x.repeat(1, 2))).square().sum()

    model, eager = sw.compile(net(body)), net(body)
    for module in (model, eager, model, eager):
        first, second = module(rows(0))
        first.backward()
        torch.optim.SGD(module.a.parameters(), lr=0.1).step()
        second.backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.backward()
    assert_same_gradients(model, eager)
    loss, high, _ = sw.compile(net())(rows(0))
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        high.sum().backward()


@pytest.mark.parametrize("write", [lambda queue: queue.data.fill_(7), lambda queue: queue.fill_(7)])
def test_a_clone_keeps_its_values_until_backward(write):
    def body(m, x):
        return (m.a(x) @ m.queue.t().clone()).sum()

    eager = net(body, queue=nn.Buffer(torch.randn(5, 8)))
    model = sw.compile(copy.deepcopy(eager))
    for module in (model, eager):
        loss = module(rows(0))
        write(module.queue)
        loss.backward()
    assert_same_gradients(model, eager)


def test_outputs_that_are_stored_in_the_arguments_are_freed():
    class Batch:
        def __init__(self):
            self.x = rows(0)

    model = sw.compile(net(lambda m, batch, extras: layers(m, batch.x + extras["x"])))
    batch, extras = Batch(), {"x": rows(1)}
    batch.outputs = extras["outputs"] = model(batch, extras)
    alive = weakref.ref(batch.outputs[1])
    del batch, extras
    gc.collect()
    assert alive() is None


@pytest.mark.fallback
def test_activations_that_keep_their_gradient():
    model, eager, seen = sw.compile(net()), net(), []
    for module in (model, eager):
        handle = module.b.register_forward_hook(lambda _, args, out: out.retain_grad() or seen.append(out))
        module(rows(0))[0].backward()
        handle.remove()
    assert_close(seen[0].grad, seen[1].grad)
    assert not model.forward.compiles
    model(rows(0))
    assert model.forward.compiles == 1


@pytest.mark.fallback
def test_backward_hooks_that_keep_running_sums():
    def count(module, inputs, outputs):
        module.total.add_(outputs[0].sum(0))

    def count_calls(module, inputs, outputs):
        module.calls += 1

    for hook in (count, count_calls):
        model, eager = sw.compile(net()), net()
        for module in (model, eager):
            module.b.total, module.b.calls = nn.Buffer(torch.zeros(8)), 0
            module.b.register_full_backward_hook(hook)
            (module(rows(0))[0] + module(rows(1))[0]).backward()
        assert_same_state(model, eager)
        assert model.b.calls == eager.b.calls


def transformed(model):
    parameters = {name: torch.ones(p.shape) for name, p in model.named_parameters()}
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(rows(0), rows(1)))[1]).tangent
    return [
        torch.vmap(model)(rows(0))[0],
        torch.func.jacrev(lambda x: model(x)[1])(rows(0)),
        torch.func.grad(lambda p: torch.func.functional_call(model, p, rows(0))[0])(parameters)["c.weight"],
        tangent,
    ]


@pytest.mark.fallback
def test_function_transforms():
    def work(mesh):
        model = sw.compile(net(), mesh, sw.FSDP("dp")) if mesh else sw.compile(net())
        for ours, theirs in zip(transformed(model), transformed(net()), strict=True):
            assert_close(ours, theirs)
        model(rows(0))
        assert model.forward.compiles == 1

    work(None)
    on_ranks({"dp": 2}, work)


@pytest.mark.fallback
@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
def test_detect_anomaly_names_the_op():
    model = sw.compile(net(lambda m, x: (m.a(x) * 0).sqrt().mul(0).sum()))
    with torch.autograd.detect_anomaly():
        with pytest.raises(RuntimeError, match="SqrtBackward0"):
            model(rows(0)).backward()
        whole, eager = sw.compile(net(), fullgraph=True), net()
        for module in (whole, eager):
            module(rows(0))[0].backward()
    assert_same_gradients(whole, eager)
