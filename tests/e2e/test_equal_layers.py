"""Equal layers are traced once, and layers that differ in anything that they read are not equal."""

import collections
import contextlib
import contextvars
import copy
import functools
import inspect
import sys
import types
import weakref

import models
import pytest
import torch
import torch.nn.functional as F
from reference import assert_close, tensors_in
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from shardwright.frontend.reuse import layers, template

DEPTH, ODD = 6, 4
SHARED = types.SimpleNamespace()
GAIN = contextvars.ContextVar("gain", default=1.0)


class Block(nn.Module):
    """A layer whose `extra` is what a case adds to it."""

    scale = 1.0

    def __init__(self):
        super().__init__()
        self.up, self.down, self.act = nn.Linear(4, 8), nn.Linear(8, 4), nn.Tanh()

    def forward(self, x, *others):
        y = self.down(self.act(self.up(x)))
        return x + self.extra((y.sin() * y.cos() * self.scale - 1) / 2, x, *others)

    def extra(self, y, x, *others):
        return y


class Stack(nn.Module):
    def __init__(self, extra=None, call=None):
        super().__init__()
        block = type("Block", (Block,), {"extra": extra} if extra else {})
        self.first, self.layers = nn.Linear(4, 4), nn.ModuleList(block() for _ in range(DEPTH))
        self.call = call or (lambda layer, index, x: layer(x))

    def forward(self, x):
        x = self.first(x)
        for index, layer in enumerate(self.layers):
            x = self.call(layer, index, x)
        return x


def each(model, name, values):
    for layer, value in zip(model.layers, values, strict=True):
        setattr(layer, name, value)
    return model


def one_odd(usual, odd):
    return [odd if index == ODD else copy.copy(usual) for index in range(DEPTH)]


@pytest.fixture
def reused(monkeypatch):
    """The paths of the layers that the last capture did not run."""
    paths, make, repeat = [], layers.LayerReuse.__init__, template.Instance.__init__

    def make_anew(self, *args):
        paths.clear()
        make(self, *args)

    def note(self, origin, call, situation):
        repeat(self, origin, call, situation)
        if situation is not origin.situation:
            paths.append(origin.state.module_paths[id(call.module)])

    monkeypatch.setattr(layers.LayerReuse, "__init__", make_anew)
    monkeypatch.setattr(template.Instance, "__init__", note)
    return paths


@contextlib.contextmanager
def without_reuse():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layers, "_MIN_CALLS", sys.maxsize)
        yield


def step(model, *args, **kwargs):
    """All that a step leaves: results, gradients, buffers and what is in `SHARED.log`."""
    model.zero_grad()
    outputs = tensors_in(model(*args, **kwargs))
    sum(x.float().square().mean() for x in outputs if x.requires_grad).backward()
    state = [*(x.grad for x in model.parameters()), *model.buffers(), *map(torch.as_tensor, SHARED.log)]
    return [None if x is None else x.detach().clone() for x in (*outputs, *state)]


def run(make, prepare, rows=(3,), change=None):
    vars(SHARED).clear()
    SHARED.log = []
    torch.manual_seed(0)
    model = prepare(make())
    found = []
    for turn, count in enumerate(rows):
        if change and turn:
            change(model)
        found += step(model, torch.linspace(-1, 1, count * 4).view(count, 4))
    return found


def assert_all_close(actual, expected, tolerance=None):
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_close(ours, theirs, f"tensor {index}", tolerance)


def assert_as_eager(make, **options):
    assert_all_close(run(make, sw.compile, **options), run(make, lambda model: model, **options))


def test_equal_layers_run_no_python_after_the_second(reused):
    assert_as_eager(Stack, rows=(3, 5, 7))
    assert reused == [f"layers.{index}" for index in range(2, DEPTH)]


# In each case one layer differs, and the others are equal.
ONE_DIFFERS = {}


def one_differs(case):
    ONE_DIFFERS[case.__name__] = case
    return case


def changed(change, extra=None):
    model = Stack(extra)
    change(model.layers[ODD])
    return model


