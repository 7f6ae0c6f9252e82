"""What capture reads is guarded, what it writes is replayed, and the rest is refused."""

import collections
import dataclasses
import inspect
import itertools
import random
import types

import pytest
import torch
from cases import Program
from models import decoder, text_batch
from ranks import on_ranks
from reference import assert_close, assert_same_gradients, assert_same_step, compiled_beside_eager
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw

SCALE = 2.0
SETTINGS = types.SimpleNamespace(shift=1.0, table=torch.ones(3))
X = torch.arange(3.0)


def scaled(x):
    return x * SCALE + SETTINGS.shift * SETTINGS.table


def test_globals_are_guarded(monkeypatch):
    compiled = sw.compile(lambda x: scaled(x) + 1)
    for change in (
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "SCALE", 5.0),
        lambda: monkeypatch.setattr(SETTINGS, "shift", -1.0),
        lambda: monkeypatch.setattr(SETTINGS, "table", torch.randn(3)),
        lambda: monkeypatch.setitem(globals(), "scaled", torch.sin),
    ):
        change()
        assert_close(compiled(X), scaled(X) + 1)
    assert compiled.compiles == 4


def test_closures_and_class_attributes_are_guarded():
    class Layer(nn.Module):
        power = 2

        def forward(self, x):
            return x**self.power * factor + sum(terms) + getattr(self, "extra", 0)

    factor, terms = 1, [1, 2]
    layer, eager = compiled_beside_eager(Layer())
    layer(X)
    factor = 3
    assert_close(layer(X), eager(X))
    terms.append(4)
    assert_close(layer(X), eager(X))
    Layer.power = 3
    assert_close(layer(X), eager(X))
    layer.extra = eager.extra = 7
    assert_close(layer(X), eager(X))


@pytest.mark.parametrize(
    ("first", "second"), [(0.0, -0.0), (1, True), (1, 1.0), ("a", "b"), ((1, 2), [1, 2])]
)
def test_arguments_that_compare_equal_are_told_apart(first, second):
    compiled = sw.compile(lambda x, option: (x + 1, repr(option)))
    assert [compiled(X, option)[1] for option in (first, second)] == [repr(first), repr(second)]


def test_unread_attributes_cause_no_recompile():
    layer = sw.compile(nn.Linear(3, 3))
    for layer.step in range(5):
        layer(X)
    assert layer.forward.compiles == 1


def test_counters_lists_and_attributes_are_replayed():
    def forward(m, x):
        m.calls += 1
        m.history.append(x.sum())
        m.last, m.ran = x * m.calls, True
        return m.last + 1

    module = sw.compile(Program(forward, calls=0, history=[], ran=True))
    for step in range(1, 8):
        module.ran = False
        assert_close(module(X + step), (X + step) * step + 1)
        assert (module.calls, module.ran, type(module.last)) == (step, True, torch.Tensor)
    assert [float(total) for total in module.history] == [3 + 3 * step for step in range(1, 8)]
    assert module.forward.compiles <= 3


class Cache:
    def __init__(self):
        self.keys = None

    def update(self, key):
        self.keys = key if self.keys is None else torch.cat([self.keys, key])
        return self.keys


def test_a_cache_that_grows():
    compiled, cache = sw.compile(lambda x, cache: (cache.update(x * 2).sum(), cache)), Cache()
    for step in range(1, 8):
        total, returned = compiled(X, cache=cache)
        assert returned is cache and cache.keys.shape == (3 * step,) and total == 6 * step
    assert compiled.compiles == 3


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: torch.Tensor
    notes: dict


def test_nested_containers_in_and_out():
    def function(pair, *, options):
        return {
            "a": [Pair(pair.left + 1, None)],
            "b": Frozen(options.value.max(0), {"rows": pair.right[0].shape}),
        }

    for rows in (2, 3, 4):
        result = sw.compile(function)(Pair(X, [torch.ones(rows)]), options=Frozen(X, {}))
        assert_close(result["a"][0].left, X + 1)
        assert result["b"].value.indices == 2 and result["b"].notes == {"rows": torch.Size([rows])}


