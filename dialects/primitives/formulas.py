"""An attention mask as a pointwise formula of tensors that each have an entry for a query or for a key.

A formula is the number of such a tensor, `(function, formula, ...)`, or `("cast", dtype, formula)`.
One that gives `bool` says which keys a query sees. Any other is added to the scores.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from ...sharding.tensor_type import TensorType
from ..primitive import require
from .pointwise import FUNCTIONS, Cast, Pointwise

Formula: TypeAlias = Any

MASK_FUNCTIONS = frozenset("and or xor not eq ne lt le gt ge where add sub mul div neg abs".split())
MASK_FUNCTIONS |= {"minimum", "maximum"}
# Of the keys' positions and the queries'.
CAUSAL: Formula = ("le", 0, 1)


def formula_type(formula: Formula, operands: Sequence[TensorType]) -> TensorType:
    if type(formula) is int:
        require(0 <= formula < len(operands), f"its mask has no operand {formula}")
        return operands[formula]
    name, *parts = formula if type(formula) is tuple and formula else ("",)
    if name == "cast" and len(parts) == 2 and type(parts[0]) is str:
        return Cast(parts[0]).signature([formula_type(parts[1], operands)])[0]
    require(name in MASK_FUNCTIONS and len(parts) == FUNCTIONS[name].arity, f"{name!r} cannot be in a mask")
    return Pointwise(name).signature([formula_type(part, operands) for part in parts])[0]


def functions_in(formula: Formula) -> Iterator[str]:
    if type(formula) is tuple and formula:
        yield formula[0]
        for part in formula[1:]:
            yield from functions_in(part)