@one_differs
def attribute():
    return each(Stack(), "scale", one_odd(2.0, 3.0))


@one_differs
def attribute_that_hides_the_classes():
    return changed(lambda layer: setattr(layer, "scale", 3.0))


@one_differs
def sign_of_zero():
    return each(
        Stack(lambda self, y, x: torch.copysign(y, torch.tensor(self.zero))), "zero", one_odd(0.0, -0.0)
    )


@one_differs
def type_of_number():
    return each(Stack(lambda self, y, x: y * (2 if self.one is True else 3)), "one", one_odd(1, True))


@one_differs
def item_of_a_list():
    return each(
        Stack(lambda self, y, x: y * self.gains[1]["a"]), "gains", [[0, {"a": a}] for a in one_odd(2, 3)]
    )


@one_differs
def field_of_an_object():
    options = [types.SimpleNamespace(gain=gain) for gain in one_odd(2, 3)]
    return each(Stack(lambda self, y, x: y * self.options.gain), "options", options)


@one_differs
def attribute_by_computed_name():
    return each(Stack(lambda self, y, x: y * getattr(self, "GAIN".lower())), "gain", one_odd(2, 3))


@one_differs
def attribute_of_a_child():
    def make(slope):
        return nn.LeakyReLU(slope)

    return each(Stack(), "act", [*map(make, one_odd(0.1, 0.5))])


@one_differs
def class_of_a_child():
    return changed(lambda layer: setattr(layer, "act", nn.Sigmoid()))


@one_differs
def subclass():
    def change(layer):
        layer.__class__ = type("Other", (type(layer),), {"scale": 3.0})

    return changed(change)


@one_differs
def instance_forward():
    return changed(lambda layer: setattr(layer.act, "forward", torch.sigmoid))


@one_differs
def hook():
    return changed(lambda layer: layer.register_forward_hook(lambda module, args, y: y * 2))


@one_differs
def hook_on_a_child():
    return changed(lambda layer: layer.down.register_forward_pre_hook(lambda module, args: args[0] * 2))


@one_differs
def backward_hook():
    return changed(
        lambda layer: layer.act.register_full_backward_hook(lambda module, ins, outs: (ins[0] * 2,))
    )


@one_differs
def missing_bias():
    return changed(lambda layer: setattr(layer.up, "bias", None))


@one_differs
def width():
    def change(layer):
        layer.up, layer.down = nn.Linear(4, 6), nn.Linear(6, 4)

    return changed(change)


@one_differs
def frozen_weight():
    return changed(lambda layer: layer.up.weight.requires_grad_(False))


@one_differs
def element_type():
    gains = [nn.Buffer(torch.tensor(0.1, dtype=dtype)) for dtype in one_odd(torch.float32, torch.float16)]
    return each(Stack(lambda self, y, x: y * (self.gain * 1e3 * 1e3).isfinite()), "gain", gains)


@one_differs
def training_flag():
    return changed(lambda layer: layer.eval(), lambda self, y, x: y * 2 if self.training else y)


@one_differs
def weight_tied_within():
    def extra(self, y, x):
        return y * self.a * self.b * (2 if self.a is self.b else 1)

    model = Stack(extra)
    for name in "ab":
        each(model, name, [nn.Parameter(torch.randn(4)) for _ in range(DEPTH)])
    model.layers[ODD].b = model.layers[ODD].a
    return model


@one_differs
def identity_of_the_layer():
    model = Stack(lambda self, y, x: y * 2 if self is SHARED.special else y)
    SHARED.special = model.layers[ODD]
    return model


@one_differs
def identity_of_a_weight():
    model = Stack(lambda self, y, x: y * 2 if self.up.weight is SHARED.special else y)
    SHARED.special = model.layers[ODD].up.weight
    return model


@one_differs
def identity_of_a_list():
    model = each(
        Stack(lambda self, y, x: y * 2 if self.tags is SHARED.special else y), "tags", one_odd([], [])
    )
    SHARED.special = model.layers[ODD].tags
    return model


