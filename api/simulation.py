"""Runs every rank of a program in one process, from whole tensors to whole tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..codegen.host import write_host_program
from ..codegen.program import HostProgram
from ..dialects.builder import Builder
from ..dialects.func import FuncOp
from ..dialects.ops import type_of
from ..dialects.primitive import Primitive
from ..dialects.primitives import Output
from ..dialects.program_info import Argument, ProgramInfo
from ..passes.stages import Runner, StageOptions
from ..runtime.comm.communicator import Communicator
from ..runtime.comm.thread_transport import run_on_threads
from ..runtime.step.loading import load_source
from ..runtime.tensors.dtensors import gather, shard_of
from ..sharding.mesh import Mesh
from ..sharding.placement import SUM
from ..sharding.tensor_type import TensorType


def local_value(whole: Tensor, tensor: TensorType, rt: Communicator) -> Tensor:
    """A rank's share. The terms of a pending sum differ, so that using one for the sum shows."""
    local = shard_of(whole.detach(), tensor.layout, rt.mesh, rt.coordinate)
    for axis, placement in tensor.layout:
        if placement == SUM:
            ways, index = rt.mesh.size(axis), rt.coordinate[rt.mesh.index(axis)]
            local = -local if index else local * ways
    return local


class Simulation:
    """A program on threads. Forward and backward each give one list of whole tensors for each rank."""

    def __init__(self, host: HostProgram, mesh: Mesh, device: torch.device) -> None:
        self.host, self._mesh, self._device = host, mesh, device
        self._namespace = load_source(host.source)
        self._saved: dict[tuple[int, ...], list[Tensor]] = {}

    def forward(
        self, arguments: Sequence[Tensor], types: Sequence[TensorType], output_types: Sequence[TensorType]
    ) -> list[list[Tensor]]:
        def run(rt: Communicator) -> list[Tensor]:
            shards = [local_value(whole, tensor, rt) for whole, tensor in zip(arguments, types, strict=True)]
            outputs, self._saved[rt.coordinate] = self._namespace["forward"](rt, (), shards)
            return [gather(local, tensor, rt) for local, tensor in zip(outputs, output_types, strict=True)]

        return run_on_threads(self._mesh, self._device, run)

    def backward(
        self, incoming: Sequence[Tensor], types: Sequence[TensorType], gradient_types: Sequence[TensorType]
    ) -> list[list[Tensor]]:
        def run(rt: Communicator) -> list[Tensor]:
            shards = [local_value(whole, tensor, rt) for whole, tensor in zip(incoming, types, strict=True)]
            gradients = self._namespace["backward"](rt, (), self._saved.pop(rt.coordinate), shards)[1]
            return [
                gather(local, tensor, rt) for local, tensor in zip(gradients, gradient_types, strict=True)
            ]

        return run_on_threads(self._mesh, self._device, run)


def run_primitive(
    primitive: Primitive, types: Sequence[TensorType], operands: Sequence[Tensor], mesh: Mesh
) -> list[list[Tensor]]:
    """Each rank's results, made whole, of one op on operands that are laid out as `types`."""
    builder = Builder(mesh, types)
    results: Any = builder.emit(primitive, *builder.block.args)
    for slot, result in enumerate(results):
        builder.emit(Output(slot), builder.reshard(result, type_of(result).settled()))
    arguments = tuple(Argument("input", f"operand{index}") for index in range(len(types)))
    func = FuncOp.of("op", ProgramInfo(mesh, arguments), builder.block)
    Runner().run(func, StageOptions(fuse=False), "decompose-reshards")
    func.verify()
    device = operands[0].device if operands else torch.device("cpu")
    simulation = Simulation(write_host_program(func), mesh, device)
    return simulation.forward(operands, types, [type_of(result).settled() for result in results])


def run_whole(primitive: Primitive, types: Sequence[TensorType], operands: Sequence[Tensor]) -> list[Tensor]:
    """The results of the same op on one device."""
    if primitive.declared is not None:
        primitive = primitive.declaring(primitive.declared.whole)
    return run_primitive(primitive, [tensor.whole for tensor in types], operands, Mesh())[0]
