"""What forward learns by looking at tensors, modes and functions is eager's, or its module runs eagerly."""

import pytest
import torch
from cases import Program
from reference import assert_close
from torch import nn
from torch.nn import functional as F

import shardwright as sw

X = torch.arange(1.0, 4.0)


def test_a_tensor_shows_its_own_class_and_attributes():
    def forward(m, x):
        y = x + 1
        y.__dict__["mark"], y.other = 2, 3
        vars(m.weight)["uses"] = m.weight.__dict__.get("uses", 0) + 1
        classes = [value.__class__ for value in (x, y, m.weight)]
        return y, len(x.__dict__), classes, dict(vars(x)), dict(y.__dict__), [*vars(m.weight)]

    def script(prepare):
        module, x = prepare(Program(forward, weight=nn.Parameter(X))), X.clone()
        first = module(x)
        x.gain = 2
        results = [first, module(x), module(x)]
        return [(y.tolist(), y.mark, rest) for y, *rest in results], module.weight.uses

    assert script(sw.compile) == script(lambda module: module)


TEXTS = {
    "str": lambda x: len(str(x)),
    "repr": lambda x: int("nan" in repr(x)),
    "f-string": lambda x: len(f"{x * 2}"),
    "in a list": lambda x: len("%s" % [x]),
    "generator": lambda x: torch.get_rng_state().sum(),
    "generator's method": lambda x: torch.default_generator.get_state().sum(),
    "generator as bytes": lambda x: sum(torch.get_rng_state().tolist()),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.fallback
def test_what_tracing_cannot_know_runs_eagerly(name):
    def forward(m, x):
        return x * TEXTS[name](x)

    module = sw.compile(Program(forward))
    for seed, x in enumerate([X, X * 1000, torch.tensor([1.0, 2.0, torch.nan])]):
        torch.manual_seed(seed)
        torch.testing.assert_close(module(x), forward(None, x), equal_nan=True)
    with pytest.raises(sw.ShardwrightError, match=r"test_introspection.py:\d+"):
        sw.compile(Program(forward), fullgraph=True)(X)


@pytest.mark.fallback
def test_a_generator_state_that_outlives_forward_is_the_real_one():
    def forward(m, x):
        m.state = torch.get_rng_state()
        return x

    module = sw.compile(Program(forward))
    for seed in range(2):
        torch.manual_seed(seed)
        module(X)
        assert type(module.state) is torch.Tensor and torch.equal(module.state, torch.get_rng_state())


def test_a_generator_state_that_is_only_put_back_compiles_whole():
    def forward(m, x):
        state = torch.get_rng_state()
        first = F.dropout(x)
        torch.set_rng_state(state)
        return first, F.dropout(x)

    first, second = sw.compile(Program(forward))(torch.ones(100))
    assert torch.equal(first, second) and 0 < first.count_nonzero() < 100


@pytest.mark.fallback
def test_a_tensor_in_the_message_of_an_error_compiles_whole():
    def forward(m, x):
        torch._assert(x.dim() == 1, f"{x} is no vector")
        if len(x) > 3:
            raise ValueError(f"{x} is too long")
        return x * 2

    module = sw.compile(Program(forward))
    assert_close(module(X), X * 2)
    assert module.forward.compiles == 1
    with pytest.raises(ValueError, match=r"tensor\(\[1., 1., 1., 1.\]\) is too long"):
        module(torch.ones(4))


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: torch.is_inference_mode_enabled(),
        lambda x: x.is_inference(),
        lambda x: (x + 1).is_inference(),
    ],
    ids=["mode", "input", "result"],
)
@pytest.mark.fallback
def test_inference_mode(ask):
    def forward(m, x):
        return x * (2 if ask(x) else 3)

    module = sw.compile(Program(forward))
    with torch.inference_mode():
        frozen = X.clone()
    for mode, x in [
        (torch.no_grad, X),
        (torch.inference_mode, X),
        (torch.no_grad, frozen),
        (torch.no_grad, X),
    ]:
        with mode():
            assert_close(module(x), forward(None, x))
    assert module.forward.compiles == 1


def global_gain(x, gain=1.0, *, shift=0.0):
    return x * gain + shift


@pytest.mark.parametrize("is_local", [True, False])
def test_defaults_are_guarded(is_local, monkeypatch):
    def local_gain(x, gain=1.0, *, shift=None):
        return x * gain + (shift or 0)

    function = local_gain if is_local else global_gain
    module = sw.compile(Program(lambda m, x: function(x)))
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(function, "__defaults__", (2.0,)),
        lambda: monkeypatch.setattr(function, "__defaults__", (2.0, 3.0)),
        lambda: monkeypatch.setattr(function, "__kwdefaults__", {"shift": 1.0}),
        lambda: function.__kwdefaults__.update(shift=5.0),
    ]
    for change in changes:
        change()
        assert_close(module(X), function(X))
