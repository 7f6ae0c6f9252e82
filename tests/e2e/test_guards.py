"""State that forward reads is guarded, or its module runs eagerly. It is never frozen at its first value."""

import array
import collections
import contextlib
import contextvars
import copy
import datetime
import enum
import functools
import importlib
import itertools
import json
import logging
import math
import numbers
import os
import queue
import random
import secrets
import sys
import threading
import time
import types
import uuid
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import Program
from reference import assert_close
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardwright as sw

X = torch.arange(1.0, 4.0)
GAIN = 1.0


def whole(module):
    return sw.compile(module, fullgraph=True)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        assert_close(actual, expected)
    else:
        assert actual == expected


def assert_as_eager(script, prepare=whole):
    """`script(prepare)` must see the same whether `prepare` compiles or does nothing."""
    assert_same(script(prepare), script(lambda module: module))


# Each case gives a forward and a change that alters its result.
GUARDED = {}


def guarded(case):
    GUARDED[case.__name__] = case
    return case


def setter(owner, name, value=2.0):
    return lambda: setattr(owner, name, value)


@guarded
def scheduler(patch):
    optimizer = torch.optim.SGD([nn.Parameter(X.clone())], lr=1.0)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return lambda m, x: x * (1 + schedule.last_epoch), lambda: (optimizer.step(), schedule.step())


@guarded
def method_of_a_scheduler(patch):
    optimizer = torch.optim.SGD([nn.Parameter(X.clone())], lr=1.0)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return lambda m, x: x * schedule.get_last_lr()[0], lambda: (optimizer.step(), schedule.step())


@guarded
def learning_rate(patch):
    optimizer = torch.optim.SGD([nn.Parameter(X.clone())], lr=1.0)
    return lambda m, x: x * optimizer.param_groups[0]["lr"], lambda: optimizer.param_groups[0].update(lr=2.0)


@guarded
def chain_map(patch):
    settings = collections.ChainMap({}, {"gain": 1.0})
    return lambda m, x: x * settings["gain"], lambda: settings.update(gain=2.0)


def settings_module(patch):
    patch.setitem(sys.modules, "some_settings", module := types.ModuleType("some_settings"))
    module.gain = 1.0
    return module


@guarded
def import_inside_forward(patch):
    def forward(m, x):
        from some_settings import gain

        return x * gain

    return forward, setter(settings_module(patch), "gain")


@guarded
def import_by_name(patch):
    return lambda m, x: x * importlib.import_module("some_settings").gain, setter(
        settings_module(patch), "gain"
    )


@guarded
def sys_modules(patch):
    return lambda m, x: x * sys.modules["_".join(["some", "settings"])].gain, setter(
        settings_module(patch), "gain"
    )


@guarded
def absent_global_of_a_module(patch):
    settings = settings_module(patch)
    return lambda m, x: x * getattr(settings, "other", 1.0), setter(settings, "other")


@guarded
def computed_name(patch):
    settings, parts = type("Settings", (), {"gain": 1.0}), ["ga", "in"]
    return lambda m, x: x * getattr(settings, "".join(parts)), setter(settings, "gain")


@guarded
def globals_by_name(patch):
    patch.setitem(globals(), "GAIN", 1.0)
    return lambda m, x: x * globals()["gain".upper()], lambda: globals().update(GAIN=2.0)


@guarded
def evaluated_text(patch):
    patch.setitem(globals(), "GAIN", 1.0)
    return lambda m, x: x * eval("GAIN + 1"), lambda: globals().update(GAIN=2.0)


@guarded
def shadowed_class_attribute(patch):
    child = type("Child", (type("Base", (), {"gain": 1.0}),), {})
    settings = child()
    return lambda m, x: x * settings.gain, setter(child, "gain")


@guarded
def function_attribute(patch):
    def helper():
        pass

    helper.gain = 1.0
    return lambda m, x: x * helper.gain, setter(helper, "gain")


@guarded
def replaced_library_function(patch):
    patch.setattr(F, "softsign", torch.sin)
    return lambda m, x: F.softsign(x), setter(F, "softsign", torch.cos)


@guarded
def environment_variable(patch):
    patch.setenv("SOME_GAIN", "1")
    return lambda m, x: x * float(os.environ["SOME_GAIN"]), lambda: patch.setenv("SOME_GAIN", "2")


@guarded
def absent_environment_variable(patch):
    patch.delenv("SOME_GAIN", raising=False)
    return lambda m, x: x * float(os.getenv("SOME_GAIN", "1")), lambda: patch.setenv("SOME_GAIN", "2")


@guarded
def context_variable(patch):
    (gain := contextvars.ContextVar("gain")).set(torch.ones(3))
    return lambda m, x: x * gain.get(), lambda: gain.set(X)


