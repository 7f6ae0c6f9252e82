"""`sw-bucket`: merges collectives, so that fewer and larger messages pay the latency.

Which parameters share a bucket, and the order of the buckets, follow from the parameters alone.
Ranks that compiled for different batch sizes therefore still meet in the same collectives.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias, TypeVar

from ...dialects.analysis.purposes import gradient_tail
from ...dialects.builder import Rewriter
from ...dialects.func import FuncOp
from ...dialects.ops import Op, collective_of, producer, type_of, types_of
from ...dialects.primitives import Collective, Grad
from ...dialects.primitives.collectives import ACTIVATION
from ..analysis.layers import layer_bytes
from ..analysis.traffic import held_bytes, is_parameter_gather
from ..func_pass import FuncPass

DEFAULT_BUCKET_BYTES = 16 << 20
# Other collectives merge only when they are so small that latency is all they cost.
SMALL_BYTES = 64 << 10

_Item = TypeVar("_Item")
# The ops that fetch one parameter or deliver one gradient, in order.
Chain: TypeAlias = Sequence[Op]


def _filled(items: Iterable[_Item], size: Callable[[_Item], int], limit: int) -> list[list[_Item]]:
    buckets: list[list[_Item]] = []
    room = -1
    for item in items:
        if size(item) > room or not limit:
            buckets.append([])
            room = limit
        buckets[-1].append(item)
        room -= size(item)
    return buckets


def _buckets(sizes: Sequence[int], limit: int, first: float = 1, last: float = 1) -> list[list[int]]:
    """The indices in each bucket, in the order in which they fill. Tiny items keep together.

    The `first` and the `last` bucket, which no compute hides, take only these shares of the limit.
    """
    tiny = min(limit, DEFAULT_BUCKET_BYTES) * SMALL_BYTES // DEFAULT_BUCKET_BYTES if sum(sizes) > limit else 0
    large, small = ([i for i, count in enumerate(sizes) if (count < tiny) == side] for side in (False, True))
    edges: list[list[int]] = []
    for share, step in ((first, 1), (last, -1)):
        if share < 1 and large and sum(sizes) > 2 * limit:
            edges.append(_filled(large[::step], sizes.__getitem__, int(share * limit))[0][::step])
            large = [index for index in large if index not in edges[-1]]
    filled = [bucket for side in (large, small) for bucket in _filled(side, sizes.__getitem__, limit)]
    return sorted([*edges, *filled], key=max)


def _only_for(ops: Sequence[Op], ends: set[Op]) -> set[Op]:
    """The ops that compute nothing but what `ends` read."""
    found = set(ends)
    for op in reversed(ops):
        is_pure = not (op.primitive.has_effect or op.primitive.communicates or op.primitive.bound_symbols)
        if is_pure and all(use.operation in found for value in op.results for use in value.uses):
            found.add(op)
    return found


def _kind(op: Op) -> object:
    """A key that ops which can merge have in common."""
    collective = collective_of(op)
    return (collective.kind, collective.axes) if collective else op


def _rounds(chains: Sequence[Chain]) -> list[list[Op]]:
    """The steps of several chains, with those merged that are equally far from their chain's end."""
    merged: dict[tuple[int, object], list[Op]] = {}
    for distance in range(max(map(len, chains)), 0, -1):
        for chain in chains:
            if len(chain) >= distance:
                merged.setdefault((distance, _kind(chain[-distance])), []).append(chain[-distance])
    return list(merged.values())


def _gradient_sinks(func: FuncOp) -> list[Op]:
    """The `sw.grad` ops of the parameters, last argument first: about the order in which they are made."""
    sinks = {op.primitive.of: op for op in func.ops() if isinstance(op.primitive, Grad)}
    return [sinks[a.name] for a in reversed(func.info.arguments) if a.role == "param" and a.name in sinks]


