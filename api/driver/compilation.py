"""One capture's way through the passes, to source text."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from ... import patches
from ...codegen.host import HostProgram, write_host_program
from ...dialects.func import FuncOp
from ...dialects.ops import VerifyError, type_of, types_of
from ...dialects.primitives import Output
from ...dialects.program_info import Argument, Pin, ProgramInfo
from ...dialects.sw import print_module
from ...errors import IRError, ShardingError, UnsupportedError
from ...frontend.capture import Capture
from ...frontend.importer import import_capture
from ...passes import progress
from ...passes.func_pass import FuncPass
from ...passes.pipeline import LowerPass
from ...passes.propagate.relayout import set_argument_types, underlying
from ...passes.simplify.attention import RecoverCausalPass
from ...passes.simplify.simplify import SimplifyPass
from ...runtime.comm.communicator import mesh_of
from ...runtime.tensors.dtensors import layout_of, type_with
from ...runtime.tensors.parameters import ParameterTracker
from ...sharding.placement import VARYING
from ...sharding.tensor_type import TensorType
from ...versions import triton_problem
from ..plans import FSDP
from ..precision import float8_passes, precision_passes
from ..ranks.decisions import Decisions
from ..recomputation import recompute_passes
from ..settings import Settings
from .dump import Dump, dump_folder
from .pins import Choice
from .planning import plan_passes, within_memory

logger = logging.getLogger("shardwright")


class Snapshot(NamedTuple):
    """A function after a pass. Passes build new bodies, so the old ones stay as they were."""

    info: ProgramInfo
    block: Block

    def module(self) -> ModuleOp:
        block = Block(arg_types=self.block.arg_types)
        values = dict(zip(self.block.args, block.args))
        block.add_ops([op.clone(values) for op in self.block.ops])  # pyright: ignore[reportArgumentType]
        return ModuleOp([FuncOp.of("step", self.info, block)])

    def text(self) -> str:
        return print_module(self.module())


@contextmanager
def without_collection() -> Iterator[None]:
    """Compiling makes many objects and frees few, so the garbage collector would double its time."""
    with patches.paused_gc(), progress.shown():
        yield


def assumed_slots(capture: Capture) -> tuple[int, ...]:
    """The outputs that probably get gradients: the scalar ones if there are any, and otherwise all."""
    slots = sorted(capture.trace.incoming)
    returned = [slot for slot in slots if capture.outputs[slot].use == "returned"] or slots
    return tuple([slot for slot in returned if not capture.trace.outputs[slot].shape] or returned)


class Compilation:
    """Imports and plans on construction. `choices` is keyed by the ids of the module's own parameters."""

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
        uses = ("held", "returned") if settings.outputs == "sharded" else ("held",)
        self.free = [slot for slot, output in enumerate(capture.outputs) if output.use in uses]
        self.func, self.inputs = import_capture(capture, settings.mesh, slots, self.free)
        self.examples = [None if index is None else capture.inputs[index].example for index in self.inputs]
        self.stages: dict[str, Snapshot] = {}
        self._history: list[tuple[str, Snapshot]] = []
        self._dump: Dump | None = None
        self._plan(choices)

    def _plan(self, choices: Mapping[int, Choice]) -> None:
        self._dump = Dump(folder) if (folder := dump_folder()) else None
        self._run("import", [SimplifyPass(), RecoverCausalPass()])
        self._verify()
        self._place_arguments(choices)
        self._run("plan", plan_passes(self.settings, self.decisions, self._lowering, self.examples))
        # Under mixed precision they rest in other types than the graph computes in.
        self.argument_types = tuple(
            tensor if example is None else tensor._replace(dtype=type_with(example).dtype)
            for tensor, example in zip(types_of(self.func.block.args), self.examples)
        )
        outputs = [(op.primitive, op) for op in self.func.ops() if isinstance(op.primitive, Output)]
        self.output_types = {primitive.slot: type_of(op.operands[0]) for primitive, op in outputs}
        self._refuse_diverging_writes()

    @property
    def device(self) -> torch.device:
        """Where the step computes. Other tensors, such as CPU scalars beside a GPU, are moved there."""
        trace = self.capture.trace
        devices = [tensor.device for tensor in (*trace.inputs, *trace.outputs)]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def _run(self, stage: str, passes: Sequence[FuncPass]) -> None:
        start = time.perf_counter()
        for rewrite in passes:
            progress.note(f"running {rewrite.name}")
            rewrite.run(self.func)
            self._history.append((rewrite.name, Snapshot(self.func.info, self.func.block)))
        self.stages[stage] = Snapshot(self.func.info, self.func.block)
        logger.debug("stage %s took %.3f s", stage, time.perf_counter() - start)
        if self._dump:
            self._dump.write(f"{stage}.mlir", self.stages[stage].text())

    def _verify(self) -> None:
        try:
            self.func.verify()
        except VerifyError:
            for name, snapshot in self._history:
                try:
                    snapshot.module().verify()
                except VerifyError as error:
                    raise IRError(
                        f"the pass {name} left invalid IR, which is a bug in Shardwright.\n  {error}"
                    ) from None
            raise

    def _place_arguments(self, choices: Mapping[int, Choice]) -> None:
        planned, types, arguments = self.settings.info, {}, []
        fixed = tuple(Pin(axis) for axis in planned.axes("tensor", "auto"))
        for (value, argument), example in zip(self.func.arguments, self.examples):
            tensor = type_of(value)
            if example is not None and id(example) in choices:
                choice = choices[id(example)]
                tensor = tensor._replace(layout=choice.layout)
                argument = replace(argument, pins=tuple(choice.pins[axis] for axis in sorted(choice.pins)))
            elif isinstance(example, DTensor):
                tensor = self._type_of_distributed(tensor, example, argument)
                argument = replace(argument, pins=fixed if argument.role == "param" else ())
            elif argument.role == "param":
                if example in ParameterTracker.replacements:
                    raise ShardingError(
                        f"{argument.name!r} is a parameter that was replaced when its module was sharded.\n"
                        "  Read it from the module each time, and keep no reference from before."
                    )
                argument = replace(argument, role="shared")
            types[argument.name] = tensor
            arguments.append(argument)
        info = replace(self.func.info, arguments=tuple(arguments))
        if any(tensor.layout for tensor in types.values()):
            set_argument_types(self.func, types, info)
        else:
            self.func.info = info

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
        for op in self.func.ops():
            written = (
                self.capture.outputs[op.primitive.slot].input if isinstance(op.primitive, Output) else None
            )
            varies = (
                written is not None and VARYING in dict(type_of(underlying(op.operands[0])).layout).values()
            )
            if written is not None and varies and self.capture.inputs[written].role == "param":
                raise UnsupportedError(
                    f"forward writes to the parameter {self.capture.inputs[written].name!r} from a rank's "
                    f"own batch, so the ranks would disagree about it.\n  At {op.origin}\n"
                    '  Use batch="global", or a buffer.'
                )

    def _lowering(self) -> LowerPass:
        plan, kernels = self.settings.plan, self.settings.kernels
        is_wanted = kernels == "triton" or (kernels == "auto" and self.device.type == "cuda")
        lowering = LowerPass(fuse=is_wanted and triton_problem() is None)
        if sizes := [size for entry in plan if (size := getattr(entry, "bucket_bytes", None)) is not None]:
            lowering = replace(lowering, bucket_bytes=int(min(*sizes, sys.maxsize)))
        return lowering

    @property
    def budgeted_settings(self) -> Settings:
        """FSDP keeps as many gathered parameters as the whole step's budget has room for."""
        memory = self.settings.memory
        plan = [
            replace(entry, memory=min(memory, entry.memory or memory))
            if isinstance(entry, FSDP) and memory is not None
            else entry
            for entry in self.settings.plan
        ]
        return replace(self.settings, plan=tuple(plan))

    def _run_if_any(self, stage: str, passes: Sequence[FuncPass]) -> None:
        if passes:
            self._run(stage, passes)

    def lower(self) -> HostProgram:
        func, settings, lowering = self.func, self.budgeted_settings, self._lowering()
        stages = list(lowering.stages())
        count = stages.index("partition") + 1
        for stage in stages[:count]:
            self._run(stage, lowering.stages()[stage])
            if stage == "propagate":
                self._run_if_any("float8", float8_passes(settings))
        self._run_if_any("precision", precision_passes(func, self.argument_types, settings))
        self._run_if_any("recompute", recompute_passes(func, lowering, settings, self.decisions))
        lowering = within_memory(lowering, func, settings, self.decisions)
        for stage in stages[count:]:
            self._run(stage, lowering.stages()[stage])
        self._run("final", [])
        self._verify()
        self._history.clear()
        host = write_host_program(func)
        if self._dump:
            self._dump.write("program.py", host.source)
        return host
