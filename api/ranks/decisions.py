"""Choices that depend on sizes, and that all ranks must nevertheless make alike.

With local batches one rank may compile alone, for a new shape or another path. So each choice is made once,
by the ranks that need it first. The others adopt it wherever they are, and every later program reuses it.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch.distributed as dist

from ...errors import ShardwrightError
from ...passes.pipeline import Decider

_Value = TypeVar("_Value")
# It takes a subject and this rank's item to all ranks, and returns the items of those that have that subject.
MakeOffer: TypeAlias = Callable[[str, Any], Sequence[Any]]

_BID = "who decides "


def _outcome(compute: Callable[[], Any]) -> Any:
    """What `compute` returns or raises, so that a failure too reaches the ranks that wait."""
    try:
        return compute()
    except ShardwrightError as error:
        return error
    except Exception as error:
        failure = ShardwrightError(f"planning failed, which is a bug in Shardwright.\n  {error!r}")
        failure.__cause__ = error
        return failure


class Decisions(Decider):
    """The decisions that a module's ranks have made. With no `make_offer` there is nobody to agree with."""

    def __init__(self, make_offer: MakeOffer | None = None, made: dict[str, Any] | None = None) -> None:
        self.make_offer, self.made = make_offer, dict(made or {})
        self._failures: dict[str, ShardwrightError] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"make_offer": None}

    def forget_failures(self) -> None:
        """Begin a new call. Within one, failures stand, since ranks may retry a compile unequally."""
        self._failures.clear()

    def adopt(self, name: str, offers: Sequence[Any]) -> None:
        """Take the least of the ranked outcomes that ranks have offered, and of equal ones the first."""
        if not name.startswith(_BID) and name not in self.made:
            _, outcome = min(filter(None, offers), key=lambda offer: offer[0])
            (self._failures if isinstance(outcome, ShardwrightError) else self.made)[name] = outcome

    def _offer(self, name: str, item: Any) -> Sequence[Any]:
        if self.make_offer is not None:
            return self.make_offer(name, item)
        self.adopt(name, [item])
        return [item]

    def _once(self, name: str, offer: Callable[[], Any]) -> Any:
        if name not in self.made and name not in self._failures:
            self._offer(name, offer())
        if name in self._failures:
            raise self._failures[name]
        return self.made[name]

    def least(
        self, name: str, compute: Callable[[], _Value], key: Callable[[_Value], Any] | None = None
    ) -> _Value:
        """The least of the values that the ranks compute."""

        def offer() -> Any:
            if isinstance(outcome := _outcome(compute), ShardwrightError):
                return (0,), outcome
            return (1, key(outcome) if key else outcome), outcome

        return self._once(name, offer)

    def by_one_rank(self, name: str, compute: Callable[[], _Value], load: int) -> _Value:
        """The value that the rank with the largest `load` computes."""

        def offer() -> Any:
            bid = (-load, dist.get_rank() if dist.is_available() and dist.is_initialized() else 0)
            return ((), _outcome(compute)) if min(self._offer(_BID + name, bid)) == bid else None

        return self._once(name, offer)