def looked_up(table, look_up):
    model = Stack(lambda self, y, x: y * look_up(SHARED.table, self))
    SHARED.table = table(model.layers[ODD])
    return model


@one_differs
def dict_keyed_by_module():
    return looked_up(lambda odd: {odd: 2}, lambda table, layer: table.get(layer, 1))


@one_differs
def long_dict_keyed_by_module():
    return looked_up(
        lambda odd: dict.fromkeys([odd, *range(40)], 2), lambda table, layer: table.get(layer, 1)
    )


@one_differs
def dict_keyed_by_id():
    return looked_up(lambda odd: {id(odd): 2}, lambda table, layer: table.get(id(layer)) or 1)


@one_differs
def weak_dict_keyed_by_module():
    return looked_up(
        lambda odd: weakref.WeakKeyDictionary({odd: 2}), lambda table, layer: table.get(layer, 1)
    )


@one_differs
def frozen_set_of_modules():
    return looked_up(lambda odd: frozenset([odd]), lambda table, layer: 1 + (layer in table))


@one_differs
def argument():
    return Stack(lambda self, y, x, gain: y * gain, lambda layer, index, x: layer(x, 2 + (index == ODD)))


@one_differs
def aliased_arguments():
    def call(layer, index, x):
        return layer(x, x if index == ODD else x * 1)

    return Stack(lambda self, y, x, other: y * other * (2 if other is x else 1), call)


def called_in(context, extra=None):
    def call(layer, index, x):
        with context() if index == ODD else contextlib.nullcontext():
            return layer(x)

    return Stack(extra, call)


@one_differs
def grad_mode():
    return called_in(torch.no_grad)


@one_differs
def autocast():
    return called_in(lambda: torch.autocast("cpu", torch.bfloat16))


@one_differs
def global_set_by_the_caller():
    @contextlib.contextmanager
    def doubling():
        SHARED.gain = 2
        yield
        del SHARED.gain

    return called_in(doubling, lambda self, y, x: y * getattr(SHARED, "gain", 1))


@one_differs
def context_variable():
    @contextlib.contextmanager
    def doubling():
        token = GAIN.set(2.0)
        yield
        GAIN.reset(token)

    return called_in(doubling, lambda self, y, x: y * GAIN.get())


@one_differs
def attribute_set_by_the_caller():
    def call(layer, index, x):
        layer.scale = 2.0 + (index == ODD)
        return layer(x)

    return Stack(None, call)


@one_differs
def attribute_of_an_activation():
    def call(layer, index, x):
        if index == ODD:
            x.gain = 2
        return layer(x)

    return Stack(lambda self, y, x: y * getattr(x, "gain", 1), call)


@one_differs
def checkpointed_by_the_caller():
    return Stack(
        None, lambda layer, i, x: checkpoint(layer, x, use_reentrant=False) if i == ODD else layer(x)
    )


@pytest.mark.parametrize("name", ONE_DIFFERS)
def test_a_layer_that_differs_is_traced_itself(name, reused):
    tolerance = 3e-2 if name == "autocast" else None
    assert_all_close(run(ONE_DIFFERS[name], sw.compile), run(ONE_DIFFERS[name], lambda x: x), tolerance)
    # After a layer without gradients, the next one's input has none either.
    assert reused == ["layers.2", "layers.3", "layers.5"][: 2 if name == "grad_mode" else 3]


# In each case the layers look alike, but do more than compute, or depend on more than they are given.
NONE_EQUAL = {}


def none_equal(case):
    NONE_EQUAL[case.__name__] = case
    return case


@none_equal
def index():
    return each(Stack(lambda self, y, x: y * (self.index > 3)), "index", range(DEPTH))


@none_equal
def whole_dict():
    return each(Stack(lambda self, y, x: y * vars(self)["gain"]), "gain", one_odd(2, 3))


@none_equal
def unobserved_read():
    return each(Stack(lambda self, y, x: y * object.__getattribute__(self, "gain")), "gain", one_odd(2, 3))


