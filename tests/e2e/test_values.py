"""Forwards that read values, or make shapes from them."""

import copy
import logging
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks
from reference import (
    assert_same_gradients,
    assert_same_outputs,
    assert_same_state,
    assert_same_step,
    compiled_beside_eager,
    loss_of,
    plan_for,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from shardwright.dialects.sw import parse_module


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.lin, self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def rows(seed, positive):
    """Six rows, of which this many start with a positive number."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(6, 8, generator=generator)
    x[:, 0] = x[:, 0].abs() * torch.where(torch.randperm(6, generator=generator) < positive, 1, -1)
    return x


def late(m, x):
    """A mask with the count of `rows`, which is known only once a parameter has been used."""
    return x[:, 0] + 0 * m.lin(x)[:, 0] > 0


def ahead(m, x):
    return x[:, 0] > 0


def assert_steps_match(model, eager, counts):
    for step, count in enumerate(counts):
        results = []
        for net in (model, eager):
            net.zero_grad()
            torch.manual_seed(step)
            results.append(net(rows(step, count)))
            loss_of(results[-1]).backward()
        assert_same_outputs(*results)
        assert_same_gradients(model, eager)
        assert_same_state(model, eager)


def compiles_for(body, counts, **options):
    eager = Net(body)
    model = sw.compile(copy.deepcopy(eager), **options)
    assert_steps_match(model, eager, counts)
    return model.forward.compiles


def written_rows(m, x, mask):
    hidden = m.lin(x)
    hidden[mask] = m.a(hidden[mask]).tanh()
    return hidden


def added_rows(m, x, mask):
    hidden = m.lin(x)
    hidden[mask] += m.a.bias
    hidden[~mask] *= m.b.bias
    return hidden


def routed_rows(m, x, mask):
    (index,) = torch.where(mask)
    return m.lin(x).index_add(0, index, m.a(x[index]))


def checked_count(m, x, mask):
    hidden = m.lin(x)
    torch._check(hidden[mask].numel() == 8 * mask.sum().item())
    return hidden * hidden[mask].shape[0]


MASKED = {
    "rows": lambda m, x, mask: m.a(m.lin(x)[mask]),
    "columns": lambda m, x, mask: m.lin(x).t()[:, mask],
    "elements": lambda m, x, mask: m.lin(x)[mask[:, None] & (x < 9)],
    "masked_select": lambda m, x, mask: m.lin(x).masked_select(mask[:, None]),
    "loss": lambda m, x, mask: F.cross_entropy(m.lin(x)[mask], x.argmax(1)[mask], reduction="sum"),
    "repeat_interleave": lambda m, x, mask: m.a(m.lin(x).repeat_interleave(mask * 2, 0)),
    "masked_scatter": lambda m, x, mask: m.lin(x).masked_scatter(mask[:, None], m.a(x[mask])),
    "checkpoint": lambda m, x, mask: checkpoint(lambda h: m.a(h[mask]).sin(), m.lin(x), use_reentrant=False),
    "written": written_rows,
    "added": added_rows,
    "routed": routed_rows,
    "checked": checked_count,
}


@pytest.mark.parametrize("mask", [ahead, late])
@pytest.mark.parametrize("name", MASKED)
def test_one_program_serves_every_count(name, mask):
    assert compiles_for(lambda m, x: MASKED[name](m, x, mask(m, x)), [3, 4, 2, 1, 0, 6]) == 1


FAIL_ON_NO_ROWS = {
    "max": (lambda h, mask: h[mask].max(), RuntimeError),
    "amin": (lambda h, mask: h[mask].amin(0), IndexError),
    "argmax": (lambda h, mask: h * h[mask].argmax(), IndexError),
    "reciprocal": (lambda h, mask: h * (1.0 / mask.sum().item()), ZeroDivisionError),
    "remainder": (lambda h, mask: h * (7 % h[mask].size(0)), ZeroDivisionError),
    "float": (lambda h, mask: h * (2 / h[mask].sum().item()), ZeroDivisionError),
    "power": (lambda h, mask: h * mask.sum().item() ** -1.0, ZeroDivisionError),
    "NaN": (lambda h, mask: h * math.floor(h[mask].mean().item()), ValueError),
    "infinity": (lambda h, mask: h * round(mask.sum().log().item()), OverflowError),
}


@pytest.mark.parametrize("mask", [ahead, late])
@pytest.mark.parametrize("name", FAIL_ON_NO_ROWS)
def test_what_eager_raises_for_some_values_is_raised(name, mask):
    body, error = FAIL_ON_NO_ROWS[name]
    eager = Net(lambda m, x: body(m.lin(x), mask(m, x)))
    model = sw.compile(copy.deepcopy(eager))
    assert_steps_match(model, eager, [3, 4])
    for net in (eager, model):
        with pytest.raises(error):
            net(rows(0, 0))
    assert_steps_match(model, eager, [2])


@pytest.mark.fallback
@pytest.mark.parametrize("mask", [ahead, late])
def test_a_division_by_zero_that_the_program_catches(mask):
    def body(m, x):
        try:
            return m.a(x) * (1 / mask(m, x).sum().item())
        except ZeroDivisionError:
            return m.a(x)

    compiles_for(body, [3, 4, 0, 2])


@pytest.mark.fallback
@pytest.mark.parametrize("mask", [ahead, late])
def test_a_count_of_one_broadcasts_against_another(mask):
    compiles_for(lambda m, x: m.a(x)[mask(m, x)] + m.b(x)[~mask(m, x)], [3, 3, 1, 5, 3])


def test_a_loop_over_chunks_compiles_for_each_number_of_them():
    def body(m, x):
        sizes = range(0, x.shape[0], 8)
        assert isinstance(sizes, range) and sizes.stop == x.shape[0]
        return m.a(x)

    def chunked(m, x):
        return torch.cat([m.a(x[start : min(start + 8, x.shape[0])]) for start in range(0, x.shape[0], 8)])

    for function, compiles in [(chunked, 2), (body, 6)]:
        model, eager = compiled_beside_eager(Net(function), dynamic=True)
        for count in (3, 5, 7, 11, 13, 10):
            assert_same_step(model, eager, torch.randn(count, model.a.in_features))
        assert model.forward.compiles == compiles


def test_a_recurrent_layer_compiles_whole_once_its_weights_are_sharded():
    def work(mesh):
        eager = nn.LSTM(4, 6)
        model = sw.compile(copy.deepcopy(eager), mesh, plan_for(mesh))
        for _ in range(4):
            assert_same_step(model, eager, torch.rand(3, 2, 4))
        assert model.forward.compiles <= 2

    on_ranks({"dp": 2}, work)


def rows_of_one(m, x, mask):
    return m.a(m.lin(x)[mask.nonzero().squeeze()])


def test_a_count_of_one_is_squeezed_away():
    assert compiles_for(lambda m, x: rows_of_one(m, x, ahead(m, x)), [3, 4, 1]) == 2
    with pytest.raises(sw.ShardwrightError, match="reads a tensor's value"):
        compiles_for(lambda m, x: rows_of_one(m, x, late(m, x)), [3])


@pytest.mark.parametrize("mask", [ahead, late])
def test_a_selection_that_is_empty_has_no_first_row(mask):
    model = sw.compile(Net(lambda m, x: m.lin(x)[mask(m, x)][0]))
    assert model(rows(0, 3)).shape == (8,)
    with pytest.raises(IndexError):
        model(rows(0, 0))


def distinct(m, x, mask):
    kinds, inverse, counts = (mask.cumsum(0) * 2).unique(return_inverse=True, return_counts=True)
    return m.a(m.lin(x)[: kinds.shape[0]] * counts[:, None]).sum() + m.b(x)[inverse]


OTHER_SHAPES = {
    "unique": distinct,
    "unique_consecutive": lambda m, x, mask: m.lin(x)[mask.cumsum(0).unique_consecutive() % 6],
    "bincount": lambda m, x, mask: m.lin(x)[mask.cumsum(0).bincount() % 6],
    "split": lambda m, x, mask: m.lin(x).split([(n := mask.sum().item()), 6 - n])[1],
    "slice": lambda m, x, mask: m.a(m.lin(x)[: mask.sum()]),
    "slice from either end": lambda m, x, mask: m.a(m.lin(x)[: mask.sum().item() - 5]),
    "select": lambda m, x, mask: m.a(m.lin(x)[mask.sum()]),
    "literal": lambda m, x, mask: (
        m.lin(x)[:2, :2] * torch.tensor([[mask.sum(), 1], [mask.sum().item(), 0.5]])
    ),
    "int": lambda m, x, mask: (
        m.lin(x)[: int(mask.sum())] * float(mask.sum()) + int(mask.float().mean().item() * 9)
    ),
    "ctc": lambda m, x, mask: F.ctc_loss(
        m.lin(x).log_softmax(1)[:, None], torch.arange(1, 7)[mask], torch.tensor([6]), mask.sum()[None]
    ),
    "arange": lambda m, x, mask: m.lin(x)[torch.arange(mask.sum())],
}


@pytest.mark.parametrize("mask", [ahead, late])
@pytest.mark.parametrize("name", OTHER_SHAPES)
def test_other_sizes_become_symbols(name, mask):
    assert compiles_for(lambda m, x: OTHER_SHAPES[name](m, x, mask(m, x)), [2, 3, 4, 2, 3, 4]) <= 2


def write_one_row(m, x):
    hidden = m.lin(x)
    mask = hidden[:, 0] > 0
    hidden[mask] = m.a.bias
    hidden[..., hidden[0] > 0.3] = m.b.bias[0]
    hidden[hidden < -0.5] = 0
    hidden[~mask] -= m.b.bias
    hidden[hidden > 0.2] *= 3
    return hidden.masked_scatter(mask[:, None].expand_as(hidden), m.a(x))


def test_masked_writes_have_static_shapes():
    assert compiles_for(write_one_row, [2, 3]) == 1
    ir = sw.explain(Net(write_one_row), example_inputs=rows(0, 2)).ir("import")
    assert "bind_size" not in ir and "masked_scatter" not in ir


LISTS = {
    "cat": (lambda rows: torch.cat(rows), 2),
    "stack": (lambda rows: torch.stack(rows, dim=0), 2),
    "returned": (lambda rows: (rows, torch.cat(rows, 0).sum()), 2),
    "along another dimension": (lambda rows: torch.stack(rows, 1), 4),
    "measured": (lambda rows: torch.cat(rows) / len(rows), 4),
    "extended": (lambda rows: [torch.zeros(8)] + rows, 4),  # noqa: RUF005
    "changed": (lambda rows: rows.pop(0) + torch.stack(rows), 4),
}


@pytest.mark.parametrize("name", LISTS)
def test_a_list_of_rows_that_is_only_joined_keeps_its_length_open(name):
    use, compiles = LISTS[name]
    eager = Net(lambda m, x: use(list(m.lin(x))))
    model = sw.compile(copy.deepcopy(eager))
    for count in (3, 4, 5, 6):
        assert_same_step(model, eager, rows(0, 3)[:count])
    assert model.forward.compiles == compiles


# Values that are known before the graph


def test_branches_on_inputs_are_guards():
    assert compiles_for(lambda m, x: (m.a if ahead(m, x).sum() > 2 else m.b)(x), [1, 4, 2, 5, 0]) == 2


def test_a_read_sees_what_forward_has_written():
    def forward(m, x):
        m.steps += 1
        x[:, 0].neg_()
        x.view(-1)[1:3] = 0.5
        return (m.a if m.steps % 2 else m.b)(x[ahead(m, x)]) * x[0, 1].item()

    assert compiles_for(forward, [2, 3, 4, 2]) == 2


def test_a_number_from_an_input_is_fixed_until_it_changes():
    assert compiles_for(lambda m, x: m.lin(x) / x.abs().max().item(), [1, 2, 3, 4]) == 2


def test_a_list_of_constants_needs_no_guard():
    model = sw.compile(Net(lambda m, x: m.lin(x) * sum(torch.linspace(0, 1, 5).tolist())))
    assert_steps_match(model, Net(model.body), [1, 2])


def dropping(layers, chance=0.5):
    def forward(m, x):
        for layer in [m.a, m.b] * (layers // 2):
            if not (drawn := torch.rand([])) < chance:
                x = x + layer(x).tanh() * drawn
        return m.lin(x)

    return forward


def assert_same_stream(model, eager, steps):
    results = []
    for net in (model, eager):
        torch.manual_seed(0)
        results.append([*(net(rows(step, 3)) for step in range(steps)), torch.rand(3)])
        loss_of(results[-1]).backward()
    assert_same_outputs(*results)
    assert_same_gradients(model, eager)


def test_draws_that_steer_python_use_eagers_stream():
    model = sw.compile(Net(dropping(2)))
    assert_same_stream(model, Net(dropping(2)), 24)
    assert model.forward.compiles == 4


def test_draws_keep_their_order_and_repeat_under_checkpoint():
    def forward(m, x):
        first, second = torch.rand([]), torch.randint(3, ())
        x = x * 2 if second > 0 and first > 0.5 else x
        return checkpoint(lambda x: dropping(2)(m, x), x, use_reentrant=False)

    assert_same_stream(sw.compile(Net(forward)), Net(forward), 3)


@pytest.mark.fallback
def test_many_draws_fall_back_at_once():
    model = sw.compile(Net(dropping(12)))
    assert_same_stream(model, Net(dropping(12)), 4)
    assert (model.forward.compiles, model.a.forward.compiles > 0) == (0, True)


@pytest.mark.fallback
def test_a_line_with_many_outcomes_falls_back_in_all_its_callers(caplog):
    eager = nn.Sequential(Net(lambda m, x: sum(m.a(x) * i for i in range(1 + int(ahead(m, x).sum())))))
    model = sw.compile(copy.deepcopy(eager))
    with caplog.at_level(logging.WARNING, "shardwright"):
        assert_steps_match(model, eager, [*range(7), 2, 3])
    assert [part.forward.compiles for part in (model, model[0], model[0].a)] == [6, 0, 1]
    assert ["too many outcomes" in message for message in caplog.messages] == [True]


# Checks, and values that are only shown or stored


def asserts(hidden):
    assert not hidden.isnan().any(), "diverged"


def raises(hidden):
    if hidden.isnan().any() or hidden.abs().max().item() > 1e6:
        worst = hidden.isnan().sum()
        raise FloatingPointError(f"diverged in {worst} places")


def compares(hidden):
    if (total := hidden.sum().item()) != total:
        raise KeyError("diverged")


def equals(hidden):
    if not torch.equal(hidden, hidden) or not torch.allclose(hidden, hidden + 1e-9, atol=1e-6):
        raise ValueError("diverged")


def checks_as_transformers(hidden):
    from transformers.utils import torch_compilable_check

    count = hidden.isnan().sum()
    torch_compilable_check(count == 0, f"diverged in {count} places")


CHECKS = {
    asserts: (AssertionError, "diverged"),
    raises: (FloatingPointError, "diverged in 8 places"),
    compares: (KeyError, "diverged"),
    equals: (ValueError, "diverged"),
    checks_as_transformers: (ValueError, "diverged in 8 places"),
    lambda hidden: torch._check(hidden.isnan().sum().item() == 0, lambda: "diverged"): (
        RuntimeError,
        "diverged",
    ),
    lambda hidden: torch._check_value(hidden.max().item() < 1e6, lambda: "diverged"): (
        ValueError,
        "diverged",
    ),
    lambda hidden: torch._assert_async(hidden.isfinite().all(), "diverged"): (RuntimeError, "diverged"),
    lambda hidden: torch.distributions.Normal(hidden, 1.0): (ValueError, "parameter loc"),
}


def checking(check):
    def forward(m, x):
        check(hidden := m.lin(x))
        m.steps += 1
        return m.a(hidden)

    return forward


def spoiled():
    return rows(0, 3).index_fill(0, torch.tensor(1), torch.nan)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_a_check_stays_in_the_graph_and_raises_the_programs_error(check):
    eager = Net(checking(check))
    model = sw.compile(copy.deepcopy(eager))
    assert_steps_match(model, eager, [1])
    with pytest.raises(CHECKS[check][0], match=CHECKS[check][1]):
        model(spoiled())
    assert_steps_match(model, eager, [2])
    assert model.forward.compiles == 1


def test_a_check_comes_before_the_error_of_the_op_that_it_protects():
    def forward(m, x):
        index = m.lin(x).abs().max().long()
        if index >= 6:
            raise OverflowError("too far")
        return x.index_select(0, index[None])

    model = sw.compile(Net(forward))
    model(rows(0, 3))
    with pytest.raises(OverflowError, match="too far"):
        model(rows(0, 3) * 100)


def test_a_check_on_an_input_raises_before_the_step():
    model = sw.compile(Net(lambda m, x: checks_as_transformers(x) or m.lin(x)))
    model(rows(0, 3))
    with pytest.raises(ValueError, match="diverged in 8 places"):
        model(spoiled())


def test_a_raise_that_the_program_catches_is_no_check():
    def forward(m, x):
        try:
            asserts(m.lin(x))
        except AssertionError:
            return x
        return -x

    with pytest.raises(sw.ShardwrightError, match="reads a tensor's value"):
        sw.compile(Net(forward))(spoiled())


def test_values_are_logged_and_stored(caplog, capsys):
    def forward(m, x):
        hidden = m.lin(x)
        logging.getLogger("net").warning(f"largest: {hidden.max():.3f}, {hidden.min().item() * 2:.2e}")
        logging.getLogger("net").warning("%d of %s", (hidden > 0).sum().item(), hidden[hidden > 0].shape)
        print(hidden.argmax().item(), "{:5.1f}".format(hidden.sum()))  # noqa: UP032
        m.seen.append({"mean": round(hidden.mean().item() + 1, 4), "any": (hidden > 1).any().item()})
        m.first = hidden[0].argsort().tolist()
        return hidden

    seen = []
    for net in (sw.compile(Net(forward)), Net(forward)):
        net.seen = []
        caplog.clear()
        for step in range(3):
            net(rows(step, 3))
        messages = [record.getMessage() for record in caplog.records if record.name == "net"]
        seen.append((net.seen, net.first, messages, capsys.readouterr().out))
    assert seen[0] == seen[1]


def test_text_that_python_looks_at_is_no_log():
    with pytest.raises(sw.ShardwrightError, match="reads a tensor's value"):
        compiles_for(lambda m, x: m.a(x) * len(f"{m.lin(x).sum():.1f}"), [3])
    compiles_for(lambda m, x: m.a(x) * len(f"{ahead(m, x).sum() * 3}"), [3, 4])


NUMBERS = {
    "a scale": lambda h: h / h.abs().max().item(),
    "arithmetic": lambda h: (1 - h) * (2 / (1 + abs(h.min().item())) ** 2) + h.argmax().item() // 2,
    "bounds": lambda h: h.clamp(max=h.mean().item()).masked_fill(h < h.min().item() / 2, h.max().item()),
    "a fill": lambda h: h + torch.full((8,), h.sum().item()),
    "in place": lambda h: h.mul_(h.max().item()),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_only_meets_tensors_stays_in_the_graph(name):
    assert compiles_for(lambda m, x: m.a(NUMBERS[name](m.lin(x))), [1, 2]) == 1


# The option `dynamic`


@pytest.mark.parametrize(("dynamic", "compiles"), [(True, 1), (None, 2), (False, 3)])
def test_dynamic(dynamic, compiles):
    eager = Net(lambda m, x: m.lin(x).tanh())
    model = sw.compile(copy.deepcopy(eager), dynamic=dynamic)
    for count in (3, 4, 5):
        assert_same_outputs(model(rows(0, 3)[:count]), eager(rows(0, 3)[:count]))
    assert model.forward.compiles == compiles


# Ranks


def loops_over_experts(m, x):
    scores, output = m.lin(x)[:, :2].softmax(-1), torch.zeros_like(x)
    for index, expert in enumerate((m.a, m.b)):
        (picked,) = torch.where(scores.argmax(-1) == index)
        output.index_add_(0, picked, expert(x[picked]) * scores[picked, index, None])
    return output


def splits_by_a_list(m, x):
    first = 1 + ahead(m, x)[:4].sum()
    pieces = m.lin(x).split(torch.stack([first, 6 - first]).tolist())
    return F.mse_loss(m.a(pieces[0].mean(0)), m.b(pieces[1].mean(0)))


def scales_by_a_number(m, x):
    asserts(hidden := m.lin(x))
    logging.getLogger(__name__).debug(f"largest: {hidden.max():.3f}")
    return m.a(hidden / hidden.abs().max().item())


ON_RANKS = [
    lambda m, x: m.b(m.a(m.lin(x)[ahead(m, x)]).tanh()),
    lambda m, x: m.b(written_rows(m, x, late(m, x))[late(m, x)]),
    loops_over_experts,
    splits_by_a_list,
    scales_by_a_number,
]
PLANS = [
    {"dp": 2},
    {"tp": 2},
    *(pytest.param(axes, marks=pytest.mark.slow) for axes in ({"ddp": 2}, {"dp": 2, "tp": 2})),
]


def assert_ranks_match(mesh, build, run, steps, **options):
    """Along a data axis each rank has its own batch."""
    eager = build()
    model = sw.compile(copy.deepcopy(eager), mesh, plan_for(mesh), **options)
    has_own = mesh.mesh_dim_names[0] != "tp" and options.get("batch") != "global"
    owners = range(mesh.size(0) if has_own else 1)
    for step in range(steps):
        for net, ranks in ((eager, owners), (model, [mesh.get_coordinate()[0] if has_own else 0])):
            net.zero_grad()
            for rank in ranks:
                output = run(net, rank, step)
                (loss_of(output) / len(ranks)).backward()
        assert_same_gradients(model, eager)
    return model.forward.compiles


def with_own_counts(net, rank, step):
    return net(rows(10 * step + rank, [[3, 0], [1, 4], [0, 2], [6, 1]][step][rank]))


@pytest.mark.parametrize("axes", PLANS, ids=str)
def test_ranks_with_their_own_counts(axes):
    def work(mesh):
        for body in ON_RANKS:
            assert_ranks_match(mesh, partial(Net, body), with_own_counts, 4)

    on_ranks(axes, work, timeout=60)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"dp": 2}, {"batch": "global"}),
        ({"tp": 2}, {"kernels": "triton"}),
        ({"dp": 2}, {"memory": 1e9}),
        ({"tp": 2}, {"outputs": "sharded"}),
    ],
    ids=str,
)
def test_counts_with_other_options(axes, options):
    def work(mesh):
        for body in ON_RANKS:
            assert_ranks_match(mesh, partial(Net, body), with_own_counts, 4, debug=True, **options)

    on_ranks(axes, work, timeout=120)


def test_a_check_that_fails_on_one_rank_lets_the_others_finish():
    def work(mesh):
        eager = Net(checking(raises))
        model = sw.compile(copy.deepcopy(eager), mesh, sw.FSDP("dp", bucket_bytes=0))
        model(rows(0, 3))
        if mesh.get_rank():
            with pytest.raises(FloatingPointError, match=r"diverged in \? places"):
                model(spoiled())
        else:
            assert_same_outputs(model(rows(0, 3)), eager(rows(0, 3)))
        model.steps.copy_(eager.steps)
        assert_same_step(model, eager, rows(1, 3))

    on_ranks({"dp": 2}, work, timeout=20)


def test_ranks_that_share_a_batch_take_the_first_ones_draws():
    def work(mesh):
        model, eager, results = (
            sw.compile(Net(dropping(2)), mesh, sw.TensorParallel("tp")),
            Net(dropping(2)),
            [],
        )
        for net, seed in ((model, mesh.get_rank()), (eager, 0)):
            torch.manual_seed(seed)
            results.append([net(rows(step, 3)) for step in range(4)])
        assert_same_outputs(*results)

    on_ranks({"tp": 2}, work, timeout=20)


# Other ways in


@pytest.mark.parametrize("body", [*ON_RANKS, dropping(2)])
def test_explain_and_check(body):
    sw.check(Net(body), {"tp": 2}, sw.TensorParallel("tp"), example_inputs=rows(0, 3))
    with torch.device("meta"):
        model = Net(body)
    for x in (rows(0, 3), rows(0, 3).to("meta")):
        report = sw.explain(model, {"dp": 2, "tp": 2}, plan_for({"dp": 2, "tp": 2}), example_inputs=x)
        assert report.eager == []


@pytest.mark.parametrize("body", [*ON_RANKS[:2], dropping(2)])
def test_double_backward(body):
    eager = Net(lambda m, x: body(m, x).sin().sum())
    model = sw.compile(copy.deepcopy(eager))
    for count in (3, 4):
        for net in (model, eager):
            x = rows(0, count).requires_grad_()
            torch.manual_seed(count)
            torch.autograd.grad(net(x), x, create_graph=True)[0].square().sum().backward()
        assert_same_gradients(model, eager)


def test_sizes_that_are_bound_at_run_time_print_and_parse():
    body = lambda m, x: asserts(hidden := distinct(m, x, late(m, x))) or hidden[late(m, x)]  # noqa: E731
    report = sw.explain(Net(body), {"tp": 2}, sw.Auto(), example_inputs=rows(0, 3), kernels="triton")
    for stage in ("import", "final"):
        assert all(text in report.ir(stage) for text in ("sw.bind_size", "sw.check", "binds = "))
        parse_module(report.ir(stage)).verify()


# Transformers


TEXT = dict(vocab_size=128, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4)


def llava():
    import transformers as hf

    torch.manual_seed(0)
    vision = hf.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=16,
        patch_size=8,
    )
    config = hf.LlavaConfig(
        vision_config=vision, text_config=hf.LlamaConfig(**TEXT), image_token_index=127, image_seq_length=4
    )
    return hf.LlavaForConditionalGeneration(config)


def with_images(net, rank, step, tokens=4, images=2):
    torch.manual_seed(10 * step + rank)
    ids = torch.randint(3, 120, (2, 24))
    ids.view(-1)[step : step + tokens * images] = 127
    return net(input_ids=ids, labels=ids, pixel_values=torch.randn(images, 3, 16, 16), use_cache=False).loss


def test_llava_compiles_whole():
    eager = llava()
    model = sw.compile(copy.deepcopy(eager))
    for step, images in enumerate([2, 3, 5, 4]):
        for net in (model, eager):
            with_images(net, 0, step, images=images).backward()
        assert_same_gradients(model, eager)
    with pytest.raises(ValueError, match="do not match, tokens: 6, features: "):
        with_images(model, 0, 0, tokens=3)
    assert model.forward.compiles == 2


@pytest.mark.slow
@pytest.mark.parametrize("axes", [{"dp": 2}, {"tp": 2}], ids=str)
def test_llava_on_ranks(axes):
    assert on_ranks(axes, assert_ranks_match, llava, with_images, 3) == [2, 2]


def total_compiles(model):
    return sum(part.forward.compiles for part in model.modules())


def is_compiled(model, path):
    """Whether the module at `path`, or one around it, has a program."""
    names = path.split(".")
    return any(
        model.get_submodule(".".join(names[:end])).forward.compiles for end in range(1, len(names) + 1)
    )


@pytest.mark.slow
@pytest.mark.fallback
def test_qwen2_vl_with_images_of_any_size():
    import transformers as hf

    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    text = TEXT | dict(num_key_value_heads=2, rope_parameters=rope, bos_token_id=1, eos_token_id=2)
    vision = dict(depth=2, embed_dim=16, hidden_size=32, num_heads=2, patch_size=2, temporal_patch_size=1)
    config = hf.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=127)
    eager = hf.Qwen2VLForConditionalGeneration(config)
    model, counts = sw.compile(copy.deepcopy(eager)), []
    for step, (height, width) in enumerate(
        [(4, 4), (4, 6), (6, 8), (8, 4), (4, 10), (10, 6), (6, 6), (8, 8)]
    ):
        grid = torch.tensor([[1, height, width], [1, width + 2, height]])
        ids = torch.randint(3, 120, (2, 30 + step))
        for row, count in zip(ids, grid.prod(1) // 4):
            row[2 : 2 + count] = 127
        batch = dict(input_ids=ids, labels=ids, mm_token_type_ids=(ids == 127).int(), use_cache=False)
        batch |= dict(pixel_values=torch.randn(int(grid.prod(1).sum()), 12), image_grid_thw=grid)
        assert_same_step(model, eager, loss=lambda output: output.loss, **batch)
        counts.append(total_compiles(model))
    assert counts[-1] == counts[3], counts
    assert is_compiled(model, "model.visual.blocks.1") and is_compiled(model, "model.language_model.layers.0")


@pytest.mark.slow
@pytest.mark.fallback
def test_wav2vec2_drops_layers_and_masks_time_as_in_eager():
    import numpy as np
    import transformers as hf

    chances = ("hidden", "activation", "attention", "feat_proj", "final")
    config = hf.Wav2Vec2Config(
        **TEXT | {"num_hidden_layers": 12} | {f"{name}_dropout": 0.0 for name in chances},
        conv_dim=(8, 8), conv_stride=(2, 2), conv_kernel=(3, 3), num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2, mask_time_length=2, mask_time_prob=0.2,
    )  # fmt: skip
    eager = hf.Wav2Vec2ForCTC(config).train()
    model, losses, counts = sw.compile(copy.deepcopy(eager)), [], []
    for net in (eager, model):
        torch.manual_seed(0)
        np.random.seed(0)
        for _ in range(50):
            losses.append(net(torch.randn(2, 80), labels=torch.randint(1, 100, (2, 4))).loss)
            losses[-1].backward()
            counts += [total_compiles(model)] if net is model else []
    assert_same_outputs(losses[50:], losses[:50])
    assert_same_gradients(model, eager)
    assert counts[4] == counts[-1]
    assert all(layer.forward.compiles for layer in model.wav2vec2.encoder.layers)
