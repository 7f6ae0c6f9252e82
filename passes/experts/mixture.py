"""Finds the ops of one mixture that run on sorted rows, and what they read from outside."""

import heapq
import zlib
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import NamedTuple, cast

from xdsl.ir import BlockArgument

from ...dialects.analysis.bindings import mentioned_symbols
from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, producer, type_of
from ...dialects.primitives import Broadcast, LayoutStep, Reshape
from ...sharding.mesh import RANK_PREFIX
from ...sharding.placement import WHOLE
from .own_experts import fetching_gather, is_summed_along
from .pairs import PairForm, Pairs, Port


class _Positions(NamedTuple):
    """Where each op of a function is, where backward begins, and what its arguments are called."""

    positions: Mapping[Op, int]
    backward: int
    names: Sequence[str]


class Mixture:
    """The `products` of experts that have one tensor of choices, and the ops around them.

    If there is an `axis`, its tokens travel along it. The ops in `forms` run on rows. Those in `moved` run on
    nothing else, and the others also stay where they are, if anything reads them there. It leaves alone the
    ops that other mixtures have `taken`.
    """

    def __init__(
        self, products: Sequence[Op], order: _Positions, axis: str | None, taken: Container[Op]
    ) -> None:
        self.products, (self._positions, self._backward, self._names), self._taken = products, order, taken
        self.pairs = Pairs(products[0].operands[2])
        stack = (
            products[0].operands[1] if type_of(products[0].operands[1]).rank == 3 else products[0].results[0]
        )
        self.experts = type_of(stack).shape[0]
        self.axis = axis if axis and self._can_travel(axis) else None
        self.forms: dict[Op, PairForm] = {}
        self.moved: set[Op] = set()
        # By phase, what is first read in it: tensors with an entry for each pair or token, or for all pairs.
        self.inputs: tuple[dict[Value, Port], dict[Value, Port]] = {}, {}
        self._digests: dict[Value, int] = {}
        self._find_moved()
        self._find_inputs()

    def phase_of(self, op: Op) -> int:
        return int(self._positions[op] > self._backward)

    def _can_travel(self, axis: str) -> bool:
        if type_of(self.pairs.choices).placement(axis) == WHOLE or self.phase_of(self.products[0]):
            return False
        return isinstance(self.experts, int) and all(
            fetching_gather(op.operands[1], axis) and type_of(op.operands[1]).shape[0] == self.experts
            if type_of(op.operands[1]).rank == 3
            else is_summed_along(op.results[0], axis) and type_of(op.results[0]).shape[0] == self.experts
            for op in self.products
        )

    def differs_by_rank(self, value: Value) -> bool:
        """Whether an operand that all pairs share is another on the rank of their experts."""
        if self.axis is None:
            return False
        sizes = (name for op in _expression(value) for name in mentioned_symbols(op))
        is_sized = any(not name.startswith(RANK_PREFIX) for name in sizes)
        return is_sized or type_of(value).placement(self.axis) != WHOLE

    def _form(self, op: Op) -> PairForm | None:
        form = None if op in self._taken else self.pairs.form(op)
        if form is None or op.primitive.is_routed or self.axis is None:
            return form
        shared = (value for value, port in zip(op.operands, form.operands) if port == Port.ALL)
        if any(map(self.differs_by_rank, shared)) and not (
            op.primitive.is_elementwise or op.primitive.is_view
        ):
            return None
        is_own_term = form.result != Port.ALL or all(is_summed_along(x, self.axis) for x in op.results)
        return form if is_own_term else None

    def _find_moved(self) -> None:
        """Follow the products' results for as long as they are pairs."""
        queue = [(self._positions[op], op) for op in self.products]
        reached, made = set(self.products), set[Value]()
        while queue:
            op = heapq.heappop(queue)[1]
            if (form := self._form(op)) is None:
                continue
            if any(value in made and port != Port.PAIR for value, port in zip(op.operands, form.operands)):
                continue
            self.forms[op] = form
            for value in op.results if form.result == Port.PAIR else ():
                made.add(value)
                for user in {cast(Op, use.operation) for use in value.uses} - reached:
                    reached.add(user)
                    heapq.heappush(queue, (self._positions[user], user))
        # What is one number a pair is cheap to return, and its further ops are the router's. With one slot,
        # pairs cannot be told from tokens. So of those, only what lies between products moves.
        for op, form in reversed([*self.forms.items()]):
            is_wide = any(x in made and self.pairs.width(x) != 1 for x in op.operands)
            is_read = any(use.operation in self.forms for value in op.results for use in value.uses)
            pays = self.pairs.slots != 1 and (is_wide or op.primitive.is_view or op.primitive.is_cast)
            if not (pays or is_read or op.primitive.is_routed or form.result == Port.ALL):
                del self.forms[op]
        self.moved = set(self.forms)

    def _find_inputs(self) -> None:
        starts: dict[int, int] = {}
        for op in [*self.forms]:
            phase = self.phase_of(op)
            self._read(op, phase, starts.setdefault(phase, self._positions[op]))
        # A bias's gradient is a sum of rows that are there anyway.
        wide = [
            x for op in self.forms if op not in self.moved for x in op.results if self.pairs.width(x) != 1
        ]
        for user in dict.fromkeys(cast(Op, use.operation) for value in wide for use in value.uses):
            if user not in self.forms and (form := self._form(user)) and form.result == Port.ALL:
                self.forms[user] = form
                self.moved.add(user)
                self._read(user, self.phase_of(user), 0)

    def _read(self, op: Op, phase: int, start: int) -> None:
        """Note what the op reads. Pairs are made from less where they can be: on rows, from their tokens."""
        for value, port in zip(op.operands, self.forms[op].operands):
            maker = cast(Op, value.owner)
            if maker in self.forms and self.forms[maker].result == port == Port.PAIR:
                continue
            if port == Port.ALL and (op.primitive.is_routed or not self.differs_by_rank(value)):
                continue
            if port == Port.PAIR and isinstance(maker, Op) and (form := self._cheaper_form(maker, start)):
                self.forms[maker] = form
                self._read(maker, phase, start)
            elif value not in self.inputs[0]:
                self.inputs[phase][value] = port

    def _cheaper_form(self, op: Op, start: int) -> PairForm | None:
        if isinstance(op.primitive, LayoutStep) or op.results[0] is self.pairs.choices:
            return None
        form = None if op.primitive.is_routed else self._form(op)
        if form is None or form.result != Port.PAIR:
            return None
        if self.pairs.slots == 1:
            read = [value for value, port in zip(op.operands, form.operands) if port != Port.ALL]
            grows = op.primitive.is_view or self.pairs.width(op.results[0]) != 1
            return form if grows and all(self.pairs.width(value) == 1 for value in read) else None
        is_late = self._positions[op] > start
        return form if op.primitive.is_view or is_late or self.pairs.width(op.results[0]) != 1 else None

    def work(self, phase: int, values: Sequence[Value]) -> int:
        """A digest of what a phase does to the rows, and of a message's `values`, for any batch size."""
        ops = [op for op in self.forms if self.phase_of(op) == phase]
        ends = (x for op in ops for x in op.results if not any(use.operation in ops for use in x.uses))
        return _checksum(sorted({*map(self._digest, ends)}), [*map(self._digest, values)])

    def _digest(self, value: Value) -> int:
        """How a value is computed, from the arguments that all ranks share and from what travels."""
        if not self._digests:
            self._digests = {x: place for place, x in enumerate(x for side in self.inputs for x in side)}
        pending = [value]
        while pending:
            if (value := pending[-1]) in self._digests:
                pending.pop()
            elif not isinstance(op := value.owner, Op):
                self._digests[value] = _checksum(self._names[cast(BlockArgument, value).index])
            elif missing := [x for x in self._data(op) if x not in self._digests]:
                pending += missing
            else:
                self._digests[value] = self._digest_of(op, value)
        return self._digests[value]

    def _data(self, op: Op) -> Sequence[Value]:
        return op.operands[:-1] if op.primitive.is_routed else op.operands

    def _digest_of(self, op: Op, value: Value) -> int:
        operands, primitive = [self._digests[x] for x in self._data(op)], op.primitive
        if isinstance(primitive, Reshape | Broadcast | LayoutStep):
            # These come and go with a batch's sizes.
            return operands[0]
        sized = ("type", "operands", "results", "orders", "flops_per_point", "factors")
        details = [getattr(primitive, field.name) for field in fields(primitive) if field.name not in sized]
        tensor, form = type_of(value), self.forms.get(op)
        row = tensor.shape[self.pairs.leading(tensor.shape) :] if form and form.result == Port.PAIR else ()
        return _checksum(primitive.name, details, operands, op.results.index(value), tensor.dtype, row)


def _checksum(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def _expression(value: Value) -> Iterator[Op]:
    """The ops that compute a value from arguments and from what collectives give."""
    queue, seen = [value], set[Op]()
    while queue:
        if isinstance((value := queue.pop()).owner, Op) and (op := producer(value)) not in seen:
            seen.add(op)
            if not op.primitive.communicates and not op.primitive.has_effect:
                queue += op.operands
                yield op


def mixtures_of(func: FuncOp, axis: str | None) -> list[Mixture]:
    """The mixtures of a partitioned function, which share no op."""
    ops = list(func.ops())
    names = [argument.name for argument in func.info.arguments]
    order = _Positions({op: position for position, op in enumerate(ops)}, len(func.phases()[0]), names)
    groups: dict[Value, list[Op]] = {}
    for op in (op for op in ops if op.primitive.is_routed):
        groups.setdefault(op.operands[2], []).append(op)
    mixtures, taken = [], set[Op]()
    for products in groups.values():
        mixtures.append(Mixture(products, order, axis, taken))
        taken.update(mixtures[-1].moved)
    return mixtures
