"""One capture's way through the passes, to source text."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ... import patches
from ...codegen.host import write_host_program
from ...codegen.program import HostProgram
from ...dialects.loops import output_ops
from ...dialects.ops import type_of, types_of
from ...dialects.primitives import Output
from ...dialects.program_info import Argument, Given, Pin
from ...errors import ShardingError, UnsupportedError
from ...frontend.capture import Capture
from ...frontend.importer import import_capture
from ...passes import progress
from ...passes.history import PassHistory, Snapshot
from ...passes.pipeline import Pipeline
from ...passes.propagate.relayout import underlying
from ...passes.stages import Schedule
from ...runtime.comm.communicator import mesh_of
from ...runtime.tensors.dtensors import layout_of, type_with
from ...runtime.tensors.parameters import ParameterTracker
from ...runtime.tensors.whole import is_derived
from ...sharding.placement import VARYING, at_home
from ...sharding.tensor_type import TensorType
from ..ranks.decisions import Decisions
from ..settings import Settings
from .dump import Dump, dump_folder
from .options import pipeline_for
from .pins import Choice
from .planning import resolved


@contextmanager
def compiling() -> Iterator[None]:
    """Show a compile's progress, and pause the garbage collector, which would double its time."""
    with patches.paused_gc(), progress.shown():
        yield


def assumed_slots(capture: Capture) -> tuple[int, ...]:
    """The outputs that probably get gradients: the scalar ones if there are any, and otherwise all."""
    slots = sorted(capture.trace.incoming)
    returned = [slot for slot in slots if capture.outputs[slot].use == "returned"] or slots
    return tuple([slot for slot in returned if not capture.trace.outputs[slot].shape] or returned)


