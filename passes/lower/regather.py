"""`sw-regather`: backward gathers parameters again, so that forward can free them."""

from dataclasses import dataclass

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, type_of
from ...dialects.primitives import Collective
from ..analysis.traffic import is_parameter_gather
from ..func_pass import FuncPass

DEFAULT_KEEP_BYTES = 32 << 20


@dataclass(frozen=True)
class RegatherPass(FuncPass):
    """Gathers parameters again in backward, but for the `keep_bytes` that it needs first.

    Views and casts of the others, and constants, are made again in backward and not saved.
    """

    name = "sw-regather"
    keep_bytes: int = DEFAULT_KEEP_BYTES

    def run(self, func: FuncOp) -> None:
        ops = self.unfused_ops(func)
        forward, marker, _ = func.phases()
        if marker is None:
            return
        gathers = self._gathers(func, ops[: len(forward)])
        dropped = self._dropped(func, gathers, ops[len(forward) + 1 :])
        redone = {value for value, gather in gathers.items() if gather in dropped}
        redone.update(op.results[0] for op in ops[: len(forward)] if op.primitive.is_factory)
        rewriter = Rewriter(func)

        def redo(value: Value) -> None:
            if value in redone and isinstance(op := value.owner, Op):
                redone.difference_update(op.results)
                for operand in op.operands:
                    redo(operand)
                rewriter.copy(op)

        for index, op in enumerate(ops):
            for operand in op.operands if index > len(forward) else ():
                redo(operand)
            rewriter.copy(op)
        rewriter.finish()

    def _gathers(self, func: FuncOp, forward: list[Op]) -> dict[Value, Value]:
        """For each value that is a gathered parameter in some form, the gather's result."""
        gathers: dict[Value, Value] = {}
        for op in forward:
            primitive = op.primitive
            if isinstance(primitive, Collective) and primitive.start:
                continue
            if len(op.operands) != 1:
                continue
            if op.operands[0] in gathers and (
                primitive.is_view or primitive.is_cast or is_parameter_gather(op)
            ):
                gathers.update(dict.fromkeys(op.results, gathers[op.operands[0]]))
            elif is_parameter_gather(op):
                gathers[op.results[0]] = op.results[0]
        return gathers

    def _dropped(self, func: FuncOp, gathers: dict[Value, Value], backward: list[Op]) -> set[Value]:
        needed = {gathers[value]: value for op in backward for value in op.operands if value in gathers}
        dropped, kept_bytes = set(), 0
        for gather, value in needed.items():
            kept_bytes += max(func.info.costs.local_bytes(type_of(form)) for form in (gather, value))
            if kept_bytes > self.keep_bytes:
                dropped.add(gather)
        return dropped
