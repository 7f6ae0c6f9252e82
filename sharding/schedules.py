"""A pipeline's schedules, as data: where the stages lie, and in which order each rank works on them."""

import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from ..errors import ShardingError

# A stage's forward, its backward, and the gradients of its weights if those are apart from that.
FORWARD, BACKWARD, WEIGHTS = "forward", "backward", "weights"
FASTEST = "auto"

# A kind of work and a stage. Its n-th turn on a rank is for micro-batch n.
Work: TypeAlias = tuple[str, int]


class Action(NamedTuple):
    kind: str
    stage: int
    microbatch: int


def _one_each(ranks: int) -> list[int]:
    return [*range(ranks)]


def _all_forwards_first(rank: int, ranks: int, count: int) -> list[Work]:
    return [(FORWARD, rank)] * count + [(BACKWARD, rank)] * count


def _alternating(forwards: Sequence[int], backwards: Sequence[int], lead: int) -> list[Work]:
    """The stages' forwards and backwards in turn, with the forwards this far ahead."""
    ahead = [(FORWARD, stage) for stage in forwards]
    pairs = itertools.zip_longest(ahead[lead:], [(BACKWARD, stage) for stage in backwards])
    return [*ahead[:lead], *(work for pair in pairs for work in pair if work)]


def _one_for_one(rank: int, ranks: int, count: int) -> list[Work]:
    return _alternating([rank] * count, [rank] * count, ranks - 1 - rank)


def _interleaved(rank: int, ranks: int, count: int) -> list[Work]:
    """Micro-batches go round the ranks twice, in groups that are large enough to fill a round."""
    rounds = max(1, count // ranks)
    groups, stages = [(count + index) // rounds for index in range(rounds)], (rank, rank + ranks)
    forwards = [stage for size in groups for stage in stages for _ in range(size)]
    backwards = [stage for size in groups for stage in stages[::-1] for _ in range(size)]
    return _alternating(forwards, backwards, max(groups) + ranks - 1 - rank)


def _in_a_v(rank: int, ranks: int, count: int) -> list[Work]:
    """The ZB-V order of Qi et al., "Pipeline Parallelism with Controllable Memory"."""
    (f_down, b_down, w_down), (f_up, b_up, w_up) = (
        [(kind, stage) for kind in (FORWARD, BACKWARD, WEIGHTS)] for stage in (rank, 2 * ranks - 1 - rank)
    )
    below = ranks - rank
    filling = [f_down] * (2 * below - 1) + [f_up, f_down] * rank + [f_up, b_up, w_up] * below
    steady = [f_down, b_down, w_down, f_up, b_up, w_up] * max(count - ranks, ranks - 1)
    return filling + steady + [b_down, b_up] * rank + [b_down, w_down] * below + [w_up, w_down] * rank


@dataclass(frozen=True)
class PipelineSchedule:
    """`homes` gives each stage's rank, and `order` a rank's work. Turns past the last micro-batch are none.

    If it `runs_ahead`, backwards lie between forwards, and so start before the loss has its gradient.
    """

    name: str
    homes: Callable[[int], list[int]]
    order: Callable[[int, int, int], list[Work]]
    runs_ahead: bool = True
    splits_backward: bool = False

    def actions(self, ranks: int, count: int) -> list[list[Action]]:
        """What each rank does for `count` micro-batches."""
        return [_numbered(self.order(rank, ranks, count), count) for rank in range(ranks)]


def _numbered(order: Iterable[Work], count: int) -> list[Action]:
    turns, actions = Counter[Work](), []
    for work in order:
        if turns[work] < count:
            actions.append(Action(*work, turns[work]))
        turns[work] += 1
    return actions


# In the order of preference, where they are equally fast.
SCHEDULES = {
    schedule.name: schedule
    for schedule in (
        PipelineSchedule("1f1b", _one_each, _one_for_one),
        PipelineSchedule("gpipe", _one_each, _all_forwards_first, runs_ahead=False),
        PipelineSchedule("interleaved", lambda ranks: _one_each(ranks) * 2, _interleaved),
        PipelineSchedule(
            "zero-bubble", lambda ranks: [*range(ranks), *range(ranks)[::-1]], _in_a_v, splits_backward=True
        ),
    )
}


def schedules_named(name: object) -> list[PipelineSchedule]:
    """The schedules that a name allows."""
    if not isinstance(name, str) or name not in (FASTEST, *SCHEDULES):
        names = ", ".join(map(repr, (FASTEST, *SCHEDULES)))
        raise ShardingError(f"there is no schedule {name!r}.\n  Use one of {names}.")
    return [*SCHEDULES.values()] if name == FASTEST else [SCHEDULES[name]]


def finish_times(
    actions: Sequence[Sequence[Action]], seconds: Mapping[Work, float], hops: Sequence[float]
) -> dict[Action, float]:
    """When each action ends. `hops` has the time that a message takes between a stage and the next."""
    ends: dict[Action, float] = {}
    clocks, places, last = [0.0] * len(actions), [0] * len(actions), len(hops)
    for _ in range(sum(map(len, actions))):
        for rank, own in enumerate(actions):
            while places[rank] < len(own):
                kind, stage, microbatch = action = own[places[rank]]
                if kind == FORWARD and stage:
                    before, hop = ends.get(Action(kind, stage - 1, microbatch)), hops[stage - 1]
                elif kind == BACKWARD and stage < last:
                    before, hop = ends.get(Action(kind, stage + 1, microbatch)), hops[stage]
                else:
                    before, hop = 0.0, 0.0
                if before is None:
                    break
                ends[action] = clocks[rank] = max(clocks[rank], before + hop) + seconds[kind, stage]
                places[rank] += 1
        if places == [*map(len, actions)]:
            break
    return ends


def _most_between(actions: Iterable[Action], first: str, last: str, stages: Container[int]) -> int:
    signs = {first: 1, last: -1}
    return max(itertools.accumulate((signs.get(x.kind, 0) for x in actions if x.stage in stages), initial=0))


class InFlight(NamedTuple):
    """The micro-batches that a stage has `held` when its rank is fullest, and those of them that may be
    `deferred`: past their backward, and waiting for the gradients of the weights."""

    held: float
    deferred: float


@lru_cache(maxsize=256)
def in_flight(name: str, ranks: int, count: int) -> list[InFlight]:
    """That of each stage of a schedule."""
    schedule = SCHEDULES[name]
    actions, homes = schedule.actions(ranks, count), schedule.homes(ranks)

    def most(stage: int, first: str, last: str) -> float:
        own, stages = actions[homes[stage]], [x for x, home in enumerate(homes) if home == homes[stage]]
        alone = {other: _most_between(own, first, last, [other]) for other in stages}
        return _most_between(own, first, last, stages) * alone[stage] / sum(alone.values())

    if schedule.splits_backward:
        return [InFlight(most(x, FORWARD, WEIGHTS), most(x, BACKWARD, WEIGHTS)) for x in range(len(homes))]
    return [InFlight(most(stage, FORWARD, BACKWARD), 0) for stage in range(len(homes))]
