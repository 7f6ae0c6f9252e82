"""A compiled step's Triton kernels, as a report shows them."""

from dataclasses import dataclass
from typing import Any

import torch

from ...codegen.program import HostProgram
from ...codegen.triton.kernels import KernelSource, module_source
from ...runtime.step.loading import load_source
from ...sharding.dtypes import DTYPES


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
        kernel, call = typical_launch(self)
        return kernel.compile(target, call)

    def __repr__(self) -> str:
        return f"<{self.schedule} kernel {self.name}>"


def typical_launch(kernel: Kernel) -> tuple[Any, Any]:
    """The runtime's kernel, and a call of it on dense meta tensors of typical sizes."""
    written = kernel._written
    tensors = [
        torch.empty(shape, dtype=getattr(torch, DTYPES[dtype].torch_name), device="meta")
        for dtype, shape in written.tensors
    ]
    loaded = load_source(kernel.source)[kernel.name]
    return loaded, loaded.call(tensors, written.spaces, written.sizes, written.streams)


def kernels_of(program: HostProgram) -> list[Kernel]:
    return [Kernel(written) for written in program.kernels]
