"""Pads large 16-bit matmuls whose rows, such as GPT-2's 50,257 logits, do not start on 16-byte addresses.

The vendor's kernels for those are about six times slower. The padding is written by the kernel that makes
the operand, and the kernels that read the product skip it.
"""

from functools import cached_property

from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, primitive_of, producer, type_of
from ...dialects.primitives import Matmul, Pad, Pointwise, Reduce, Slice, Transpose
from ...sharding.sizes import Size, call
from ..analysis.orders import Orders

# With a side shorter than this, copying an operand would cost about as much as the product.
MIN_SIDE = 256
# Eight would do for the vendor, but Triton knows of a symbolic size only whether 16 divides it.
_MULTIPLE = 16


def _rounded_up(size: Size) -> Size:
    return _MULTIPLE * call("div", size + _MULTIPLE - 1, _MULTIPLE)


class _Aligner(Rewriter):
    def __init__(self, func: FuncOp) -> None:
        super().__init__(func)
        self._estimate = func.info.costs.estimate
        self.odd = {op: sides for op in func.ops() if (sides := self._odd_sides(op))}
        self._padded: dict[tuple[Value, tuple[bool, ...]], Value] = {}
        self._products: dict[tuple[Value, tuple[bool, ...]], Value] = {}
        self._replaced: set[Op] = set()

    @cached_property
    def _orders(self) -> Orders:
        return Orders(list(self.func.ops()))

    def _odd_sides(self, op: Op) -> tuple[bool, ...] | None:
        """Which of `m, k, n` are the length of a row in memory, and an odd one."""
        if not isinstance(op.primitive, Matmul) or type_of(op.results[0]).rank != 2:
            return None
        left, right = op.operands
        sides = [*map(self._estimate, (*type_of(left).shape, type_of(right).shape[1]))]
        if type_of(left).dtype not in ("bf16", "f16") or min(sides) < MIN_SIDE:
            return None
        rows = {self._orders.of(left)[1], 1 + self._orders.of(right)[1], 2}
        odd = tuple(side in rows and size % 8 != 0 for side, size in enumerate(sides))
        return odd if any(odd) else None

    def padded(self, value: Value, dims: tuple[bool, ...]) -> Value:
        """`value` with `dims` padded. What a transpose views is padded, so that both phases share a copy."""
        if any(dims) and primitive_of(value) == Transpose((1, 0)):
            return self.transpose(self.padded(producer(value).operands[0], dims[::-1]), (1, 0))
        if (value, dims) not in self._padded:
            result = self.values[value]
            for dim, size in enumerate(type_of(value).shape):
                result = self.one(Pad(dim, 0, _rounded_up(size) - size), result) if dims[dim] else result
            self._padded[value, dims] = result
        return self._padded[value, dims]

    def _bind_trimmed(self, op: Op, result: Value) -> None:
        for dim, size in enumerate(type_of(op.results[0]).shape):
            result = result if type_of(result).shape[dim] == size else self.one(Slice(dim, 0, size), result)
        self.bind(op, [result])

    def _multiply(self, op: Op, odd: tuple[bool, ...]) -> None:
        operands = [self.padded(op.operands[0], odd[:2]), self.padded(op.operands[1], odd[1:])]
        following = op.results[0].get_user_of_unique_use()
        if isinstance(following, Op) and (addend := self._addend(following, op.results[0], odd)):
            # The vendor's call adds it, if nothing stands between the two.
            result = self.apply("add", self.one(op.primitive, *operands), addend)
            self._replaced.add(op := following)
        else:
            result = self.one(op.primitive, *operands)
        self._products[op.results[0], (odd[0], odd[2])] = result
        self._bind_trimmed(op, result)

    def _addend(self, op: Op, product: Value, odd: tuple[bool, ...]) -> Value | None:
        """The bias or the earlier product that `op` adds to `product`, padded like it."""
        for value in op.operands if op.primitive == Pointwise("add") else ():
            if type_of(value).shape == type_of(product).shape[1:] and value in self.values:
                return self.padded(value, odd[2:])
            if type_of(value) == type_of(product) and (value, (odd[0], odd[2])) in self._products:
                return self._products[value, (odd[0], odd[2])]
        return None

    def add(self, op: Op) -> None:
        self.location = op.location
        if op.primitive.is_fence and self.func.info.has_tasks:
            # The next task may run on another rank.
            self._padded.clear()
            self._products.clear()
        if op in self.odd:
            self._multiply(op, self.odd[op])
        elif op.primitive == Reduce("sum", (0,)) and (op.operands[0], (False, True)) in self._padded:
            # A bias's gradient then comes from the kernel that writes the padded one.
            self._bind_trimmed(op, self.one(op.primitive, self._padded[op.operands[0], (False, True)]))
        elif op not in self._replaced:
            self.copy(op)


def align_matmuls(func: FuncOp) -> None:
    aligner = _Aligner(func)
    if aligner.odd:
        for op in list(func.ops()):
            aligner.add(op)
        aligner.finish()
