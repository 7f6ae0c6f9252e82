"""`sw-shift-logits`: a loss that drops some positions of the logits drops them before the output layer.

No copy of the logits is then made, and their rows stay apart for `sw-chunk-loss` and context parallelism.
"""

from dataclasses import dataclass

from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, producer, type_of
from ...dialects.primitive import resized
from ...dialects.primitives import Matmul, Pad, Reduce, Reshape, Slice, Transpose
from ...sharding.sizes import Shape, product
from ..analysis.linearity import is_linear
from ..analysis.logits import output_layers_to_rewrite
from ..func_pass import FuncPass
from .simplify import Simplifier


def _has_no_rows(value: Value) -> bool:
    return product(type_of(value).shape[:-1]) == 1


def _only_slice(layer: Op, forward: set[Op]) -> tuple[Op, set[Value]] | None:
    """The slice of rows in which all of forward's uses of the logits end, and the values on the way."""
    entries, values, ends = type_of(layer.results[0]).shape[-1], [layer.results[0]], set[Op]()
    for value in values:
        for user in (use.operation for use in value.uses):
            if not isinstance(user, Op) or user not in forward:
                continue
            keeps_rows = user.primitive.is_elementwise or isinstance(user.primitive, Reshape)
            made = type_of(user.results[0]) if keeps_rows else None
            if made and made.shape[-1:] == (entries,) and made.numel == type_of(value).numel:
                values += [] if user.results[0] in values else user.results
            else:
                ends.add(user)
    operands = [x for value in values[1:] for x in producer(value).operands]
    if len(ends) != 1 or not all(x in values or _has_no_rows(x) for x in operands):
        return None
    cut = (end := ends.pop()).primitive
    is_rows = isinstance(cut, Slice) and cut.step == 1 and cut.dim < type_of(end.results[0]).rank - 1
    return (end, set(values)) if is_rows else None


class _Shifter(Simplifier):
    """Tracks the rows that `cut` keeps, of the logits and of gradients that are zero elsewhere."""

    def __init__(self, func: FuncOp, cut: Slice, shape: Shape) -> None:
        super().__init__(func)
        self._cut, self._lead = cut, shape[:-1]
        self._kept_lead = resized(self._lead, cut.dim, cut.length)
        self._pad = Pad(cut.dim, cut.start, shape[cut.dim] - cut.start - cut.length)
        self._shape = shape
        self.kept: dict[Value, Value] = {}
        self._padded: set[Value] = set()
        self._transposed: dict[Value, Value] = {}

    def _matrix(self, value: Value) -> Value:
        return self.reshape(value, (product(self._kept_lead), type_of(value).shape[-1]))

    def _rows_of(self, matrix: Value) -> Value:
        return self._matrix(
            self.one(self._cut, self.reshape(matrix, (*self._lead, type_of(matrix).shape[-1])))
        )

    def _elementwise(self, op: Op) -> Value:
        def operand(old: Value) -> Value:
            return self.kept.get(old) or self.reshape(self.values[old], type_of(old).shape[-1:])

        return self.one(op.primitive, *map(operand, op.operands))

    def follow_logits(self, op: Op) -> None:
        if isinstance(op.primitive, Matmul):
            inputs, weight = self.operands(op)
            self.kept[op.results[0]] = self.one(op.primitive, self._rows_of(inputs), weight)
        else:
            self.kept[op.results[0]] = (
                self.kept[op.operands[0]] if op.primitive.is_view else self._elementwise(op)
            )

    def _product(self, op: Op) -> Value | None:
        (left, right), (new_left, new_right) = op.operands, self.operands(op)
        if left in self._transposed:
            return self.one(
                op.primitive, self.transpose(self._transposed[left], (1, 0)), self._rows_of(new_right)
            )
        if right in self._padded:
            rows = self._rows_of(self.transpose(new_left, (1, 0)))
            return self.one(op.primitive, self.transpose(rows, (1, 0)), self.kept[right])
        if left not in self._padded:
            return None
        short = self.one(op.primitive, self.kept[left], new_right)
        short = self.reshape(short, (*self._kept_lead, type_of(short).shape[-1]))
        return self.reshape(self.one(self._pad, short), type_of(op.results[0]).shape)

    def follow_gradient(self, op: Op) -> None:
        primitive, shape = op.primitive, type_of(op.results[0]).shape
        ports = [port for port, value in enumerate(op.operands) if value in self._padded]
        kept = None
        if primitive == self._pad and shape == self._shape:
            kept = self._matrix(self.values[op.operands[0]])
        elif isinstance(primitive, Matmul) and len(shape) == 2 and (made := self._product(op)):
            self.bind(op, [made])
        elif not ports:
            return
        elif isinstance(primitive, Reshape) and shape[-1:] == self._shape[-1:]:
            kept = self.kept[op.operands[0]]
        elif primitive == Transpose((1, 0)):
            self._transposed[op.results[0]] = self.kept[op.operands[0]]
        elif isinstance(primitive, Reduce) and primitive.kind == "sum" and product(shape[:-1]) == 1:
            total = self.reduce("sum", self.kept[op.operands[0]], [0, 1] if shape[-1] == 1 else [0])
            self.bind(op, [self.reshape(total, shape)])
        elif primitive.is_elementwise and is_linear(op, ports):
            kept = (
                self._elementwise(op) if all(x in self.kept or _has_no_rows(x) for x in op.operands) else None
            )
        if kept is not None:
            self.kept[op.results[0]] = kept
            self._padded.add(op.results[0])


def _shift(func: FuncOp, layer: Op, forward: set[Op]) -> None:
    if (found := _only_slice(layer, forward)) is None:
        return
    (end, logits), cut = found, found[0].primitive
    assert isinstance(cut, Slice)
    shifter = _Shifter(func, cut, type_of(end.operands[0]).shape)
    for op in list(func.ops()):
        shifter.copy(op)
        if op is end:
            shifter.bind(op, [shifter.reshape(shifter.kept[op.operands[0]], type_of(op.results[0]).shape)])
        elif len(op.results) == 1:
            (shifter.follow_logits if op.results[0] in logits else shifter.follow_gradient)(op)
    shifter.finish()


@dataclass(frozen=True)
class ShiftLogitsPass(FuncPass):
    """Moves a slice of the logits' rows above the output layer, if forward reads no others."""

    name = "sw-shift-logits"

    def keeps_loops(self, func: FuncOp) -> bool:
        return True

    def run(self, func: FuncOp) -> None:
        self.unfused_ops(func)
        forward, block = set(func.forward_ops()), func.block
        for layer in output_layers_to_rewrite(func):
            if func.block is not block:
                forward, block = set(func.forward_ops()), func.block
            _shift(func, layer, forward)
