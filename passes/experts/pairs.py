"""How an op on a mixture's pairs runs on rows: the same pairs in another order, or only some of them.

Pairs span one leading dimension, `[tokens * slots, ...]`, or two, `[tokens, slots, ...]`. Their rows keep the
rank, as `[rows, ...]` or `[rows, 1, ...]`.
"""

from enum import Enum, auto
from typing import NamedTuple

from ...dialects.ops import Op, Value, type_of, types_of
from ...dialects.primitives import Broadcast, LayoutStep, Reduce, Reshape
from ...sharding.placement import WHOLE
from ...sharding.rules import FactorRule
from ...sharding.sizes import Shape, Size, product
from ...sharding.tensor_type import TensorType
from ..analysis.rows import keeps_rows_apart


class Port(Enum):
    """What an operand or a result has an entry for."""

    PAIR = auto()
    # An operand that all slots of a token share, or a result that is summed over them.
    TOKEN = auto()
    # An operand that all pairs share, or a result that is summed over them.
    ALL = auto()


class PairForm(NamedTuple):
    operands: tuple[Port, ...]
    result: Port


class Pairs:
    """The pairs of one mixture, whose `choices` are `[tokens, slots]`."""

    def __init__(self, choices: Value) -> None:
        self.choices = choices
        self.tokens, self.slots = type_of(choices).shape
        self.count = self.tokens * self.slots

    def leading(self, shape: Shape) -> int:
        """How many dimensions the pairs span in this shape, or 0 if it does not start with them."""
        return 1 if shape[:1] == (self.count,) else 2 * (shape[:2] == (self.tokens, self.slots))

    def width(self, value: Value) -> Size:
        shape = type_of(value).shape
        return product(shape[self.leading(shape) :])

    def row_type(self, tensor: TensorType, rows: Size) -> TensorType:
        """The type for these many rows, of a tensor that has an entry for each pair or for each token."""
        is_flat = self.leading(tensor.shape) == 1
        return tensor._replace(shape=(rows, *tensor.shape[1:]) if is_flat else (rows, 1, *tensor.shape[2:]))

    def form(self, op: Op) -> PairForm | None:
        """How an op runs on rows, if it can. All its results are of one kind."""
        primitive, operands, results = op.primitive, types_of(op.operands), types_of(op.results)
        if primitive.is_routed:
            is_product = operands[1].rank == 3
            ports = Port.PAIR, Port.ALL if is_product else Port.PAIR
            return (
                PairForm(ports, Port.PAIR if is_product else Port.ALL)
                if op.operands[2] is self.choices
                else None
            )
        if primitive.has_effect or not operands or getattr(primitive, "stream", None) is not None:
            return None
        is_kept = all(self.leading(tensor.shape) for tensor in (*operands, *results))
        if isinstance(primitive, LayoutStep):
            has_same_rows = type_of(self.choices).placement(primitive.axes[0]) == WHOLE
            dims = tuple(range(self.leading(operands[0].shape)))
            is_kept = is_kept and has_same_rows and keeps_rows_apart(primitive, dims)
        if isinstance(primitive, LayoutStep | Reshape):
            return PairForm((Port.PAIR,), Port.PAIR) if is_kept else None
        if primitive.is_elementwise or isinstance(primitive, Broadcast):
            return self._broadcasting(operands, results[0].shape)
        return self._by_labels(op)

    def _broadcasting(self, operands: tuple[TensorType, ...], shape: Shape) -> PairForm | None:
        if not (leading := self.leading(shape)):
            return None
        kinds = {(self.tokens, 1): Port.TOKEN, shape[:leading]: Port.PAIR}
        ports = []
        for tensor in operands:
            start = ((1,) * (len(shape) - tensor.rank) + tensor.shape)[:leading]
            port = kinds.get(start) if tensor.rank == len(shape) else None
            if port is None and set(start) != {1}:
                return None
            ports.append(port or Port.ALL)
        return PairForm(tuple(ports), Port.PAIR)

    def _by_labels(self, op: Op) -> PairForm | None:
        operands, results = types_of(op.operands), types_of(op.results)
        rule = op.primitive.rule(operands, results)
        if not isinstance(rule, FactorRule) or not results:
            return None
        starts = (([*own][: self.leading(x.shape)], x.shape) for x, own in zip(operands, rule.labels))
        labels, shape = next(((own, shape) for own, shape in starts if own and None not in own), ([], ()))
        if not (leading := len(labels)) or not set(labels).isdisjoint(rule.contiguous):
            return None
        ports = []
        for tensor, own in zip((*operands, *results), rule.labels):
            sizes = {label: size for label, size in zip(own, tensor.shape) if label in labels}
            if [*own][:leading] == labels and tensor.shape[:leading] == shape[:leading]:
                ports.append(Port.PAIR)
            elif set(sizes.values()) <= {1} and not (self.tokens == 1 and leading == 2 and sizes):
                ports.append(Port.ALL)
            elif isinstance(op.primitive, Reduce) and tensor.shape[:2] == (self.tokens, 1):
                ports.append(Port.TOKEN)
            else:
                return None
        result, *others = set(ports[len(operands) :])
        if others or (result != Port.PAIR and rule.reduction != "sum"):
            return None
        return PairForm(tuple(ports[: len(operands)]), result)
