"""`sw-master-weights` and `sw-narrow-gathers`: the types in which parameters rest, travel and are reduced.

Both run on a partitioned program, so that the plan was made for the types that it computes in.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.ir import BlockArgument, Operation

from ...dialects.analysis.purposes import gradient_tail
from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, collective_of, type_of, types_of
from ...dialects.primitives import Cast, Collective, Grad, LayoutStep
from ...errors import IRError
from ...sharding.dtypes import DTYPES, is_float
from ..analysis.traffic import is_parameter_gather
from ..func_pass import FuncPass


def _require_partitioned(func: FuncOp, name: str) -> None:
    if not func.info.partitioned or any(t.pending for op in func.ops() for t in types_of(op.results)):
        raise IRError(f"{name} cannot rewrite @{func.symbol} now.\n  Run it right after sw-partition.")


def _sent_as(rewriter: Rewriter, collective: LayoutStep, value: Value, dtype: str) -> Value:
    to, source = (tuple(t._replace(dtype=dtype) for t in side) for side in (collective.to, collective.source))
    return rewriter.one(replace(collective, to=to, source=source), rewriter.cast(value, dtype))


class _Masters(Rewriter):
    def __init__(self, func: FuncOp, dtypes: Sequence[str], reduce: str) -> None:
        types = [tensor._replace(dtype=dtype) for tensor, dtype in zip(types_of(func.block.args), dtypes)]
        super().__init__(func, types)
        self.reduce_dtype = reduce
        self.resting = {argument.name: dtype for argument, dtype in zip(func.info.arguments, dtypes)}
        changed = [new for new, old in zip(dtypes, types_of(func.block.args)) if new != old.dtype]
        self.widest = reduce or max(changed, key=lambda dtype: DTYPES[dtype].bytes, default="f16")

    def operands(self, op: Operation) -> list[Value]:
        """The operands, cast: an input once, and a parameter for each use, as just before its gather."""
        operands = super().operands(op)
        for port, old in enumerate(op.operands):
            if isinstance(old, BlockArgument):
                operands[port] = self.cast(operands[port], type_of(old).dtype)
                if self.func.info.arguments[old.index].role != "param":
                    self.values[old] = operands[port]
        return operands

    def deliver(self, tail: Sequence[Op], grad: Grad) -> None:
        (value,), resting = self.operands(tail[0]), self.resting[grad.of]
        dtype = (
            self.reduce_dtype
            if self.reduce_dtype and is_float(resting) and any(map(collective_of, tail))
            else resting
        )
        for op in tail[:-1]:
            self.location = op.location
            if isinstance(op.primitive, LayoutStep):
                value = _sent_as(self, op.primitive, value, dtype)
            elif not op.primitive.is_cast:
                (value,) = self.emit(op.primitive, self.cast(value, dtype), like=op.results)
        self.emit(grad, self.cast(value, resting))

    def copy_backward(self, op: Op) -> None:
        """Copy an op, and widen it if it sums part of a gradient, as it may with one batch for all ranks."""
        collective, data = collective_of(op), self.func.info.batch_axes
        if collective and collective.reduces and collective.axes[0] in data and len(op.operands) == 1:
            dtype = type_of(op.operands[0]).dtype
            if is_float(dtype) and DTYPES[dtype].bytes < DTYPES[self.widest].bytes:
                self.bind(
                    op, [self.cast(_sent_as(self, collective, self.operands(op)[0], self.widest), dtype)]
                )
                return
        self.copy(op)


@dataclass(frozen=True)
class MasterWeightsPass(FuncPass):
    """Takes the arguments in `dtypes`, one for each, and casts them to the types that the program uses.

    By default each comes in the type that its `rests_in` gives.
    Gradients are cast before they are summed over ranks: to `reduce`, or else to their argument's type.
    """

    name = "sw-master-weights"
    dtypes: tuple[str, ...] = ()
    reduce: str = ""

    def run(self, func: FuncOp) -> None:
        _require_partitioned(func, self.name)
        dtypes = self.dtypes or [a.rests_in or type_of(value).dtype for value, a in func.arguments]
        if len(dtypes) != len(func.block.args) or {*dtypes, self.reduce or "f32"} - DTYPES.keys():
            raise IRError(f"{self.name} needs an element type for each argument.\n  Write dtypes=f32,i64.")
        ops, count = self.unfused_ops(func), len(func.phases()[0])
        backward = set(ops[count + 1 :])
        sinks = [op for op in ops if isinstance(op.primitive, Grad)]
        tails = {sink: [op for op in gradient_tail(sink) if op in backward] for sink in sinks}
        in_tail = {op for tail in tails.values() for op in tail}
        rewriter = _Masters(func, dtypes, self.reduce)
        for op in ops:
            if isinstance(op.primitive, Grad):
                rewriter.deliver(tails[op], op.primitive)
            elif op not in in_tail:
                (rewriter.copy_backward if op in backward else rewriter.copy)(op)
        rewriter.finish()
        func.info = replace(func.info, arguments=tuple(replace(a, rests_in="") for a in func.info.arguments))


@dataclass(frozen=True)
class NarrowGathersPass(FuncPass):
    """Casts a parameter before its gather if it is only ever used in a narrower type, as under autocast."""

    name = "sw-narrow-gathers"

    def run(self, func: FuncOp) -> None:
        _require_partitioned(func, self.name)
        ops, narrowed = self.unfused_ops(func), narrowed_gathers(func)
        rewriter = Rewriter(func)
        for op in ops:
            if op in narrowed and isinstance(op.primitive, Collective):
                rewriter.bind(op, [_sent_as(rewriter, op.primitive, rewriter.operands(op)[0], narrowed[op])])
            elif _cast_type(op) and op.operands[0].owner in narrowed:
                rewriter.bind(op, rewriter.operands(op))
            else:
                rewriter.copy(op)
        rewriter.finish()


def _cast_type(op: Operation) -> str | None:
    return op.primitive.dtype if isinstance(op, Op) and isinstance(op.primitive, Cast) else None


def narrowed_gathers(func: FuncOp) -> dict[Operation, str]:
    """The gathers of parameters that could send a narrower type, each with that type."""
    narrowed: dict[Operation, str] = {}
    for op in reversed(list(func.ops())) if func.info.resting_axes else ():
        if len(op.results) == 1 and is_parameter_gather(op):
            users = [use.operation for use in op.results[0].uses]
            wanted = {_cast_type(user) or narrowed.get(user) for user in users}
            dtype, own = wanted.pop() if len(wanted) == 1 else None, type_of(op.results[0]).dtype
            if dtype and is_float(dtype) and DTYPES[dtype].bytes < DTYPES[own].bytes:
                narrowed[op] = dtype
    return narrowed
