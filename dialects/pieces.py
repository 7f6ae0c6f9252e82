"""Keeps the verifier's grip on a partitioned function, whose types are a rank's own.

Those say only that a value varies between ranks. So each also records the global type that it is a piece of,
and the op's rule must lead from the operands' global types to the results'. Where a pass spells an op out in
local steps, the values in between have none. A pending reduction is followed through those too.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias, cast

from xdsl.ir import Operation

from ..errors import ShardwrightError
from ..sharding.mesh import Mesh
from ..sharding.placement import SUM, Layout
from ..sharding.tensor_type import TensorType
from .attributes import TensorAttr, piece_attr
from .kernel import KernelOp
from .ops import Op, Value, global_type_of, global_types_of, set_type, type_of, types_of
from .primitive import Primitive, Types

GlobalTypes: TypeAlias = tuple[TensorType | None, ...]


def piece_types(primitive: Primitive, operands: Sequence[Value], results: Types) -> list[TensorAttr]:
    """The result types of an op that is new in a partitioned function."""
    known = global_types_of(operands)
    if (wholes := primitive.global_results(known)) is None:
        declares_layout = primitive.declared is not None and primitive.declared.layout
        is_unsplit = known == types_of(operands) and not declares_layout
        wholes = results if is_unsplit else [None] * len(results)
    return list(map(piece_attr, results, wholes))


def inherit_global_type(old: Value, new: Value, mesh: Mesh) -> None:
    """Give `new`, which replaces `old`, its global type, if it has none and its op's rule agrees."""
    if type_of(new) == type_of(old):
        offer_global_type(new, global_type_of(old), mesh)


def offer_global_type(new: Value, whole: TensorType | None, mesh: Mesh) -> None:
    """Record that `new` is a piece of `whole`, if nothing else is known and its op's rule agrees."""
    op = new.owner
    if global_type_of(new) is None and new.first_use is None and whole is not None and isinstance(op, Op):
        results = tuple(whole if result is new else global_type_of(result) for result in op.results)
        if _fits(op.primitive, global_types_of(op.operands), results, mesh) is not False:
            set_type(new, piece_attr(type_of(new), whole))


@lru_cache(maxsize=1 << 14)
def _fits(primitive: Primitive, operands: GlobalTypes, results: GlobalTypes, mesh: Mesh) -> bool | None:
    """Whether the op leads from these global types to those, or None if too few are known."""
    if (inferred := primitive.global_results(operands)) is not None:
        pairs = [(ours, theirs) for ours, theirs in zip(inferred, results) if ours and theirs]
        if any(ours._replace(pending=theirs.pending) != theirs for ours, theirs in pairs):
            return False
        return True if len(pairs) == len(results) else None
    if None in operands or None in results:
        return None
    try:
        return not results or primitive.fits_globally(cast(Types, operands), cast(Types, results), mesh)
    except ShardwrightError:
        return False


@lru_cache(maxsize=1 << 14)
def is_piece(attribute: TensorAttr, mesh: Mesh) -> bool:
    """Whether a type is what a rank holds of the global type that it records."""
    tensor, whole = attribute.data
    try:
        return whole is None or (whole.canonical(mesh) == whole and whole.local(mesh) == tensor)
    except ShardwrightError:
        return False


def _listed(types: Iterable[TensorType | None]) -> str:
    return ", ".join("?" if tensor is None else str(tensor) for tensor in types)


class PieceVerifier:
    """Checks the ops of one function in order. Their local types must have been verified."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        # The reductions that are certainly pending in values whose global type is not known.
        self._pending: dict[Value, Layout] = {}
        # The forms of the ops that have passed on their types alone.
        self._passed: set[tuple[int, ...]] = set()

    def pending(self, value: Value) -> Layout:
        if (whole := global_type_of(value)) is None:
            return self._pending.get(value, ())
        return tuple(entry for entry in whole.layout if entry[1].is_partial)

    def require(self, op: Op, value: Value, expected: TensorType | None) -> None:
        """Fail unless `value` can be a piece of `expected`."""
        found = global_type_of(value)
        if expected is None or found == expected:
            return
        if found is not None or not set(self.pending(value)) <= set(expected.layout):
            op.fail(
                f"it takes {expected}, but its operand is {found or 'still partial'}.\n"
                "  A collective is missing, or does not fit."
            )

    def verify(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            if isinstance(op, KernelOp):
                self._verify_kernel(op)
            elif isinstance(op, Op) and (form := op.form) not in self._passed:
                self._verify_op(op)
                if None not in global_types_of((*op.operands, *op.results)):
                    self._passed.add(form)

    def _verify_kernel(self, kernel: KernelOp) -> None:
        self._pending.update(zip(kernel.body.args, map(self.pending, kernel.operands)))
        self.verify(kernel.ops())
        if global_types_of(kernel.results) != global_types_of(kernel.yielded):
            kernel.fail(f"it yields pieces of {_listed(global_types_of(kernel.yielded))}.\n  Write those.")
        self._pending.update(zip(kernel.results, map(self.pending, kernel.yielded)))

    def _verify_op(self, op: Op) -> None:
        for result in op.results:
            if not is_piece(result.type, self.mesh):
                op.fail(f"{type_of(result)} is not a rank's piece of {global_type_of(result)}")
        for value, expected in zip(op.operands, op.primitive.global_operands):
            self.require(op, value, expected)
        operands, results = global_types_of(op.operands), global_types_of(op.results)
        fits = _fits(op.primitive, operands, results, self.mesh)
        if fits is False:
            op.fail(
                f"its rule does not lead from pieces of ({_listed(operands)}) to pieces of "
                f"({_listed(results)}).\n  A collective is missing, or does not fit."
            )
        if (fits is None or not results) and not (
            op.primitive.global_operands or op.primitive.sends_operands
        ):
            self._follow_pending(op)

    def _follow_pending(self, op: Op) -> None:
        pending = [self.pending(value) for value in op.operands]
        if not any(pending):
            return
        if op.primitive.relays:
            carried = pending
        else:
            carried = [tuple({entry: None for entries in pending for entry in entries})] * len(op.results)
            linear = op.primitive.rule(types_of(op.operands), types_of(op.results)).linear
            for axis, placement in {entry: None for entries in pending for entry in entries}:
                ports = {port for port, entries in enumerate(pending) if (axis, placement) in entries}
                is_linear = placement == SUM and any(ports.issubset(group) for group in linear)
                if not (is_linear or op.primitive.is_view):
                    op.fail(f"it is not linear in what is still partial over {axis!r}.\n  Reduce that first.")
        for result, entries in zip(op.results, carried):
            if global_type_of(result) is None:
                self._pending[result] = entries
            elif lost := sorted(set(entries).difference(self.pending(result))):
                op.fail(f"it reads what is still partial over {lost[0][0]!r}.\n  Reduce that first.")
