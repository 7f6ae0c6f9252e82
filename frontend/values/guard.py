"""The guard of a capture that has read values, and the count of the outcomes that its reads have had."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ... import torch_internals as internals
from ...dialects.attributes import Origin
from ..errors import UntraceableError
from ..python.guards import Guard, Match

# A line whose reads have had this many outcomes gets no program for another.
MAX_OUTCOMES = 6
# A line that fixes more values than this, as a loop over a list does, will not see them again.
_MANY_VALUES = 8


class LineOutcome(NamedTuple):
    """What a program holds for, of all that one line read: the values that it fixed, and other conditions."""

    fixed: tuple[bool | int | float | complex, ...]
    conditions: frozenset[str]

    @property
    def is_rare(self) -> bool:
        """Whether it will hardly come again, once the line has had another."""
        return len(self.fixed) > _MANY_VALUES or any(type(value) is float for value in self.fixed)


@dataclass(frozen=True)
class ValueGuard:
    """A `Guard` that goes on from `static` to compute values. It has no effect, even if it `draws`.

    The last object of a match is then the state in which its draws leave the host's generator.
    """

    static: Guard
    compute: Callable[..., tuple[int, ...] | None]
    draws: bool
    outcomes: Mapping[Origin, LineOutcome]
    # Gives a guard that ignores numbers, shapes and values.
    loosened: Callable[[], Any]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Match | None:
        if (match := self.static(args, kwargs)) is None:
            return None
        tensors, sizes, objects = match
        before = torch.get_rng_state() if self.draws else None
        try:
            with torch.no_grad(), internals.without_autocast():
                sizes = self.compute(tensors, sizes)
            objects = objects if before is None else (*objects, torch.get_rng_state())
        except (RuntimeError, LookupError, ValueError, ArithmeticError):
            # Tracing will meet the same error at the user's line.
            return None
        finally:
            if before is not None:
                torch.set_rng_state(before)
        return None if sizes is None else (tensors, sizes, objects)


@dataclass
class SeenOutcomes:
    """The outcomes that a model's lines have programs for. Its modules share one, so each learns once."""

    _seen: dict[Origin, set[LineOutcome]] = field(default_factory=dict)
    _varied: set[Origin] = field(default_factory=set)

    def require_few(self, guard: ValueGuard) -> None:
        """Refuse a capture that would be yet another program for what some line reads."""
        for origin, outcome in guard.outcomes.items():
            seen = self._seen.get(origin, ())
            limit = 1 if outcome.is_rare else MAX_OUTCOMES
            if origin in self._varied or (outcome not in seen and len(seen) >= limit):
                error = UntraceableError(
                    "Python reads a tensor's value, which has too many outcomes to compile for each.",
                    origin,
                    "Use torch.where or a mask, or move this line out of the compiled module.",
                )
                error.applies = guard.loosened()
                raise error

    def add(self, guard: ValueGuard) -> None:
        for origin, outcome in guard.outcomes.items():
            self._seen.setdefault(origin, set()).add(outcome)

    def give_up(self, origin: Origin) -> None:
        """Refuse a line from now on, in each of the modules that call it."""
        if origin in self._seen:
            self._varied.add(origin)
