"""Choices that depend on sizes, and that all ranks must nevertheless make alike.

With local batches one rank may compile alone, for a new shape. So each choice is made once, in the
first call that needs it, when all ranks compile together, and every later program reuses it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ...errors import ShardwrightError
from ...passes.pipeline import Decider
from ...runtime.comm.rank_group import RankGroup

_Value = TypeVar("_Value")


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
    """The decisions that a module's ranks have made. With no `device_mesh` there is nobody to agree with."""

    def __init__(self, device_mesh: DeviceMesh | None = None, made: dict[str, Any] | None = None) -> None:
        self.device_mesh, self.made = device_mesh, dict(made or {})
        self._failures: dict[str, ShardwrightError] = {}

    def forget_failures(self) -> None:
        """Begin a new call. Within one, failures stand, since ranks may retry a compile unequally."""
        self._failures.clear()

    def _best(self, item: Any, key: Callable[[Any], Any]) -> Any:
        """The least of all ranks' items, and of equal ones the first rank's."""
        # Here a rank that has failed on the way says so.
        RankGroup.on(self.device_mesh).gather(None, "settle the plan")
        for group in self.device_mesh.get_all_groups()[::-1] if self.device_mesh is not None else ():
            items = [item] * dist.get_world_size(group)
            if "fake" not in dist.get_backend(group):
                dist.all_gather_object(items, item, group=group)
            item = min(items, key=key)
        return item

    def _once(self, name: str, agree: Callable[[], Any]) -> Any:
        if name not in self.made and name not in self._failures:
            outcome = agree()
            (self._failures if isinstance(outcome, ShardwrightError) else self.made)[name] = outcome
        if name in self._failures:
            raise self._failures[name]
        return self.made[name]

    def least(
        self, name: str, compute: Callable[[], _Value], key: Callable[[_Value], Any] | None = None
    ) -> _Value:
        """The least of the values that the ranks compute."""

        def order(outcome: Any) -> tuple[Any, ...]:
            return (0,) if isinstance(outcome, ShardwrightError) else (1, key(outcome) if key else outcome)

        return self._once(name, lambda: self._best(_outcome(compute), order))

    def by_one_rank(self, name: str, compute: Callable[[], _Value], load: int) -> _Value:
        """The value that the rank with the largest `load` computes."""

        def agree() -> Any:
            bid = (-load, dist.get_rank() if self.device_mesh is not None else 0)
            answers = [_outcome(compute)] if self._best(bid, lambda other: other) == bid else []
            return self._best(answers, lambda other: not other)[0]

        return self._once(name, agree)