@none_equal
def closure():
    return each(Stack(lambda self, y, x: self.f(y)), "f", [lambda y, a=a: y * a for a in one_odd(2, 3)])


@none_equal
def counter():
    def extra(self, y, x):
        SHARED.count = getattr(SHARED, "count", 0) + 1
        return y * (SHARED.count > ODD)

    return Stack(extra)


@none_equal
def counter_in_a_closure():
    count = 0

    def extra(self, y, x):
        nonlocal count
        count += 1
        return y * (count > ODD)

    return Stack(extra)


@none_equal
def counter_made_in_forward():
    def extra(self, y, x, counts):
        counts[0] += 1
        return y * (counts[0] > ODD)

    def call(layer, index, x):
        SHARED.counts = SHARED.counts if index else [0]
        return layer(x, SHARED.counts)

    return Stack(extra, call)


@none_equal
def appending():
    return Stack(lambda self, y, x: SHARED.log.append(y.detach().sum()) or y)


@none_equal
def setting_an_attribute():
    def extra(self, y, x):
        self.seen = True
        return y

    def call(layer, index, x):
        return layer(x) * (2 if layer.seen else 1)

    return each(Stack(extra, call), "seen", one_odd(True, False))


@none_equal
def deleting_an_attribute():
    def extra(self, y, x):
        del self.mark
        return y

    def call(layer, index, x):
        return layer(x) * (2 if hasattr(layer, "mark") else 1)

    return each(Stack(extra, call), "mark", [1] * DEPTH)


@none_equal
def replacing_an_entry_by_a_like_one():
    def call(layer, index, x):
        layer.notes["y"] = torch.zeros_like(x)
        return layer(x) + layer.notes["y"]

    model = Stack(lambda self, y, x: (self.notes.update(y=y.detach()), y)[1], call)
    return each(model, "notes", [collections.OrderedDict() for _ in range(DEPTH)])


@none_equal
def swapping_children():
    def extra(self, y, x):
        self.pair["a"], self.pair["b"] = self.pair["b"], self.pair["a"]
        return self.pair["a"](y) + 2 * self.pair["b"](y)

    def call(layer, index, x):
        return layer.pair["a"](layer(x))

    pairs = [nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)}) for _ in range(DEPTH)]
    return each(Stack(extra, call), "pair", pairs)


@none_equal
def slot():
    class Slotted(Block):
        __slots__ = ("scale",)

    model = Stack()
    model.layers = nn.ModuleList(Slotted() for _ in range(DEPTH))
    return each(model, "scale", one_odd(2.0, 3.0))


@none_equal
def static_lookup():
    return each(Stack(lambda self, y, x: y * inspect.getattr_static(self, "gain")), "gain", one_odd(2, 3))


@none_equal
def attribute_of_a_dict():
    tables = [collections.OrderedDict() for _ in range(DEPTH)]
    for table, gain in zip(tables, one_odd(2, 3)):
        table.gain = gain
    return each(Stack(lambda self, y, x: y * self.table.gain), "table", tables)


@none_equal
def being_a_view():
    return Stack(
        lambda self, y, x: y * (1 + (x._base is None)),
        lambda layer, index, x: layer(x.view(-1, 4) if index == ODD else x),
    )


@none_equal
def writing_a_buffer():
    return each(Stack(lambda self, y, x: self.norm(y)), "norm", [nn.BatchNorm1d(4) for _ in range(DEPTH)])


@none_equal
def writing_an_argument():
    def call(layer, index, x):
        return layer(x, other := x * 1) + other

    return Stack(lambda self, y, x, other: y + other.mul_(2), call)


@none_equal
def returning_a_view_of_an_argument():
    class Viewing(Block):
        def forward(self, x, other):
            return super().forward(x), other.view(-1)

    def call(layer, index, x):
        y, view = layer(x, other := x.detach() * 1)
        view.mul_(2)
        return y + other

    model = Stack(None, call)
    model.layers = nn.ModuleList(Viewing() for _ in range(DEPTH))
    return model