def test_module_keeps_its_class_and_signature():
    layer = nn.Bilinear(2, 2, 2)
    assert sw.compile(layer) is layer and type(layer) is nn.Bilinear
    assert list(inspect.signature(layer.forward).parameters) == ["input1", "input2"]


def test_print_is_replayed(capsys):
    compiled = sw.compile(lambda x: print("sum", x.sum()) or x + 1)
    compiled(X), compiled(X + 1)
    assert capsys.readouterr().out == "sum tensor(3.)\nsum tensor(6.)\n"


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, extra):
        ctx.save_for_backward(extra)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient, torch.full((), 0.5)


def test_custom_function_keeps_its_backward():
    def forward(m, x):
        return m.first(x).sum(), ReverseGradient.apply(m.second(x), m.extra)

    parts = {"first": nn.Linear(3, 3), "second": nn.Linear(3, 3), "extra": nn.Parameter(torch.ones(()))}
    module, eager = compiled_beside_eager(Program(forward, **parts))
    assert_same_step(module, eager, X)
    assert_same_step(module, eager, X, loss=lambda outputs: outputs[0])
    assert module.extra.grad is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_dropout_repeats_its_mask(reentrant):
    def forward(m, x):
        x = x * m.gain
        return checkpoint(m.drop, x, use_reentrant=reentrant) if m.recompute else m.drop(x)

    drop = nn.Sequential(nn.Dropout(0.5), nn.Tanh())
    module, plain = compiled_beside_eager(
        Program(forward, gain=nn.Parameter(torch.ones(64)), drop=drop, recompute=True)
    )
    plain.recompute = False
    assert_same_step(module, sw.compile(plain), torch.randn(64))


def test_random_ops_follow_torchs_seed():
    def function(x):
        return (
            torch.rand_like(x),
            torch.randn_like(x),
            torch.randint(9, x.shape),
            nn.functional.dropout(x, 0.25),
        )

    compiled, x = sw.compile(function), torch.ones(20000)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert all(map(torch.equal, first, compiled(x))) and not any(map(torch.equal, first, second))
    uniform, normal, _, dropped = first
    moments = torch.stack(
        [uniform.mean(), uniform.var(), normal.mean(), normal.var(), (dropped == 0).float().mean()]
    )
    torch.testing.assert_close(moments, torch.tensor([0.5, 1 / 12, 0, 1, 0.25]), rtol=0, atol=0.03)
    assert torch.corrcoef(torch.stack([uniform, normal, dropped])).fill_diagonal_(0).abs().max() < 0.03


def test_a_layer_that_is_dropped_at_no_chance():
    def forward(m, x):
        return x if torch.rand([]) < m.chance else m.layer(x)

    module, eager = compiled_beside_eager(Program(forward, layer=nn.Linear(4, 4), chance=0.0))
    assert_same_step(module, eager, torch.randn(2, 4))
    module.chance = 0.5
    eager.chance = 0.5
    assert_same_step(module, eager, torch.randn(2, 4, requires_grad=True))


def test_backward_is_traced_on_the_callers_thread():
    """A GPU's would otherwise be traced on autograd's own, unwatched."""
    allowed = []

    def forward(x):
        allowed.append(torch._C._is_multithreading_enabled())
        return x * 2

    sw.compile(forward)(torch.ones(2, requires_grad=True))
    assert allowed == [False]


def test_seeding_inside_forward_gives_eagers_numbers():
    def function(x):
        torch.manual_seed(3)
        return x + torch.randn(3)

    assert_close(sw.compile(function)(X), function(X))


def branches_on_a_value(m, x):
    m.calls += 1
    if m.weight.sum() > 0:
        return x
    return -x


