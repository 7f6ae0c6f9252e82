"""Ops that work on each element alone. Their operands broadcast as in NumPy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...sharding.dtypes import DTYPES, is_float
from ...sharding.rules import FactorRule, Rule, aligned
from ...sharding.sizes import Shape, Size
from ...sharding.tensor_type import TensorType
from ..primitive import Primitive, Types, primitive, require, shapes
from ..traits import Magnitudes


class Function(NamedTuple):
    arity: int
    # The kinds of element that it takes. All operands have one type, apart from `where`'s first.
    kinds: tuple[str, ...] = ("float",)
    linear: tuple[tuple[int, ...], ...] = ()
    compares: bool = False


_NUMBERS = ("float", "int")
_BITS = ("int", "bool")
_ORDERED = ("float", "int", "bool")
_UNARY = "exp expm1 log log1p floor ceil sqrt rsqrt reciprocal sin cos tanh erf sigmoid silu gelu gelu_tanh"

FUNCTIONS: dict[str, Function] = {
    "add": Function(2, _NUMBERS, ((0, 1),)),
    "sub": Function(2, _NUMBERS, ((0, 1),)),
    "mul": Function(2, _NUMBERS, ((0,), (1,))),
    "div": Function(2, linear=((0,),)),
    "neg": Function(1, _NUMBERS, ((0,),)),
    "abs": Function(1, _NUMBERS),
    "relu": Function(1, _NUMBERS),
    "pow": Function(2),
    "maximum": Function(2, _NUMBERS),
    "minimum": Function(2, _NUMBERS),
    "where": Function(3, _ORDERED, ((1, 2),)),
    "not": Function(1, _BITS),
    **dict.fromkeys(("and", "or", "xor"), Function(2, _BITS)),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), Function(2, _ORDERED, compares=True)),
    **dict.fromkeys(_UNARY.split(), Function(1)),
    # These take the gradient and the function's input,
    **dict.fromkeys(("silu_backward", "gelu_backward", "gelu_tanh_backward"), Function(2)),
    # and these the gradient and its output.
    **dict.fromkeys(("relu_backward", "tanh_backward", "sigmoid_backward"), Function(2)),
}

_COMPARISONS = {name for name, function in FUNCTIONS.items() if function.compares}
_CHEAP = {*"add sub mul neg abs relu maximum minimum where not and or xor".split(), *_COMPARISONS}
_COMMUTATIVE = {"add", "mul"}
# What ATen's forms of them can do: write over the first operand, and take a number for the second.
_IN_PLACE = {*"add sub mul div pow neg abs relu".split(), *_UNARY.split()}
_IN_PLACE |= {f"{kind}_backward" for kind in ("relu", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh")}
_IN_PLACE -= {"gelu", "gelu_tanh"}
_TAKE_A_NUMBER = {"add", "sub", "mul", "div", "pow", *_COMPARISONS}


def broadcast_shape(operands: Types) -> Shape:
    rank = max(tensor.rank for tensor in operands)
    shape: list[Size] = [1] * rank
    for tensor in operands:
        for dim, size in enumerate(tensor.shape, rank - tensor.rank):
            if size != 1:
                require(shape[dim] in (1, size), f"sizes {shape[dim]} and {size} do not broadcast")
                shape[dim] = size
    return tuple(shape)


def pointwise_rule(operands: Types, results: Types, linear: tuple[tuple[int, ...], ...] = ()) -> Rule:
    labels = aligned(shapes([*operands, *results]))
    return FactorRule(shapes(operands), shapes(results), labels, linear=linear)


@primitive
class Pointwise(Primitive):
    """An elementwise function. Low-precision floats compute in f32 and round once."""

    names = tuple(FUNCTIONS)
    arity = (1, 3)
    is_elementwise = is_fusible = True
    kind: str

    @property
    def is_costly(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.kind not in _CHEAP

    @property
    def magnitudes(self) -> Magnitudes:
        return Magnitudes(0.0, 1.0) if self.kind in ("sigmoid", "tanh", "sin", "cos") else Magnitudes()

    def gain(self, ports: tuple[int, ...], operands: Sequence[Magnitudes]) -> float:
        if self.kind == "div":
            return 1 / operands[1].least if operands[1].least else math.inf
        return operands[1 - ports[0]].most if self.kind == "mul" else 1.0

    def overwritable_ports(self) -> tuple[int, ...]:
        return (0, 1) if self.kind in _COMMUTATIVE else (0,) if self.kind in _IN_PLACE else ()

    def number_ports(self) -> tuple[int, ...]:
        return (1, 0) if self.kind in (*_COMMUTATIVE, "sub") else (1,) if self.kind in _TAKE_A_NUMBER else ()

    def signature(self, operands: Types) -> Types:
        function = FUNCTIONS[self.kind]
        require(len(operands) == function.arity, f"it takes {function.arity} operands, not {len(operands)}")
        values = operands[1:] if self.kind == "where" else operands
        dtype = values[0].dtype
        require(self.kind != "where" or operands[0].dtype == "bool", "its condition must be bool")
        require(all(tensor.dtype == dtype for tensor in values), "its operands' types differ; cast one")
        require(DTYPES[dtype].kind in function.kinds, f"it does not take {dtype}")
        return [TensorType("bool" if function.compares else dtype, broadcast_shape(operands))]

    def rule(self, operands: Types, results: Types) -> Rule:
        return pointwise_rule(operands, results, FUNCTIONS[self.kind].linear)


@primitive
class Cast(Primitive):
    """Converts to another element type."""

    names = ("cast",)
    is_cast = is_elementwise = is_fusible = relays = True
    dtype: str

    def signature(self, operands: Types) -> Types:
        require(self.dtype in DTYPES, f"{self.dtype!r} is not an element type")
        return [TensorType(self.dtype, operands[0].shape)]

    def rule(self, operands: Types, results: Types) -> Rule:
        source = operands[0].dtype
        exact = is_float(source) and is_float(self.dtype) and DTYPES[self.dtype].bytes > DTYPES[source].bytes
        return pointwise_rule(operands, results, ((0,),) if exact else ())

    def global_results(self, operands: Sequence[TensorType | None]) -> Sequence[TensorType | None]:
        return [operands[0] and operands[0]._replace(dtype=self.dtype)]


@primitive
class Random(Primitive):
    """A uniform f32 in [0, 1) for each i64 position, given an i64 seed.

    It is the top 24 bits of SplitMix64's output for the state `(seed ^ stream) + position * gamma`,
    so it depends on the position in the whole tensor and never on the layout.
    """

    names = ("random",)
    arity = (2, 2)
    is_costly = is_elementwise = is_fusible = True
    stream: int

    def signature(self, operands: Types) -> Types:
        positions, seed = operands
        require(positions.dtype == "i64" and seed == TensorType("i64", ()), "it takes i64[...] and i64[]")
        require(0 <= self.stream < 1 << 63, "its stream must fit in 63 bits")
        return [TensorType("f32", positions.shape)]

    def rule(self, operands: Types, results: Types) -> Rule:
        return pointwise_rule(operands, results)
