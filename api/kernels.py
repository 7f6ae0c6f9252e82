"""A compiled step's Triton kernels, as a report shows them."""

from dataclasses import dataclass
from typing import Any

import torch

from ..codegen.host import HostProgram
from ..codegen.triton.kernels import KernelSource, module_source
from ..runtime.loading import load_source
from ..sharding.dtypes import DTYPES


@dataclass(frozen=True, repr=False)
class Kernel:
    """One Triton function. Repeated layers share it, and a step runs it `launches` times."""

    _written: KernelSource

    @property
    def name(self) -> str:
        return self._written.name

    @property
    def schedule(self) -> str:
        return self._written.schedule

    @property
    def launches(self) -> int:
        return self._written.launches

    @property
    def source(self) -> str:
        """A Python module that defines it."""
        return module_source([self._written])

    def compile(self, target: str = "sm_90") -> Any:
        """Triton's compiled kernel for a GPU such as "sm_80", "sm_90" or "gfx942". None need be present."""
        written = self._written
        tensors = [
            torch.empty(shape, dtype=getattr(torch, DTYPES[dtype].torch_name), device="meta")
            for dtype, shape in written.tensors
        ]
        kernel = load_source(self.source)[self.name]
        return kernel.compile(target, kernel.call(tensors, written.spaces, written.sizes, written.streams))

    def __repr__(self) -> str:
        return f"<{self.schedule} kernel {self.name}>"


def kernels_of(program: HostProgram) -> list[Kernel]:
    return [Kernel(written) for written in program.kernels]