@guarded
def thread_local(patch):
    local = threading.local()
    return lambda m, x: x * getattr(local, "gain", 1.0), setter(local, "gain")


class Holder:
    gain = 1.0


@guarded
def weak_reference(patch):
    reference = weakref.ref(holder := Holder())
    return lambda m, x: x * reference().gain, setter(holder, "gain")


@guarded
def weak_dictionary(patch):
    gains = weakref.WeakKeyDictionary({(holder := Holder()): 1.0})
    return lambda m, x: x * gains[holder], lambda: gains.update({holder: 2.0})


@guarded
def packed_array(patch):
    gains = array.array("d", [1.0])
    return lambda m, x: x * gains[0], lambda: gains.__setitem__(0, 2.0)


@guarded
def cleared_cache(patch):
    holder = Holder()
    gain = functools.cache(lambda: holder.gain)
    return lambda m, x: x * gain(), lambda: (setattr(holder, "gain", 2.0), gain.cache_clear())


@guarded
def object_in_a_cache(patch):
    settings = functools.cache(lambda: Holder())
    return lambda m, x: x * settings().gain, lambda: setattr(settings(), "gain", 2.0)


@guarded
def torch_switch(patch):
    # Importing torch's operator samples, as other tests do, freezes these flags.
    patch.setitem(vars(torch.backends.m), "__allow_nonbracketed_mutation_flag", True)
    patch.setattr(torch.backends.cudnn, "benchmark", False)
    return lambda m, x: x * (1 + torch.backends.cudnn.benchmark), setter(
        torch.backends.cudnn, "benchmark", True
    )


@guarded
def log_level(patch):
    (logger := logging.getLogger("some.model")).setLevel(logging.INFO)
    return lambda m, x: x * (1 + logger.isEnabledFor(logging.DEBUG)), lambda: logger.setLevel(logging.DEBUG)


@guarded
def closure_of_a_special_method(patch):
    holder = Holder()
    gains = type("Gains", (), {"__getitem__": lambda self, key: holder.gain})()
    return lambda m, x: x * gains[0], setter(holder, "gain")


@guarded
def member_of_a_set(patch):
    holders = {holder := Holder()}
    return lambda m, x: x * sum(member.gain for member in holders), setter(holder, "gain")


@guarded
def attribute_of_an_enum(patch):
    member = enum.Enum("Mode", "FAST", module=__name__).FAST
    member.gain = 1.0
    return lambda m, x: x * member.gain, setter(member, "gain")


@guarded
def bound_method_of_a_dict(patch):
    get = (gains := {"first": 1.0}).get
    return lambda m, x: x * get("first"), lambda: gains.update(first=2.0)


@guarded
def table_by_id(patch):
    weight = nn.Parameter(X.clone())
    gains = {id(weight): 3.0}
    return lambda m, x: x * gains.get(id(weight), 1.0), lambda: gains.update({id(weight): 2.0})


@pytest.mark.parametrize("name", GUARDED)
def test_state_is_guarded(name, monkeypatch):
    forward, change = GUARDED[name](monkeypatch)
    module = whole(Program(forward))
    before = module(X)
    assert_same([before, module(X)], [forward(None, X)] * 2)
    change()
    assert_same(module(X), forward(None, X))
    assert not torch.equal(before, module(X)) and module.forward.compiles <= 2


def test_the_default_device_and_attention_kernels_are_guarded():
    compiled = whole(lambda x: (F.scaled_dot_product_attention(x, x, x), torch.empty(1).device))
    x = torch.ones(1, 1, 2, 2)
    assert compiled(x)[1].type == "cpu"
    with torch.device("meta"):
        assert compiled(x)[1].type == "meta"
    with sdpa_kernel(SDPBackend.MATH):
        compiled(x)
    assert compiled.compiles == 3


def test_a_module_that_forward_imports_first_holds_real_tensors(tmp_path, monkeypatch):
    (tmp_path / "some_tables.py").write_text("import torch\nTABLE = torch.ones(3) * 2\n")
    monkeypatch.syspath_prepend(tmp_path)

    def forward(x):
        import some_tables

        return x * some_tables.TABLE

    compiled = whole(forward)
    assert_same(compiled(X), X * 2)
    assert_same(sys.modules["some_tables"].TABLE, torch.full((3,), 2.0))
    sys.modules["some_tables"].TABLE = X
    assert_same(compiled(X), X * X)
    del sys.modules["some_tables"]


# Symbols and fakes stay out of sight


def by_pattern(k):
    match k:
        case int():
            return "an int"