class _Bucketer(Rewriter):
    def __init__(self, func: FuncOp, options: "BucketPass") -> None:
        super().__init__(func)
        self.options, self.costs = options, func.info.costs
        self.done: set[Op] = set()

    def size(self, op: Op) -> int:
        collective = collective_of(op)
        return held_bytes(collective, types_of(op.operands), self.costs) if collective else 0

    def merge(self, ops: Sequence[Op]) -> None:
        self.done.update(ops)
        for operand in (operand for op in ops for operand in op.operands):
            if operand not in self.values:
                # A bucket may start before all that its later members need, such as a float8 scale.
                self.merge([producer(operand)])
        if len(ops) == 1:
            self.copy(ops[0])
            return
        members = [primitive for op in ops if isinstance(primitive := op.primitive, Collective)]
        to = tuple(tensor for member in members for tensor in member.to)
        source = tuple(tensor for member in members for tensor in member.source)
        operands = [self.values[operand] for op in ops for operand in op.operands]
        self.location = ops[0].location
        purposes = {member.purpose for member in members}
        # Small messages of any purpose may merge, and then none of them is put off.
        purpose = purposes.pop() if len(purposes) == 1 else ACTIVATION
        owners = () if purpose == ACTIVATION else tuple(name for member in members for name in member.of)
        results = self.emit(replace(members[0], to=to, source=source, purpose=purpose, of=owners), *operands)
        self.values.update(zip((result for op in ops for result in op.results), results))

    def gather_chains(self, ops: Sequence[Op]) -> list[list[Op]]:
        """For each parameter, the casts and gathers that fetch it, in the order of first use."""
        chains: dict[Op, list[Op]] = {}
        within = set(ops)
        for op in ops:
            if len(op.operands) == 1 and is_parameter_gather(op) and not type_of(op.results[0]).pending:
                chain = [op]
                while isinstance(step := chain[0].operands[0].owner, Op) and step in within:
                    chain.insert(0, step)
                    chains.pop(step, None)
                chains[op] = chain
        return list(chains.values())

    def chain_size(self, chain: Chain) -> int:
        """Steps along other axes come and go with the batch, so they count only where there are no others."""
        axes = self.func.info.batch_axes
        along_data = [op for op in chain if (step := collective_of(op)) and step.axes[0] in axes]
        return max(map(self.size, along_data or chain))

    def limit(self, chains: Sequence[Chain]) -> int:
        options = self.options
        steps = [(collective_of(op), chain) for chain in chains for op in chain] if options.layers else []
        layer = layer_bytes({step.of[0]: self.chain_size(chain) for step, chain in steps if step and step.of})
        layers = int(options.layers * layer)
        return max(options.bucket_bytes, min(layers, options.most_bytes or layers))

    def buckets(self, chains: Sequence[Chain], limit: int, **shares: float) -> list[list[Chain]]:
        sizes = [*map(self.chain_size, chains)]
        return [[chains[index] for index in bucket] for bucket in _buckets(sizes, limit, **shares)]

    def split_late(self, tails: Sequence[Chain]) -> tuple[list[Chain], list[Chain]]:
        """The gradients in their order, and then those before the last that are put off until after it."""
        totals = accumulate(map(self.chain_size, tails[-2::-1])) if self.options.late_bytes else []
        early = len(tails) - 1 - sum(total <= self.options.late_bytes for total in totals)
        return [*tails[:early], *tails[-1:]], [*tails[early:-1]]

    def run_phase(self, ops: Sequence[Op], tails: Sequence[Chain], first: float) -> None:
        chains, (early, late) = self.gather_chains(ops), self.split_late(tails)
        gathers, limit = self.buckets(chains, self.limit(chains), first=first), self.limit(tails)
        gradients = self.buckets(early, limit, last=self.options.edge) + self.buckets(late, limit)
        gather_bucket = {op: bucket for bucket in gathers for chain in bucket for op in chain}
        in_tail = {op for tail in tails for op in tail}
        small = [op for op in ops if op not in gather_bucket and op not in in_tail and self._is_small(op)]
        # These are made when their bucket asks for them.
        put_off = _only_for(ops, {op for tail in late for op in tail}) if late else set()
        for op in ops:
            if op in self.done or op in in_tail or op in put_off:
                continue
            if op in gather_bucket:
                self._merge_chains(gather_bucket[op])
            elif small and op in small:
                self.merge([other for other in small if _kind(other) == _kind(op) and self._is_ready(other)])
                small = [other for other in small if other not in self.done]
            else:
                self.merge([op])
            while gradients and all(self._is_ready(tail[0]) for tail in gradients[0][::-1]):
                self._merge_chains(gradients.pop(0))
        for bucket in gradients:
            self._merge_chains(bucket)

    def _merge_chains(self, chains: Sequence[Chain]) -> None:
        for ops in _rounds(chains):
            if fresh := [op for op in dict.fromkeys(ops) if op not in self.done]:
                self.merge(fresh)

    def _is_ready(self, op: Op) -> bool:
        return all(operand in self.values for operand in op.operands)

    def _is_small(self, op: Op) -> bool:
        collective = collective_of(op)
        limit = min(SMALL_BYTES, self.options.bucket_bytes)
        is_free = collective is not None and not collective.start and not collective.moves_tokens
        return is_free and self.size(op) < limit


@dataclass(frozen=True)
class BucketPass(FuncPass):
    """Merges collectives, up to `bucket_bytes` of whole parameters or gradients. With 0, nothing merges.

    A bucket may also hold `layers` of the model's layers, up to `most_bytes`. The first gather and the last
    reduction take the share `edge` of a bucket. The last gradient is often a large table's: `late_bytes` of
    the weights' gradients before it are computed after it, while it travels.
    """

    name = "sw-bucket"
    bucket_bytes: int = DEFAULT_BUCKET_BYTES
    layers: int | float = 0
    most_bytes: int | None = None
    edge: int | float = 1
    late_bytes: int = 0

    def run(self, func: FuncOp) -> None:
        if not any(map(collective_of, func.ops())):
            return
        self.unfused_ops(func)
        bucketer, sinks = _Bucketer(func, self), _gradient_sinks(func)
        for fence, ops in func.sections():
            within = set(ops)
            tails = [[op for op in gradient_tail(sink) if op in within] for sink in sinks if sink in within]
            if fence is not None:
                bucketer.merge([fence])
            bucketer.run_phase(ops, tails, first=self.edge if fence is None else 1)
        bucketer.finish()