COUNTER = itertools.count()
REFUSED = {
    "control flow.*test_capture.py:\\d+.*if m.weight.sum\\(\\) > 0.*torch.where": branches_on_a_value,
    "as a number": lambda m, x: x * len(range(int(m.weight.tolist()[0]))),
    "reads a tensor's value": lambda m, x: torch.tensor(x.numpy()),
    "shape .* depends on": lambda m, x: torch.nonzero(x, out=torch.empty(0, dtype=torch.long)),
    "random module": lambda m, x: x * random.random(),
    "COUNTER": lambda m, x: x * next(COUNTER),
    "Generator": lambda m, x: torch.rand(3, generator=torch.Generator()),
    "backward pass": lambda m, x: (m.weight * x).sum().backward(),
    "other memory": lambda m, x: setattr(m.weight, "data", x * 2),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_captured_is_refused(message):
    module = sw.compile(Program(REFUSED[message], calls=0, weight=nn.Parameter(torch.ones(3))))
    weight = module.weight
    with pytest.raises(sw.ShardwrightError, match=f"(?s){message}"):
        module(X)
    assert module.calls == 0 and module.weight is weight and weight.tolist() == [1, 1, 1]
    module.fn = lambda m, x: x * m.weight
    assert_close(module(X), X * weight)


def test_a_closure_over_an_activation_is_refused():
    def function(x):
        y = x * 2
        return lambda: y

    with pytest.raises(sw.ShardwrightError, match="outlives"):
        sw.compile(function)(X)


def test_backward_refuses_what_it_cannot_do():
    module, eager = compiled_beside_eager(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)))
    loss = module(X).sum()
    with torch.no_grad():
        module[2].weight.mul_(1)
    with pytest.raises(sw.ShardwrightError, match=r"'2\.weight' was modified"):
        loss.backward()
    for model in (module, eager):
        (loss := model(X).sum()).backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
    assert_same_gradients(module, eager)


def test_gradient_penalty_inside_forward():
    def forward(m, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(m.net(x).sum(), x, create_graph=True)
        return slope.square().sum()

    module, eager = compiled_beside_eager(Program(forward, net=nn.Sequential(nn.Linear(3, 4), nn.Tanh())))
    assert_same_step(module, eager, X)


def test_recurrent_layers():
    module = Program(
        lambda m, x: m.lstm(m.gru(x)[0])[0], gru=nn.GRU(4, 4), lstm=nn.LSTM(4, 6, bidirectional=True)
    )
    assert_same_step(*compiled_beside_eager(module), torch.randn(3, 2, 4))
    assert torch.backends.mkldnn.enabled


def test_a_mixture_of_experts():
    model = decoder("mixtral", num_local_experts=4, num_hidden_layers=1)
    assert_same_step(*compiled_beside_eager(model), **text_batch())


def test_beside_torch_compile():
    module, eager = compiled_beside_eager(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    module[0].compile(backend="eager")
    assert_same_step(module, eager, torch.randn(3, 4))
    module.compile(backend="eager")
    assert_same_step(module, eager, torch.randn(5, 4))


def test_what_no_graph_can_hold_is_refused():
    def branch(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.sum, (x,))

    with pytest.raises(sw.ShardwrightError, match=r"(?s)cond.*test_capture.py"):
        sw.compile(branch)(torch.ones(2))

    def work(mesh):
        with pytest.raises(sw.ShardwrightError, match="calls the collective"):
            sw.compile(lambda x: torch.distributed.all_reduce(x), mesh)(torch.ones(2))
        with pytest.raises(sw.ShardwrightError, match="no shapes yet"):
            sw.compile(nn.LazyLinear(2), mesh)

    on_ranks({"dp": 1}, work)


def test_a_gradient_that_needs_distinct_indices():
    fill = sw.compile(lambda x, index, value: x.index_fill(0, index, value))
    for index, count in (([0, 0, 2], 4), ([0, 1, 2], 6), ([1, 1, 1], 2)):
        value = torch.tensor(2.0, requires_grad=True)
        fill(torch.ones(3, 2), torch.tensor(index), value).sum().backward()
        assert value.grad == count