OF_A_NUMBER = {
    "classes": lambda k: (isinstance(k, int), type(k) is int, isinstance(k, numbers.Integral), by_pattern(k)),
    "comparison": lambda k: (k > 1) is True,
    "f-string": lambda k: {f"loss_{k}": f"{k:03d}"},
    "text": lambda k: (str(k), repr([k]), "%s" % k, str(k / 2)),  # noqa: UP031
    "key": lambda k: ({2: "a", 3: "b", 4: "c", 5: "d"}[k], hash(k), k in {4}),
    "json": lambda k: json.dumps(k),
    "method": lambda k: (k.bit_length(), copy.deepcopy(k)),
}


@pytest.mark.parametrize("name", OF_A_NUMBER)
def test_a_symbol_acts_as_its_number(name):
    use = OF_A_NUMBER[name]
    of_argument, of_size = whole(lambda k: use(k)), whole(lambda x: use(x.size(0)))
    for k in (2, 3, 4, 5):
        assert_same([of_argument(k), of_size(torch.ones(k))], [use(k)] * 2)


def test_classes_and_assertions_fix_no_size():
    def forward(x):
        torch._assert(x.dim() == 1, f"got {x.shape} with {x.size(0)} rows")
        return x * 2 if isinstance(x.size(0), int) and type(x.size(0)) is int else x

    compiled = whole(forward)
    for size in range(2, 7):
        assert_same(compiled(torch.ones(size)), torch.full((size,), 2.0))
    assert compiled.compiles == 2


class Scaled(nn.Parameter):
    gain = 3.0

    def scaled(self):
        return self * self.gain


def test_tensors_have_their_own_classes():
    def forward(m, x):
        classes = type(x + 1), type(m.plain), type(m.scaled), type(type(x)) is type
        return classes, isinstance(m.scaled, Scaled), isinstance(m.plain, Scaled), m.scaled.scaled()

    assert_as_eager(lambda prepare: prepare(Program(forward, plain=nn.Parameter(X), scaled=Scaled(X)))(X))
    assert "type" not in globals()


def test_attributes_of_tensors_are_guarded_and_replayed():
    def forward(m, x):
        y = x * m.weight * getattr(m.weight, "gain", 1.0) * getattr(x, "gain", 1.0)
        m.weight.last, y.source = x + 1, "forward"
        return y

    def script(prepare):
        module, x = prepare(Program(forward, weight=nn.Parameter(X.clone()))), X.clone()
        seen = [module(x)]
        for owner in (module.weight, x):
            owner.gain = 3.0
            seen += [module(x), module(x).source, module.weight.last]
        return seen

    assert_as_eager(script)


def test_freezing_inside_forward_reaches_the_parameter():
    def script(prepare):
        module = prepare(Program(lambda m, x: m.a.requires_grad_(False)(m.b(x)).sum(), a=a(), b=a()))
        for _ in range(2):
            module(X).backward()
        return [(p.requires_grad, p.grad) for p in module.parameters()]

    def a():
        torch.manual_seed(0)
        return nn.Linear(3, 3)

    assert_as_eager(script)


def test_caches_hold_real_tensors():
    def script(prepare):
        mask, weak = functools.lru_cache(lambda size: torch.ones(size).cumsum(0)), weakref.WeakKeyDictionary()

        class Layer(nn.Module):
            @functools.cached_property
            def table(self):
                return torch.ones(1) * 2

            @staticmethod
            @functools.cache
            def ramp(size):
                return torch.arange(size)

            def forward(self, x):
                type(self).last = forward_of.last = weak[self] = x + 1
                return x * mask(len(x)) * self.table + self.ramp(len(x))

        def forward_of():
            pass

        layer = prepare(Layer())
        results = [layer(torch.ones(size)) for size in (3, 3, 4, 5)]
        return results, mask(3), layer.table, layer.ramp(4), Layer.last, forward_of.last, weak[layer]

    assert_as_eager(script)


