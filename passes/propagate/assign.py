"""Chooses every placement along one axis by a policy's costs, and rebuilds the function."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache

from ...dialects.ops import Op, Value, type_of
from ...dialects.primitives import Backward, Grad, Output
from ...sharding.placement import WHOLE
from ..analysis.layers import Layers
from .options import fits
from .policy import Policy
from .relayout import Option, Relayout, underlying
from .solver import Edge, End, Problem, solve

# A layer with this many ops takes the layouts of its equals.
MIN_LAYER_OPS = 40

# Options are found in an order that differs between layers.
_option_order = lru_cache(maxsize=1 << 12)(repr)


class Assignment:
    """The integer `problem` that a policy's costs amount to."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.graph, self.func = policy, policy.graph, policy.func
        self.problem = Problem()
        self._choices: dict[Hashable, int] = {}
        self._seen: Counter[Hashable] = Counter()
        self._layers = Layers(self.func)
        sizes = Counter(self._layers.of(node.op.origin.module).layer for node in self.graph.nodes)
        self._large_layers = {layer for layer, count in sizes.items() if layer and count >= MIN_LAYER_OPS}
        self._made: dict[Value, End] = {}
        self._read: dict[Value, dict[End, None]] = defaultdict(dict)
        self._gradients: set[Value] = set()
        self._options: dict[Op, tuple[int, Sequence[Option]]] = {}
        self._spread()
        self._add_arguments()
        self._add_ops()
        self._add_boundaries()
        self._add_edges()

    def _choice(self, path: str, identity: Hashable, costs: Sequence[float]) -> int:
        """Add costs to a choice, and give its number. The n-th op of a kind in like layers is one."""
        layer, twins = self._layers.of(path)
        key: Hashable = len(self.problem.costs)
        if layer in self._large_layers:
            self._seen[path, identity] += 1
            key = (twins, identity, self._seen[path, identity])
        choice = self._choices.setdefault(key, len(self.problem.costs))
        if choice == len(self.problem.costs):
            self.problem.costs.append([0.0] * len(costs))
        self.problem.costs[choice] = [old + new for old, new in zip(self.problem.costs[choice], costs)]
        return choice

    def _spread(self) -> None:
        arguments = {argument.name: value for value, argument in self.func.arguments}
        seeds = list(self.policy.seeds())
        for op in self.func.ops():
            match op.primitive:
                case Output():
                    seeds.append(
                        (underlying(op.operands[0]), type_of(op.operands[0]).placement(self.graph.axis))
                    )
                case Grad(name):
                    self.graph.pair(arguments[name], underlying(op.operands[0]))
                case Backward():
                    for output, gradient in zip(op.operands, op.results):
                        self.graph.pair(underlying(output), gradient)
        self.graph.spread(seeds)

    def _add_arguments(self) -> None:
        for value, argument in self.func.arguments:
            options = self.policy.argument_options(value, argument)
            choice = self._choice(argument.name, tuple(options), list(options.values()))
            self._made[value] = End(choice, tuple(options))

    def _add_ops(self) -> None:
        for node in self.graph.nodes:
            whole, *others = node.options
            options = [whole, *sorted((o for o in others if self.policy.allows(node, o)), key=_option_order)]
            costs = [self.policy.op_cost(node, option) for option in options]
            choice = self._choice(node.op.origin.module, (node.op.name, tuple(options)), costs)
            self._options[node.op] = choice, options
            for port, value in enumerate(node.ports):
                end = End(choice, tuple((option.operands + option.results)[port] for option in options))
                if port < len(node.op.operands):
                    self._read[value][end] = None
                else:
                    self._made[value] = end

    def _add_boundaries(self) -> None:
        arguments = {argument.name: (value, argument) for value, argument in self.func.arguments}
        outputs: dict[int, End] = {}
        for op in self.func.ops():
            match op.primitive:
                case Output(slot, free):
                    value, tensor = underlying(op.operands[0]), type_of(op.operands[0])
                    states = [tensor.placement(self.graph.axis)]
                    local, costs = tensor.local(self.func.mesh), [0.0]
                    if free and states == [WHOLE] and self.policy.splits_outputs:
                        states += [
                            placement for placement in self.graph.splits[value] if fits(placement, local)
                        ]
                        costs = [self.policy.output_cost(value, local, state) for state in states]
                    outputs[slot] = End(self._choice("", None, costs), tuple(states))
                    self._options[op] = outputs[slot].choice, [Option((state,), ()) for state in states]
                    self._read[value][outputs[slot]] = None
                case Backward(slots):
                    self._made.update(zip(op.results, map(outputs.__getitem__, slots)))
                case Grad(name):
                    (value, argument), gradient = arguments[name], underlying(op.operands[0])
                    choice, placements = self._made[value]
                    states = [self.policy.gradient_placement(value, argument, p) for p in placements]
                    self._read[gradient][End(choice, tuple(states))] = None
                    self._gradients.add(gradient)

    def _add_edges(self) -> None:
        """Add an edge for each value. What like layers have in common is one, which counts as many times."""
        counts: Counter[tuple[End, tuple[End, ...], Hashable, bool]] = Counter()
        examples = {}
        for value, readers in self._read.items():
            kind = (type_of(value), self.policy.cost_key(value))
            key = (self._made[value], tuple(readers), kind, value in self._gradients)
            counts[key] += 1
            examples[key] = value
        for key, count in counts.items():
            source, readers, _, last = key
            value, moves = examples[key], {}
            tensor = self.graph.local_type(value)
            for have in dict.fromkeys(source.states):
                for need in dict.fromkeys(state for reader in readers for state in reader.states):
                    if (cost := self.policy.move_cost(value, tensor, have, need, last)) is not None:
                        moves[have, need] = cost * count
            self.problem.edges.append(Edge(source, readers, moves))

    def apply(self, picks: Sequence[int]) -> None:
        def choose(op: Op) -> Option:
            choice, options = self._options[op]
            return options[picks[choice]]

        types = [
            self.policy.argument_type(
                value, argument, self._made[value].states[picks[self._made[value].choice]]
            )
            for value, argument in self.func.arguments
        ]
        Relayout(self.func, self.policy.info, types, self.graph.cleared).run(self.graph.axis, choose)


def assign(policy: Policy) -> None:
    assignment = Assignment(policy)
    assignment.apply(solve(assignment.problem))
