"""The ranks that hold one module between them, for work that all of them must finish or give up."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ... import torch_internals as internals
from ...errors import CommunicationError, RankError, ShardwrightError
from .communicator import device_of, group_of


class _Message(NamedTuple):
    """What a rank adds to a gather: its item, or why it has none."""

    rank: int
    about: str
    item: Any = None
    failure: str | None = None


class RankGroup(NamedTuple):
    """The ranks that hold a module. With no `process_group` there is one process, or the others are fake."""

    process_group: Any
    device: torch.device

    @staticmethod
    def on(device_mesh: DeviceMesh | None) -> "RankGroup":
        if device_mesh is None:
            return RankGroup(None, torch.device("cpu"))
        ranks = tuple(sorted(device_mesh.mesh.flatten().tolist()))
        if "fake" in dist.get_backend():
            group = None
        elif len(ranks) == dist.get_world_size():
            group = dist.group.WORLD
        else:
            group = device_mesh.get_group() if device_mesh.ndim == 1 else group_of(ranks, dist.group.WORLD)
        return RankGroup(group, device_of(device_mesh))

    @staticmethod
    def of(module: nn.Module) -> "RankGroup":
        if not isinstance(module, nn.Module):
            raise ShardwrightError(f"{module!r} is not a module.\n  Pass the nn.Module that was compiled.")
        for parameter in module.parameters():
            if isinstance(parameter, DTensor):
                return RankGroup.on(parameter.device_mesh)
        devices = [*(parameter.device for parameter in module.parameters()), torch.get_default_device()]
        return RankGroup(
            None, next((device for device in devices if device.type != "meta"), torch.device("cpu"))
        )

    @property
    def rank(self) -> int:
        return 0 if self.process_group is None else dist.get_rank(self.process_group)

    def _exchange(self, message: _Message) -> list[_Message]:
        messages = [message] * dist.get_world_size(self.process_group)
        try:
            with internals.without_transforms():
                dist.all_gather_object(messages, message, group=self.process_group)
        except RuntimeError as error:
            raise CommunicationError.of(
                f"the all_gather in which the ranks {message.about}", error
            ) from error
        return messages

    def gather(self, item: Any, about: str) -> list[Any]:
        """Every rank's `item`. `about` says what for, as in "save to run/"."""
        if self.process_group is None:
            return [item]
        messages = self._exchange(_Message(dist.get_rank(), about, item))
        for message in messages:
            if message.failure is not None:
                raise RankError(f"{message.failure}\n  This happened on rank {message.rank}.")
        for message in messages:
            if message.about != messages[0].about:
                raise RankError(
                    f"the ranks are out of step: rank {messages[0].rank} is to {messages[0].about}, and rank "
                    f"{message.rank} is to {message.about}.\n  Make the same calls on all ranks."
                )
        return [message.item for message in messages]

    @contextmanager
    def sharing_errors(self, what: str) -> Iterator[None]:
        """Raise on all ranks if the block fails on any.

        The others learn of it in their next `gather`, so the block must not communicate in any other way.
        """
        try:
            yield
        except (RankError, CommunicationError):
            raise
        except Exception as error:
            # In nested blocks, the others have left the outer one by the time it sees the error.
            if self.process_group is not None and not hasattr(error, "is_shared"):
                vars(error)["is_shared"] = True
                is_ours = isinstance(error, ShardwrightError)
                failure = str(error) if is_ours else f"cannot {what}: {type(error).__name__}: {error}"
                self._exchange(_Message(dist.get_rank(), what, failure=failure))
            raise
        self.gather(None, what)

    @contextmanager
    def sharing_io_errors(self, what: str) -> Iterator[None]:
        """`sharing_errors` for reading and writing files, where every error is ours to explain."""
        with self.sharing_errors(what):
            try:
                yield
            except ShardwrightError:
                raise
            except Exception as error:
                raise ShardwrightError(f"cannot {what}: {error}") from error
