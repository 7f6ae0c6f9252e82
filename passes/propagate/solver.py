"""Picks one option for each choice so that the total cost is least, as an integer program."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import highspy

from ...sharding.placement import Placement

# A limit on work and not on time, so that every rank reaches the same answer.
MAX_BRANCH_NODES = 200
_INTEGRAL = 1e-6


class End(NamedTuple):
    """Where a value is made or read: a choice, and the value's state under each of its options."""

    choice: int
    states: tuple[Placement, ...]


class Edge(NamedTuple):
    """A value. Readers that need it in the same state share one move; a move with no cost is illegal."""

    source: End
    readers: tuple[End, ...]
    moves: Mapping[tuple[Placement, Placement], float]


@dataclass
class Problem:
    """Choices, with `costs[choice][option]`, and the edges between them. All first options must be legal."""

    costs: list[list[float]] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)


class _LinearProgram:
    def __init__(self) -> None:
        self.costs: list[float] = []
        self.starts, self.columns = [0], []
        self.weights: list[float] = []
        self.lower: list[float] = []
        self.upper: list[float] = []

    def variable(self, cost: float) -> int:
        self.costs.append(cost)
        return len(self.costs) - 1

    def constrain(self, added: Sequence[int], subtracted: Sequence[int], lower: float, upper: float) -> None:
        self.columns += [*added, *subtracted]
        self.weights += [1.0] * len(added) + [-1.0] * len(subtracted)
        self.starts.append(len(self.columns))
        self.lower.append(lower)
        self.upper.append(upper)

    def solve(self, integers: int) -> Sequence[float] | None:
        """The best values, if any are feasible. The first `integers` variables must be 0 or 1."""
        model, count = highspy.HighsLp(), len(self.costs)
        model.num_col_, model.num_row_ = count, len(self.lower)
        model.col_cost_, model.col_lower_, model.col_upper_ = self.costs, [0.0] * count, [1.0] * count
        model.row_lower_, model.row_upper_ = self.lower, self.upper
        matrix = model.a_matrix_
        matrix.format_ = highspy.MatrixFormat.kRowwise
        matrix.start_, matrix.index_, matrix.value_ = self.starts, self.columns, self.weights
        if integers:
            kinds = highspy.HighsVarType
            model.integrality_ = [kinds.kInteger] * integers + [kinds.kContinuous] * (count - integers)
        highs = highspy.Highs()
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("threads", 1)
        highs.setOptionValue("mip_max_nodes", MAX_BRANCH_NODES)
        highs.setOptionValue("mip_rel_gap", 1e-7)
        highs.passModel(model)
        highs.run()
        feasible = highs.getInfo().primal_solution_status == highspy.kSolutionStatusFeasible
        return highs.getSolution().col_value if feasible else None


def _add_edge(program: _LinearProgram, edge: Edge, options: Sequence[Sequence[int]]) -> None:
    def by_state(end: End) -> dict[Placement, list[int]]:
        grouped = defaultdict(list)
        for state, variable in zip(end.states, options[end.choice]):
            grouped[state].append(variable)
        return grouped

    made, shared = by_state(edge.source), {}
    for reader in edge.readers:
        needed = by_state(reader)
        # A transport problem for each reader keeps the relaxation tight: it is mostly integral.
        flows = {
            (have, need): program.variable(edge.moves[have, need] if len(edge.readers) == 1 else 0.0)
            for have in made
            for need in needed
            if (have, need) in edge.moves
        }
        for side, groups in enumerate((made, needed)):
            for state, variables in groups.items():
                program.constrain(
                    [flow for move, flow in flows.items() if move[side] == state], variables, 0, 0
                )
        for move, flow in flows.items():
            if len(edge.readers) > 1 and edge.moves[move]:
                if move not in shared:
                    shared[move] = program.variable(edge.moves[move])
                program.constrain([shared[move]], [flow], 0, 1)


def solve(problem: Problem) -> list[int]:
    """The option that each choice takes."""
    if all(len(costs) == 1 for costs in problem.costs):
        return [0] * len(problem.costs)
    program = _LinearProgram()
    options = [[program.variable(cost) for cost in costs] for costs in problem.costs]
    count = len(program.costs)
    for variables in options:
        program.constrain(variables, (), 1, 1)
    for edge in problem.edges:
        if any(len(set(end.states)) > 1 for end in (edge.source, *edge.readers)):
            _add_edge(program, edge, options)
    values = program.solve(integers=0)
    if values is not None and any(_INTEGRAL < value < 1 - _INTEGRAL for value in values[:count]):
        values = program.solve(integers=count)
    if values is None:
        return [0] * len(options)
    shares = [[values[variable] for variable in variables] for variables in options]
    return [share.index(max(share)) for share in shares]