def test_caches_that_are_keyed_by_a_buffer_or_a_new_tensor():
    def script(prepare):
        doubled = functools.lru_cache(lambda tensor, size: tensor[:size] * 2)

        class Layer(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("table", torch.arange(4.0))

            def forward(self, x):
                return doubled(x + 1, len(x)) * doubled(self.table, len(x))

        layer = prepare(Layer())
        results = [layer(torch.full((3,), value)) for value in (1.0, 2.0)]
        layer.table = torch.ones(4)
        return [*results, layer(torch.ones(3))]

    assert_as_eager(script)


def test_logging_is_replayed(caplog):
    logger = logging.getLogger("some.layer")
    once = functools.cache(lambda text: logger.warning(text))

    def forward(x):
        once("first")
        logger.warning("sum %s", x.sum())
        logger.debug("hidden %s", x)
        return x

    compiled = whole(forward)
    compiled(X), compiled(X + 1)
    assert caplog.messages == ["first", "sum tensor(6.)", "sum tensor(9.)"]


def test_what_is_pure_or_unused_compiles_whole(tmp_path):
    def forward(m, x):
        gain = random.Random(0).random() + np.random.default_rng(0).random() + math.pi
        return x * float(gain) * m.notes.gain * next(itertools.count(2)), isinstance(m.notes.file, str)

    with (tmp_path / "notes").open("w") as file:
        notes = types.SimpleNamespace(gain=2.0, file=file, steps=itertools.count(), jobs=queue.Queue())
        assert_as_eager(lambda prepare: prepare(Program(forward, notes=notes))(X))
        assert notes.file is file


# Each case gives a forward that no guard can follow, and a look at the state that it changes.
UNGUARDABLE = {}


def unguardable(case):
    UNGUARDABLE[case.__name__] = case
    return case


@unguardable
def counter(folder):
    steps = itertools.count(1)
    return lambda m, x: x * next(steps), lambda: next(steps)


@unguardable
def bound_generator(folder):
    draw = random.Random(0).random
    return lambda m, x: x * draw(), draw


@unguardable
def numpy_generator(folder):
    generator = np.random.default_rng(0)
    return lambda m, x: x * generator.random(), generator.random


@unguardable
def global_generator(folder):
    random.seed(0)
    return lambda m, x: x * random.uniform(1, 2), random.random


@unguardable
def global_numpy_generator(folder):
    np.random.seed(0)
    return lambda m, x: x * np.random.rand(), np.random.rand


@unguardable
def written_array(folder):
    counts = np.zeros(1)
    return lambda m, x: x * np.add(counts, 1, out=counts).item(), counts.tolist


@unguardable
def job_queue(folder):
    jobs = queue.Queue()
    return lambda m, x: jobs.put(x + 1), lambda: list(jobs.queue)


@unguardable
def appended_file(folder):
    (path := folder / "log").write_text("")

    def forward(m, x):
        with open(path, "a") as file:
            file.write("step")

    return forward, path.read_text


@unguardable
def read_file(folder):
    (path := folder / "gain").write_text("2")
    return lambda m, x: x * float(path.read_text()), lambda: path.write_text("3")


@unguardable
def keyed_by_parameter(folder):
    weight = nn.Parameter(X.clone())
    gains = {weight: 2.0}
    return lambda m, x: x * gains.get(weight, 1.0), lambda: None


@unguardable
def gradient(folder):
    weight = nn.Parameter(X.clone())
    weight.grad = X * 2
    return lambda m, x: x if weight.grad is None else x * weight.grad, lambda: None


@unguardable
def unfreezing(folder):
    weight = nn.Parameter(X.clone(), requires_grad=False)
    return lambda m, x: x * weight.requires_grad_(), lambda: weight.requires_grad


@unguardable
def cached_weight(folder):
    weight = nn.Parameter(X.clone())
    doubled = functools.cache(lambda: weight.detach() * 2)
    return lambda m, x: x * weight * doubled(), doubled


@pytest.mark.parametrize("name", UNGUARDABLE)
@pytest.mark.fallback
def test_what_no_guard_can_follow_runs_eagerly(name, tmp_path):
    def script(prepare):
        forward, look = UNGUARDABLE[name](tmp_path)
        module = prepare(Program(forward))
        return [module(X), module(X), look(), module(X)]

    assert_as_eager(script, sw.compile)


@pytest.mark.parametrize("name", UNGUARDABLE)
def test_a_refusal_leaves_the_state_as_it_was(name, tmp_path):
    expected = UNGUARDABLE[name](tmp_path)[1]()
    forward, look = UNGUARDABLE[name](tmp_path)
    with pytest.raises(sw.ShardwrightError, match=r"\.py:\d+"):
        whole(Program(forward))(X)
    assert_same(look(), expected)


def reseeded_dropout():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(torch.seed() % sys.maxsize)
        return F.dropout(torch.ones(200))


def swallowed():
    with contextlib.suppress(Exception):
        return time.perf_counter_ns()


FRESH = {
    "clock": lambda: time.perf_counter_ns(),
    "swallowed": swallowed,
    "date": lambda: datetime.datetime.now().isoformat(),
    "urandom": lambda: os.urandom(8),
    "secrets": lambda: secrets.token_hex(),
    "uuid": lambda: uuid.uuid4().hex,
    "unseeded": lambda: random.Random().random(),
    "unseeded numpy": lambda: np.random.default_rng().beta(1, 1),
    "torch.seed": reseeded_dropout,
}


@pytest.mark.parametrize("name", FRESH)
@pytest.mark.fallback
def test_a_fresh_value_is_fresh_on_each_call(name):
    draw = FRESH[name]
    module = sw.compile(Program(lambda m, x: draw()))
    assert repr(module(X)) != repr(module(X))
    with pytest.raises(sw.ShardwrightError, match=r"(?s)forward (calls|draws).*test_guards.py:\d+"):
        whole(Program(lambda m, x: draw()))(X)
