"""Device functions for generated kernels, which know this module as `fn`."""

# Triton reads annotations as types of its own, so these functions have none but `tl.constexpr`.
# ruff: noqa: ANN001, ANN201, ANN202
# pyright: reportArgumentType=false, reportCallIssue=false, reportOptionalOperand=false, reportOperatorIssue=false

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

# Releases of torch differ in whether a number too large for e4m3 becomes NaN or the largest value.
_E4M3_OVERFLOW = tl.constexpr(int(torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).view(torch.uint8)))


@triton.jit
def bf16(x):
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def f16(x):
    return x.to(tl.float16).to(tl.float32)


@triton.jit
def _encode_float8(x, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr, OVER: tl.constexpr):
    """Rounds to nearest even with integer arithmetic, which gives the same bits on every GPU."""
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    odd = (size >> (23 - MANTISSA)) & 1
    normal = (size + ((1 << (22 - MANTISSA)) - 1 - ((127 - BIAS) << 23)) + odd) >> (23 - MANTISSA)
    # Beside this power of two, the last place of an f32 is the smallest float8, so adding it rounds.
    small = (tl.abs(x) + 2.0 ** (24 - BIAS - MANTISSA)).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(size < (128 - BIAS) << 23, small, tl.where(normal > LARGEST, OVER, normal))
    return (tl.where(size > 0x7F800000, 0x7F, code) | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def encode_f8e4m3(x):
    return _encode_float8(x, 3, 7, 0x7E, _E4M3_OVERFLOW)


@triton.jit
def encode_f8e5m2(x):
    return _encode_float8(x, 2, 15, 0x7B, 0x7C)


@triton.jit
def decode_f8e4m3(byte):
    bits = byte.to(tl.int32)
    half = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.int16).to(tl.float16, bitcast=True)
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)


@triton.jit
def decode_f8e5m2(byte):
    return (byte.to(tl.int32) << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def f8e4m3(x):
    return decode_f8e4m3(encode_f8e4m3(x))


@triton.jit
def f8e5m2(x):
    return decode_f8e5m2(encode_f8e5m2(x))


@triton.jit
def div(x, y):
    """Divides exactly. Triton's `/` on f32 may be off in the last places, so that 6 / 3 falls short of 2."""
    x, y = tl.broadcast(x, y)
    return x / y if x.dtype == tl.float64 else tl.div_rn(x, y)


@triton.jit
def reciprocal(x):
    return div(tl.full((), 1.0, x.dtype), x)


@triton.jit
def sqrt(x):
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit
def rsqrt(x):
    return 1.0 / tl.sqrt(x) if x.dtype == tl.float64 else libdevice.rsqrt(x)


@triton.jit
def pow(x, y):
    x, y = tl.broadcast(x, y)
    return libdevice.pow(x, y)


@triton.jit
def tanh(x):
    return libdevice.tanh(x)


@triton.jit
def log1p(x):
    return libdevice.log1p(x)


@triton.jit
def expm1(x):
    return libdevice.expm1(x)


@triton.jit
def maximum(x, y):
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(x, y):
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def max_along(x, AXIS: tl.constexpr):
    """The maximum along an axis. Unlike `tl.max`, it keeps NaN."""
    return tl.reduce(x, AXIS, maximum, keep_dims=True)


@triton.jit
def min_along(x, AXIS: tl.constexpr):
    return tl.reduce(x, AXIS, minimum, keep_dims=True)


@triton.jit
def relu(x):
    return tl.where(x <= 0, 0, x)


@triton.jit
def relu_backward(grad, output):
    return tl.where(output <= 0, 0, grad)


@triton.jit
def _quick_exp(x):
    """`exp` with results below 1e-38 as 0, which saves three of `tl.exp`'s five instructions."""
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * 1.4426950408889634)


@triton.jit
def _fma(x, y, z):
    """An explicit fused multiply-add, since kernels are compiled to contract nothing on their own."""
    return x * y + z if x.dtype == tl.float64 else tl.fma(x, y, z)


@triton.jit
def sigmoid(x):
    below = 1.0 + _quick_exp(x * -1.0)
    return 1.0 / below if x.dtype == tl.float64 else libdevice.fast_dividef(tl.full((), 1.0, x.dtype), below)


@triton.jit
def sigmoid_backward(grad, output):
    return grad * (1.0 - output) * output


@triton.jit
def tanh_backward(grad, output):
    return grad * (1.0 - output * output)


@triton.jit
def silu(x):
    return x * sigmoid(x)


@triton.jit
def silu_backward(grad, x):
    gate = sigmoid(x)
    return grad * gate * _fma(x, 1.0 - gate, 1.0)


@triton.jit
def _normal_below(x):
    return _fma(tl.erf(x * 0.7071067811865476), 0.5, 0.5)


@triton.jit
def gelu(x):
    return x * _normal_below(x)


@triton.jit
def gelu_backward(grad, x):
    return grad * _fma(x * 0.3989422804014327, _quick_exp(-0.5 * x * x), _normal_below(x))


@triton.jit
def _tanh_gate(x):
    """GELU's `(1 + tanh(u)) / 2` as `sigmoid(2u)`, which takes a third of the instructions."""
    return sigmoid(x * _fma(x * x, 0.07135481627260025, 1.5957691216057308))


@triton.jit
def gelu_tanh(x):
    return x * _tanh_gate(x)


@triton.jit
def gelu_tanh_backward(grad, x):
    gate = _tanh_gate(x)
    return grad * gate * _fma(x * (1.0 - gate), _fma(x * x, 0.21406444881780073, 1.5957691216057308), 1.0)


@triton.jit
def uniform(positions, seed, stream):
    """The numbers of `ops.uniform`: SplitMix64, whose last step leaves the top bits as they are."""
    state = (seed ^ tl.cast(stream, tl.int64)).to(tl.uint64) + positions.to(tl.uint64) * 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    # With a plain shift, the compiler would convert from 64 bits, which is several times slower.
    return tl.umulhi((state >> 32).to(tl.uint32), 1 << 24).to(tl.float32) * 2.0**-24


@triton.jit
def online_softmax(top, sums, x):
    """Takes a block into the running maximum, and into the sums of `exp(x - maximum)`."""
    new_top = maximum(top, max_along(x, 1))
    shift = tl.where(new_top == float("-inf"), 0.0, new_top)
    return new_top, _fma(sums, tl.exp(top - shift), _quick_exp(x - shift))


@triton.jit
def online_total(top, total, count):
    """A row's final sum. A row that is all -inf gives NaN, as `exp(x - maximum)` does."""
    return tl.where((top == float("-inf")) & (count > 0), float("nan"), total)