class Compilation:
    """A capture on its way through the pipeline. It imports and plans on construction.

    `choices` is keyed by the ids of the module's own parameters.
    """

    def __init__(
        self,
        capture: Capture,
        slots: Sequence[int],
        settings: Settings,
        choices: Mapping[int, Choice],
        decisions: Decisions | None = None,
    ) -> None:
        self.decisions = decisions or Decisions()
        self.capture, self.slots, self.settings = capture, tuple(slots), settings
        uses = ("held", "returned") if capture.target.outputs == "sharded" else ("held",)
        self.free = [slot for slot, output in enumerate(capture.outputs) if output.use in uses]
        # The caller wraps a free output by sizes that it knows before the step.
        shapes, is_late = [output.shape for output in capture.trace.outputs], capture.symbols.is_late_number
        self.free = [slot for slot in self.free if not any(map(is_late, shapes[slot]))]
        self.func, self.inputs = import_capture(capture, settings.mesh, slots, self.free)
        self.examples = [None if index is None else capture.inputs[index].example for index in self.inputs]
        self._history = PassHistory()
        self._dump: Dump | None = None
        self._plan(choices)

    @property
    def stages(self) -> dict[str, Snapshot]:
        return self._history.stages

    @property
    def pipeline(self) -> Pipeline:
        """The pipeline, with the planner's answer in it once there is one."""
        return pipeline_for(resolved(self.settings, self.decisions), self.device)

    def _plan(self, choices: Mapping[int, Choice]) -> None:
        arguments = tuple(
            self._as_held(type_of(value), argument, example, choices)
            for (value, argument), example in zip(self.func.arguments, self.examples)
        )
        self.func.info = replace(self.func.info, arguments=arguments)
        if folder := dump_folder():
            self._dump = Dump(folder, Snapshot(self.func.info, self.func.block))
        is_debugged = self.settings.debug or self._dump is not None
        self._history = PassHistory(self._dump and self._dump.write_stage, verifies_stages=is_debugged)
        pipeline = self.pipeline
        self._history.run(self.func, pipeline.options, "import", "import")
        self._history.verify(self.func)
        pipeline.plan(self.func, self._history, self.decisions)
        # Under mixed precision they rest in other types than the graph computes in.
        self.argument_types = tuple(
            self._at_home(tensor if x is None else tensor._replace(dtype=type_with(x).dtype), argument.home)
            for tensor, argument, x in zip(
                types_of(self.func.block.args), self.func.info.arguments, self.examples
            )
        )
        self.output_types = {
            slot: self._at_home(type_of(op.operands[0]), cast(Output, op.primitive).home)
            for slot, op in output_ops(self.func).items()
        }
        self._refuse_diverging_writes()

    @property
    def device(self) -> torch.device:
        """Where the step computes. Other tensors, such as CPU scalars beside a GPU, are moved there."""
        trace = self.capture.trace
        devices = [tensor.device for tensor in (*trace.inputs, *trace.outputs)]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def _at_home(self, tensor: TensorType, home: int | None) -> TensorType:
        axis = self.func.info.pipeline_axis
        return tensor if axis is None or home is None else tensor.placed(axis, at_home(home))

    def _as_held(
        self, tensor: TensorType, argument: Argument, example: Tensor | None, choices: Mapping[int, Choice]
    ) -> Argument:
        """The argument as the caller holds it. Inside the graph, a home is no part of its type."""
        if (given := self._given(tensor, argument, example, choices)) is None or not given.type.home:
            return replace(argument, given=given)
        ((axis, placement),) = given.type.home
        if axis != self.settings.info.pipeline_axis:
            raise ShardingError(
                f"{argument.name!r} is {given.type}, but this plan has no pipeline along {axis!r}.\n"
                "  Compile the outermost module with the mesh, or pass its full_tensor()."
            )
        return replace(argument, given=replace(given, type=given.type.with_home(())), home=placement.home)

    def _given(
        self, tensor: TensorType, argument: Argument, example: Tensor | None, choices: Mapping[int, Choice]
    ) -> Given | None:
        """How the caller holds an argument of this type, unless there is nothing to say."""
        if example is None:
            return None
        held = tensor._replace(dtype=type_with(example).dtype)
        if (choice := choices.get(id(example))) is not None:
            given = Given(
                held._replace(layout=choice.layout), tuple(pin for _, pin in sorted(choice.pins.items()))
            )
        elif isinstance(example, DTensor) and not is_derived(example):
            info = self.settings.info
            fixed = (
                (*info.layout_axes, *filter(None, [info.pipeline_axis])) if argument.role == "param" else ()
            )
            given = Given(self._type_of_distributed(held, example, argument), tuple(map(Pin, fixed)))
        elif argument.role == "param" and example in ParameterTracker.replacements:
            raise ShardingError(
                f"{argument.name!r} is a parameter that was replaced when its module was sharded.\n"
                "  Read it from the module each time, and keep no reference from before."
            )
        else:
            given = Given(held, shared=argument.role == "param")
        return None if given == Given(tensor) else given

    def _type_of_distributed(self, tensor: TensorType, example: DTensor, argument: Argument) -> TensorType:
        mesh, theirs, planned = self.settings.mesh, mesh_of(example.device_mesh), self.settings.info
        tensor = tensor._replace(layout=layout_of(example) or ())
        fits = set(zip(theirs.axes, theirs.sizes)) <= set(zip(mesh.axes, mesh.sizes))
        if not fits or (argument.role == "param" and planned.at_rest(tensor) != tensor):
            raise ShardingError(
                f"{argument.name!r} is a DTensor {tensor} on the mesh {theirs}, which does not fit this "
                f"plan on the mesh {mesh}.\n"
                "  Compile the outermost module with the mesh, or pass its full_tensor()."
            )
        return (planned.in_use(tensor) if argument.role == "param" else tensor).canonical(mesh)

    def _refuse_diverging_writes(self) -> None:
        for slot, op in output_ops(self.func).items():
            written = self.capture.outputs[slot].input
            varies = (
                written is not None and VARYING in dict(type_of(underlying(op.operands[0])).layout).values()
            )
            if written is not None and varies and self.capture.inputs[written].role == "param":
                raise UnsupportedError(
                    f"forward writes to the parameter {self.capture.inputs[written].name!r} from a rank's "
                    f"own batch, so the ranks would disagree about it.\n  At {op.origin}\n"
                    '  Use batch="global", or a buffer.'
                )

    def settled_choices(self, settings: Settings, choices: Mapping[int, Choice]) -> dict[int, Choice]:
        """The choices for the parameters that the graph uses, now settled along every axis."""
        info = settings.info
        return {
            id(example): Choice.settled(info.in_use(tensor).layout, info)
            for example, tensor in zip(self.examples, self.argument_types)
            if id(example) in choices
        }

    def schedule(self) -> Schedule:
        """Lower only as far as it takes to settle the schedule."""
        return self.pipeline.settled(self.func, self._history, self.decisions).schedule

    def lower(self) -> HostProgram:
        self.pipeline.lower(self.func, self._history, self.decisions)
        self._history.run_stage("final", [], self.func)
        self._history.verify(self.func)
        host = write_host_program(self.func)
        if self._dump:
            self._dump.write_program(host.source, self._history.passes)
        return host
