"""Constants, ranges and random numbers."""

import math
from typing import Any

import torch

from ... import torch_internals as internals
from ...dialects.builder import Number
from ...dialects.ops import Value, type_of
from ...dialects.primitives import Random
from ...sharding.dtypes import DTYPES, is_float
from ..trace import aten
from .context import Context, imports

_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
_EMPTY = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)


def _filled(b: Context, value: Any) -> Value | None:
    if isinstance(value, Value):
        return b.broadcast(b.cast(b.reshape(value, ()), b.result.dtype), b.result.shape)
    return None if isinstance(value, complex) else b.constant(value, b.result.dtype, b.result.shape)


@imports(*_ZEROS, *_EMPTY, aten.empty_permuted)
def _zeros(b: Context, *arguments: object) -> Value | None:
    """Import zeros. They serve for empty tensors too, so that all ranks hold the same."""
    return _filled(b, 0)


@imports(aten.ones, aten.ones_like, aten.new_ones)
def _ones(b: Context, *arguments: object) -> Value | None:
    return _filled(b, 1)


@imports(aten.full, aten.full_like, aten.fill)
def _full(b: Context, like: object, value: object, *options: object) -> Value | None:
    return _filled(b, value)


@imports(aten.new_full)
def _new_full(b: Context, like: object, size: object, value: object, *options: object) -> Value | None:
    return _filled(b, value)


@imports(aten.scalar_tensor)
def _scalar(b: Context, value: object, *options: object) -> Value | None:
    return _filled(b, value)


@imports(aten.arange)
def _arange(b: Context, *arguments: Any) -> Value | None:
    named = {
        argument.name: value for argument, value in zip(internals.schema(b.call.op).arguments, arguments)
    }
    start, step = named.get("start", 0), named.get("step", 1)
    is_whole = not isinstance(start, float) and not isinstance(step, float)
    if not is_whole and not is_float(b.result.dtype):
        return None
    counted = b.cast(b.iota(b.result.shape[0]), "i64" if is_whole else "f64")
    return b.cast(b.apply("add", b.apply("mul", counted, step), start), b.result.dtype)


def uniform(b: Context, substream: int = 0) -> Value:
    """Random f32 numbers in [0, 1), in the result's shape."""
    stream = (b.call.stream or 0) ^ (substream * 0x2545F4914F6CDD1D)
    return b.one(Random(stream), b.positions(b.result.shape), b.seed)


def _scaled(b: Context, values: Value, scale: Number, shift: Number) -> Value:
    values = b.apply("mul", values, scale)
    return b.cast(b.apply("add", values, shift) if shift else values, b.result.dtype)


def _takes_f32_randomness(b: Context) -> bool:
    return b.result.dtype in ("f32", "f16", "bf16")


@imports(aten.rand, aten.rand_like, aten.uniform.default)
def _rand(b: Context, *arguments: Any) -> Value | None:
    if not _takes_f32_randomness(b):
        return None
    low, high = arguments[1:3] if b.call.op is aten.uniform.default else (0.0, 1.0)
    values = uniform(b)
    if b.result.dtype != "f32":
        # Round down to the type's own steps, so that 1 is never reached.
        steps = 2 / torch.finfo(getattr(torch, DTYPES[b.result.dtype].torch_name)).eps
        values = b.apply("div", b.cast(b.cast(b.apply("mul", values, steps), "i32"), "f32"), steps)
    return _scaled(b, values, high - low, low)


@imports(aten.randn, aten.randn_like, aten.normal_.default, aten.normal_functional)
def _randn(b: Context, *arguments: Any) -> Value | None:
    """Normal random numbers, by the Box-Muller transform."""
    if not _takes_f32_randomness(b):
        return None
    mean, deviation = arguments[1:3] if "normal" in str(b.call.op) else (0.0, 1.0)
    radius = b.apply("sqrt", b.apply("mul", b.apply("log", b.apply("sub", 1.0, uniform(b))), -2.0))
    angle = b.apply("mul", uniform(b, 1), 2 * math.pi)
    return _scaled(b, b.apply("mul", radius, b.apply("cos", angle)), deviation, mean)


@imports(aten.bernoulli, aten.bernoulli_)
def _bernoulli(b: Context, x: Value, *arguments: Any) -> Value:
    chance = arguments[0] if len(arguments) == 2 else x
    chance = b.cast(chance, "f32") if isinstance(chance, Value) else chance
    return b.cast(b.apply("lt", uniform(b), chance), b.result.dtype)


@imports(aten.native_dropout_backward)
def _masked(b: Context, x: Value, kept: Value, scale: float) -> Value:
    return b.apply("mul", b.apply("mul", x, b.cast(kept, type_of(x).dtype)), scale)


@imports(aten.native_dropout)
def _dropout(b: Context, x: Value, chance: float, training: bool | None) -> list[Value]:
    if training is False:
        return [x, b.constant(True, "bool", type_of(x).shape)]
    kept = b.apply("lt", uniform(b), 1 - chance)
    return [_masked(b, x, kept, 1 / (1 - chance) if chance < 1 else 0.0), kept]
