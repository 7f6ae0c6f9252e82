"""`sw-context-parallel`: the axis splits the sequence.

Attention is split by heads, after an all-to-all, or by queries, with keys and values gathered. All else
follows from the rules.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ...dialects.func import FuncOp
from ...dialects.ops import Op, Value, type_of
from ...dialects.primitives.attention import AttentionBase
from ...dialects.program_info import ProgramInfo
from ...sharding.placement import WHOLE, Placement, split, striped
from ...sharding.roles import CONTEXT
from ...sharding.sizes import chunk, divide
from ..propagate.assign import assign
from ..propagate.options import Node
from ..propagate.policy import LOCAL_COPY, Policy
from ..propagate.relayout import Option
from ..simplify.attention import share_keys, spell_out_causal, unrepeated
from .choice import RolePass
from .data_parallel import GlobalBatchPolicy

HEADS, QUERIES = 1, 2
# The fullest rank may have this many times its share of the heads.
HEAD_IMBALANCE = 1.15
# Under a causal mask, the last rank has at most 1 + 1 / stripes times its share of the work.
MOST_STRIPES, LEAST_STRIPE = 8, 64


def _attention(op: Op) -> AttentionBase | None:
    return op.primitive if isinstance(op.primitive, AttentionBase) else None


def _heads_send_less(op: Op, attention: AttentionBase, info: ProgramInfo, ways: int) -> bool:
    """Whether the heads divide well enough, and an all-to-all then sends less than gathering the keys."""
    q, k = op.operands[attention.query_port : attention.query_port + 2]
    estimate, small = info.costs.estimate, unrepeated(k) or k
    heads, groups = (estimate(type_of(value).shape[HEADS]) for value in (q, small))
    if chunk(heads, ways, 0) * ways > HEAD_IMBALANCE * heads:
        return False
    queries, keys, repeated = (estimate(type_of(value).numel) for value in (q, small, k))
    # Keys and values are gathered twice, and their gradients are scattered.
    return 4 * (queries + (repeated if groups % ways else keys)) / ways <= 6 * keys


class ContextPolicy(GlobalBatchPolicy):
    """The policy by which every rank has the whole batch and works on its positions."""

    def __init__(self, func: FuncOp, info: ProgramInfo, axis: str, by_queries: set[Op]) -> None:
        super().__init__(func, info, axis)
        self._attentions = {n: found for n in self.graph.nodes if n.local and (found := _attention(n.op))}
        self._splits = {
            n: self._split(n, found, n.op not in by_queries) for n, found in self._attentions.items()
        }
        self._of_keys = {result for node in self._attentions for result in node.op.results}

    def _split(self, node: Node, attention: AttentionBase, by_heads: bool) -> Placement:
        if by_heads:
            k = node.op.operands[attention.query_port + 1]
            heads, groups = (
                self.graph.local_type(x).shape[HEADS] for x in (node.ports[0], unrepeated(k) or k)
            )
            # With a share of each half of the heads, one half can travel beside the other's work.
            has_halves = divide(groups, 2 * self.ways) is not None and not attention.dropout
            return striped(HEADS, heads, 2, self.ways) if has_halves else split(HEADS)
        length = self.graph.local_type(node.ports[0]).shape[QUERIES]
        stripes = min(MOST_STRIPES, self._estimate(length) // (self.ways * LEAST_STRIPE))
        is_uneven = attention.is_ordered and not attention.dropout and stripes > 1
        return striped(QUERIES, length, stripes, self.ways) if is_uneven else split(QUERIES)

    def seeds(self) -> Iterator[tuple[Value, Placement]]:
        yield from Policy.seeds(self)
        for node, attention in self._attentions.items():
            ports = node.ports[attention.query_port : attention.query_port + 3]
            yield from ((value, split(QUERIES)) for value in ports)
            yield ports[0], self._splits[node]
            if type_of(ports[0]).shape[QUERIES] == type_of(ports[1]).shape[QUERIES]:
                yield from ((value, self._splits[node]) for value in ports)
        # Without such an op, the sequence is taken to be the last dimension but one.
        results = [node.ports[-1] for node in self.graph.nodes if node.op.primitive.is_elementwise]
        rank = 3 if any(type_of(value).rank == 3 for value in results) else 2
        for value in () if self._attentions else results:
            if type_of(value).rank == rank and value not in self.weights:
                yield value, split(rank - 2)

    def allows(self, node: Node, option: Option) -> bool:
        if node in self._splits:
            return option.operands[0] == self._splits[node]
        if not super().allows(node, option):
            return False
        pairs = list(zip(node.ports, option.operands))
        if any(value in self._of_keys and placement.is_partial for value, placement in pairs):
            return False
        is_weighty = node in self.heavy or node.op.primitive.is_lookup
        return not is_weighty or not any(value in self.weights and p.is_split for value, p in pairs)

    def op_cost(self, node: Node, option: Option) -> float:
        # Keys are then gathered right before attention, where `sw-gather-keys` finds them.
        is_early = (
            node.op.primitive.is_view and option.results[0] == WHOLE and node.ports[0] not in self.weights
        )
        return super().op_cost(node, option) + 10 * LOCAL_COPY * is_early


@dataclass(frozen=True)
class ContextParallelPass(RolePass):
    """Splits the sequence. Parameters rest split, as under FSDP.

    Attention is split by its heads or by its queries, whichever sends less, unless `by_heads` says which.
    """

    name = "sw-context-parallel"
    chosen_for = (CONTEXT,)

    by_heads: bool | None = None

    def _by_queries(self, func: FuncOp, info: ProgramInfo) -> set[Op]:
        """The attentions to split by queries. A rewrite makes new ops, so ask again after it."""
        ways, ops = func.mesh.size(self.axis), {op: found for op in func.ops() if (found := _attention(op))}
        if self.by_heads is not None:
            return set() if self.by_heads else set(ops)
        return {op for op, found in ops.items() if not _heads_send_less(op, found, info, ways)}

    def lay_out(self, func: FuncOp, info: ProgramInfo) -> None:
        if ops := self._by_queries(func, info):
            spell_out_causal(func, ops)
            share_keys(func, self._by_queries(func, info))
        assign(ContextPolicy(func, info, self.axis, self._by_queries(func, info)))