@none_equal
def place_in_the_parent():
    model = Stack(lambda self, y, x: y * (list(self.parent[0].layers).index(self) > 3))
    return each(model, "parent", [[model] for _ in range(DEPTH)])


@none_equal
def cache_keyed_by_module():
    gain = functools.cache(lambda layer: 2 + (layer is model.layers[ODD]))
    model = Stack(lambda self, y, x: y * gain(self))
    return model


@none_equal
def variable_of_the_caller():
    def extra(self, y, x):
        frame = sys._getframe()
        while "index" not in frame.f_locals:
            frame = frame.f_back
        return y * (frame.f_locals["index"] > 3)

    return Stack(extra)


@none_equal
def attribute_of_a_weight():
    model = Stack(lambda self, y, x: y * getattr(self.up.weight, "gain", 1))
    model.layers[ODD].up.weight.gain = 2
    return model


@none_equal
def value_of_a_buffer():
    gains = [nn.Buffer(torch.tensor(gain)) for gain in one_odd(2, 3)]
    return each(Stack(lambda self, y, x: y * 2 if self.gain > 2 else y), "gain", gains)


@none_equal
def hook_on_an_argument():
    def extra(self, y, x):
        x.register_hook(lambda gradient: gradient * 2)
        return y

    return Stack(extra, lambda layer, index, x: layer(x) + x)


@none_equal
def trained_global():
    model = Stack(lambda self, y, x: y * SHARED.weight)
    SHARED.weight = model.gain = nn.Parameter(torch.randn(4))
    return model


class Scaled(torch.autograd.Function):
    """Calls `on_backward` for its gradient's factor."""

    @staticmethod
    def forward(ctx, y, on_backward):
        ctx.on_backward = on_backward
        return y * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.on_backward(), None


@none_equal
def attribute_read_in_backward():
    return each(Stack(lambda self, y, x: Scaled.apply(y, lambda: self.gain)), "gain", one_odd(2, 3))


@none_equal
def attribute_changed_before_backward():
    def call(layer, index, x):
        x, layer.scale = layer(x), 2.0 + (index == ODD)
        return x

    return Stack(lambda self, y, x: Scaled.apply(y, lambda: self.scale), call)


@none_equal
def appending_in_backward():
    return Stack(lambda self, y, x: Scaled.apply(y, lambda: SHARED.log.append(1) or 2))


@none_equal
def gradient_taken_in_forward():
    def call(layer, index, x):
        return layer(x) + torch.autograd.grad((y := layer(x)).sum(), x, create_graph=True)[0] * y

    return Stack(None, call)


@pytest.mark.parametrize("name", NONE_EQUAL)
def test_layers_that_do_more_than_compute_are_all_traced(name, reused):
    assert_as_eager(NONE_EQUAL[name])
    assert reused == []


# In each case all layers are equal.
ALL_EQUAL = {}


def all_equal(case):
    ALL_EQUAL[case.__name__] = case
    return case


@all_equal
def index_that_is_not_read():
    return each(Stack(), "index", range(DEPTH))


@all_equal
def buffers_with_their_own_values():
    return each(
        Stack(lambda self, y, x: y * self.gain), "gain", [nn.Buffer(torch.randn(4)) for _ in range(DEPTH)]
    )


@all_equal
def module_that_all_share():
    return each(Stack(lambda self, y, x: self.shared(y)), "shared", [nn.Linear(4, 4)] * DEPTH)


@all_equal
def literals():
    return Stack(lambda self, y, x: y * torch.tensor([1.0, 2, 3, 4]) * torch.tensor(0.5))


@all_equal
def writes_through_views_inside():
    def extra(self, y, x):
        y[:, 1:3].mul_(2)
        y.t()[0] = x[:, 1]
        return y

    return Stack(extra)


@all_equal
def result_written_by_the_caller():
    return Stack(None, lambda layer, index, x: layer(x).mul_(index + 1))


@all_equal
def result_hooked_by_the_caller():
    def call(layer, index, x):
        (y := layer(x)).register_hook(lambda gradient: gradient * (index + 1))
        return y

    return Stack(None, call)


