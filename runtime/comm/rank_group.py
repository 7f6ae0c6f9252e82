"""The ranks that hold one module between them, for work that all of them must finish or give up."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ...errors import ShardwrightError
from .intents import Activity, Comparison, Exchange, Intent
from .process_groups import device_of, host_group, rendezvous_on
from .rendezvous import Rendezvous
from .sections import SECTIONS


class RankGroup(NamedTuple):
    """The ranks that hold a module. With no `rendezvous` there is one process, or the others are fake.

    Unless it `needs_all`, it stands for those that come to the same gather, while the others go their way.
    """

    rendezvous: Rendezvous | None
    device: torch.device
    peers: Rendezvous | None = None
    needs_all: bool = True

    @staticmethod
    def on(device_mesh: DeviceMesh | None) -> "RankGroup":
        if device_mesh is None:
            return RankGroup(None, torch.device("cpu"))
        rendezvous = rendezvous_on(device_mesh, device_mesh.mesh.flatten().tolist())
        return RankGroup(rendezvous, device_of(device_mesh), rendezvous and rendezvous.usual_peers)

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
        return 0 if self.rendezvous is None else self.rendezvous.ranks.index(self.rendezvous.rank)

    @property
    def process_group(self) -> Any:
        return None if self.rendezvous is None else host_group(self.rendezvous.ranks)

    def gather(self, item: Any, about: str) -> list[Any]:
        """Every rank's `item`. `about` says what for, as in "save to run/"."""
        if self.rendezvous is None:
            return [item]
        request = Exchange() if self.needs_all else Comparison(about)
        with SECTIONS:
            return self.rendezvous.meet(Intent(Activity(about), request, item=item), self.peers)

    @contextmanager
    def sharing_errors(self, what: str) -> Iterator[None]:
        """Raise on all ranks if the block fails on any. The others learn of it in their next meeting."""
        try:
            yield
        except Exception as error:
            if self.rendezvous is not None:
                self.rendezvous.fail(Activity(what), error, self.peers)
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
