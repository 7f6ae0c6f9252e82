"""The ranks that hold one module between them, for work that all of them must finish or give up."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ...errors import CommunicationError, RankError, ShardwrightError
from .communicator import device_of, group_of


class _Letter(NamedTuple):
    rank: int
    about: str
    item: Any = None
    failure: str | None = None


class Team(NamedTuple):
    """With no `group` there is one process, or nobody real to hear from."""

    group: Any
    device: torch.device

    @staticmethod
    def on(device_mesh: DeviceMesh | None) -> "Team":
        if device_mesh is None:
            return Team(None, torch.device("cpu"))
        ranks = tuple(sorted(device_mesh.mesh.flatten().tolist()))
        if "fake" in dist.get_backend():
            group = None
        elif len(ranks) == dist.get_world_size():
            group = dist.group.WORLD
        else:
            group = device_mesh.get_group() if device_mesh.ndim == 1 else group_of(ranks, dist.group.WORLD)
        return Team(group, device_of(device_mesh))

    @staticmethod
    def of(module: nn.Module) -> "Team":
        if not isinstance(module, nn.Module):
            raise ShardwrightError(f"{module!r} is not a module.\n  Pass the nn.Module that was compiled.")
        for parameter in module.parameters():
            if isinstance(parameter, DTensor):
                return Team.on(parameter.device_mesh)
        devices = [*(parameter.device for parameter in module.parameters()), torch.get_default_device()]
        return Team(None, next((device for device in devices if device.type != "meta"), torch.device("cpu")))

    @property
    def rank(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)

    def _exchange(self, letter: _Letter) -> list[_Letter]:
        letters = [letter] * dist.get_world_size(self.group)
        try:
            dist.all_gather_object(letters, letter, group=self.group)
        except RuntimeError as error:
            raise CommunicationError.of(f"the all_gather in which the ranks {letter.about}", error) from error
        return letters

    def gather(self, item: Any, about: str) -> list[Any]:
        """Every rank's `item`. `about` says what for, as in "save to run/"."""
        if self.group is None:
            return [item]
        letters = self._exchange(_Letter(dist.get_rank(), about, item))
        for letter in letters:
            if letter.failure is not None:
                raise RankError(f"{letter.failure}\n  This happened on rank {letter.rank}.")
        for letter in letters:
            if letter.about != letters[0].about:
                raise RankError(
                    f"the ranks are out of step: rank {letters[0].rank} is to {letters[0].about}, and rank "
                    f"{letter.rank} is to {letter.about}.\n  Make the same calls on all ranks."
                )
        return [letter.item for letter in letters]

    @contextmanager
    def sharing_errors(self, what: str) -> Iterator[None]:
        """If the block fails on any rank, it raises on all.

        The others hear of it in their next `gather`, so the block must not talk in any other way.
        """
        try:
            yield
        except (RankError, CommunicationError):
            raise
        except Exception as error:
            if self.group is not None:
                is_ours = isinstance(error, ShardwrightError)
                failure = str(error) if is_ours else f"cannot {what}: {type(error).__name__}: {error}"
                self._exchange(_Letter(dist.get_rank(), what, failure=failure))
            raise
        self.gather(None, what)

    @contextmanager
    def together(self, what: str) -> Iterator[None]:
        """`sharing_errors` for reading and writing files, where every error is ours to explain."""
        with self.sharing_errors(what):
            try:
                yield
            except ShardwrightError:
                raise
            except Exception as error:
                raise ShardwrightError(f"cannot {what}: {error}") from error