@all_equal
def unused_weight():
    return each(Stack(), "unused", [nn.Parameter(torch.ones(2)) for _ in range(DEPTH)])


@all_equal
def custom_backward():
    return Stack(lambda self, y, x: Scaled.apply(y, lambda: self.scale * 2))


@all_equal
def checkpointed_inside():
    return Stack(
        lambda self, y, x: checkpoint(lambda y: self.down(self.up(y).tanh()), y, use_reentrant=False)
    )


@all_equal
def inner_results_used_elsewhere():
    class Collecting(Stack):
        def forward(self, x):
            results = [self.first(x)]
            for layer in self.layers:
                results.append(layer(results[-1], results[0]))
            return results[-1] * results[3], results[2]

    return Collecting(lambda self, y, x, first: y * first)


@all_equal
def called_twice():
    return Stack(None, lambda layer, index, x: layer(layer(x)) if index == ODD else layer(x))


@pytest.mark.parametrize("name", ALL_EQUAL)
def test_layers_that_differ_only_in_what_they_do_not_read_are_equal(name, reused):
    assert_as_eager(ALL_EQUAL[name])
    assert {"layers.3", "layers.4", "layers.5"} <= set(reused)


CHANGES = {
    "attribute": lambda layer: setattr(layer, "scale", 3.0),
    "child": lambda layer: setattr(layer, "act", nn.Sigmoid()),
    "hook": lambda layer: layer.up.register_forward_hook(lambda module, args, y: y * 2),
    "flag": lambda layer: layer.eval(),
    "frozen": lambda layer: layer.down.requires_grad_(False),
    "list": lambda layer: layer.gains.append(2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_layer_that_never_ran_is_guarded(name):
    def make():
        model = Stack(lambda self, y, x: y * len(self.gains) * (1 + self.training))
        return each(model, "gains", [[1] for _ in range(DEPTH)])

    assert_as_eager(make, rows=(3, 3), change=lambda model: CHANGES[name](model.layers[ODD]))


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_each_layer_draws_the_masks_that_it_would_without_reuse(is_checkpointed, reused):
    def dropped(y):
        return F.dropout(y.exp(), 0.5).sin()

    def make():
        return Stack(
            lambda self, y, x: checkpoint(dropped, y, use_reentrant=False) if is_checkpointed else dropped(y)
        )

    with without_reuse():
        expected = run(make, sw.compile, rows=(16, 16))
    assert_all_close(run(make, sw.compile, rows=(16, 16)), expected, tolerance=0)
    assert len(reused) == DEPTH - 2


def test_errors_name_the_layer_that_never_ran(reused):
    model = Stack(lambda self, y, x: y + self.table[self.rows])
    each(model, "table", [nn.Buffer(torch.ones(2, 4)) for _ in range(DEPTH)])
    each(model, "rows", [nn.Buffer(torch.tensor([row] * 3)) for row in one_odd(1, 5)])
    with pytest.raises(IndexError) as caught:
        sw.compile(model)(torch.ones(3, 4))
    shown = "".join([*map(str, caught.traceback), *getattr(caught.value, "__notes__", ())])
    assert f"layers.{ODD} " in shown and f"layers.{ODD}" in reused


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


DEEP = {
    "llama": lambda: models.llama(num_hidden_layers=5, use_cache=False),
    "llama, checkpointed": lambda: checkpointed(models.llama(num_hidden_layers=5)),
    "gpt2 with dropout": lambda: models.gpt2(n_layer=5, use_cache=False, resid_pdrop=0.1, attn_pdrop=0.1),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", DEEP)
def test_a_real_model_gets_the_program_that_it_would_without_reuse(name, reused):
    def source():
        return sw.explain(model, {"dp": 2}, [sw.FSDP("dp")], example_inputs=models.text_batch()).source

    model = DEEP[name]().train()
    with without_reuse():
        expected = source()
    assert source() == expected
    assert [path.rpartition(".")[2] for path in reused] == ["2", "3", "4"]
