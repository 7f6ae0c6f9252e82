"""The tasks of a function that has been cut into a pipeline's stages, and what each needs of the others."""

from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.ir import Block, BlockArgument, Operation

from ...sharding.mesh import MICROBATCH
from ..nodes import ops_in
from ..ops import LocatedOp, Op, Value, primitive_of
from ..primitives import Backward, Grad, JoinMicrobatches, Output, Receive, Send, Task
from ..primitives.stages import ONCE
from ..program_info import Pipelining, ProgramInfo
from .bindings import mentioned_symbols


@dataclass(eq=False)
class TaskBody:
    """The ops from an `sw.task` to the next. It runs on the `ranks`, in the call or in backward.

    `needs` has the earlier tasks that it reads from, each with whether it needs all their micro-batches.
    """

    number: int
    marker: Op
    work: str
    stage: int | None
    ranks: range
    phase: int
    # Where its ops begin in the block.
    position: int
    ops: list[Operation] = field(default_factory=list[Operation])
    needs: dict[int, bool] = field(default_factory=dict[int, bool])
    sends: list[int] = field(default_factory=list[int])
    receives: list[int] = field(default_factory=list[int])

    @property
    def repeats(self) -> bool:
        return self.work != ONCE

    def __str__(self) -> str:
        return f"task {self.number} ({self.work}{'' if self.stage is None else f' of stage {self.stage}'})"


class Channel(NamedTuple):
    send: Op
    receive: Op
    sender: TaskBody
    receiver: TaskBody

    @property
    def source(self) -> int:
        return self.sender.ranks[0]

    @property
    def targets(self) -> list[int]:
        return [rank for rank in self.receiver.ranks if rank != self.source]


class Tasks:
    """A function's `bodies` and its `channels` by number. Fails unless each value is where it is read."""

    def __init__(self, block: Block, info: ProgramInfo, pipelining: Pipelining) -> None:
        self._info, self._stages = info, pipelining.stages
        self.ranks, self.microbatches = info.mesh.size(pipelining.axis), info.mesh.size(MICROBATCH)
        self.bodies: list[TaskBody] = []
        self.channels: dict[int, Channel] = {}
        self.of: dict[Operation, TaskBody] = {}
        self._binders: dict[str, TaskBody] = {}
        self._sent: dict[int, Op] = {}
        self._homes = {argument.name: argument.home for argument in info.arguments}
        phase = 0
        for position, op in enumerate(ops_in(block)):
            assert isinstance(op, LocatedOp)
            primitive = op.primitive if isinstance(op, Op) else None
            if isinstance(op, Op) and isinstance(primitive, Task):
                self._begin(op, primitive, phase, position + 1)
            elif not self.bodies or self.bodies[-1].phase != phase:
                op.fail("it belongs to no task.\n  Begin the function, and its backward, with an sw.task.")
            elif isinstance(primitive, Backward):
                phase = 1
            else:
                self._add(op, self.bodies[-1])
        for send in self._sent.values():
            send.fail("nothing receives from its channel")

    def is_repeated(self, value: Value) -> bool:
        """Whether each micro-batch has its own."""
        task = self.of.get(value.owner)  # pyright: ignore[reportArgumentType]
        return task is not None and task.repeats and not isinstance(primitive_of(value), JoinMicrobatches)

    def _begin(self, op: Op, task: Task, phase: int, position: int) -> None:
        ranks = range(self.ranks)
        if task.stage is not None:
            if not 0 <= task.stage < len(self._stages) or self._stages[task.stage].rank not in ranks:
                op.fail(f"the pipeline has no stage {task.stage} on one of its {self.ranks} ranks")
            ranks = ranks[self._stages[task.stage].rank :][:1]
        self.bodies.append(TaskBody(len(self.bodies), op, task.work, task.stage, ranks, phase, position))

    def _need(self, op: LocatedOp, task: TaskBody, maker: TaskBody, is_repeated: bool) -> None:
        if len(maker.ranks) == 1 and maker.ranks != task.ranks:
            op.fail(f"it reads what {maker} made on another rank.\n  Send and receive that.")
        if is_repeated and not task.repeats:
            op.fail(f"it runs once, and reads what {maker} makes for each micro-batch.\n  Join those.")
        if maker is not task:
            task.needs[maker.number] = task.needs.get(maker.number, False) or not is_repeated
        elif task.repeats and not is_repeated:
            op.fail("it reads a join before all micro-batches have run.\n  Move it to a later task.")

    def _require_home(self, op: LocatedOp, task: TaskBody, home: int | None, what: str) -> None:
        if [*task.ranks] != ([*range(self.ranks)] if home is None else [home]):
            op.fail(f"{what} belongs on {'all ranks' if home is None else f'rank {home}'}, unlike {task}")

    def _add(self, op: LocatedOp, task: TaskBody) -> None:
        task.ops.append(op)
        self.of[op] = task
        for value in op.operands:
            if isinstance(value, BlockArgument):
                if (argument := self._info.arguments[value.index]).home is not None:
                    self._require_home(op, task, argument.home, repr(argument.name))
            elif maker := self.of.get(value.owner):  # pyright: ignore[reportArgumentType]
                self._need(op, task, maker, self.is_repeated(value))
        for name in mentioned_symbols(op) if self._binders else ():
            if binder := self._binders.get(name):
                self._need(op, task, binder, binder.repeats)
        if isinstance(op, Op):
            self._binders.update(dict.fromkeys(op.primitive.bound_symbols, task))
            self._add_special(op, task)

    def _add_special(self, op: Op, task: TaskBody) -> None:
        match op.primitive:
            case Output(home=home) if not task.repeats:
                self._require_home(op, task, home, "the output")
            case Grad(name) if not task.repeats:
                self._require_home(op, task, self._homes.get(name), f"the gradient of {name!r}")
            case Output() | Grad():
                op.fail("it would return one micro-batch.\n  Move it to a task that runs once.")
            case JoinMicrobatches() if not task.repeats:
                op.fail("its task runs once, and so has no micro-batches")
            case Send(channel):
                if channel in self._sent or channel in self.channels or len(task.ranks) > 1:
                    op.fail("a channel has one send, in a task of one stage")
                self._sent[channel] = op
                task.sends.append(channel)
            case Receive(channel):
                self._receive(op, task, channel)

    def _receive(self, op: Op, task: TaskBody, number: int) -> None:
        if (send := self._sent.pop(number, None)) is None:
            op.fail("its channel needs one send above it, and no other receive")
        channel = self.channels[number] = Channel(send, op, self.of[send], task)
        if [value.type for value in send.operands] != [value.type for value in op.results]:
            op.fail("its results must have the types that are sent")
        sender = channel.sender
        if sender.phase != task.phase or sender.repeats != task.repeats or not channel.targets:
            op.fail(f"it must run as often as {channel.sender}, in the same phase, on another rank")
        first = self.bodies[0]
        for name in mentioned_symbols(op) & self._binders.keys():
            if self._binders[name] is not first or first.repeats or first.stage is not None:
                op.fail(
                    f"a tensor whose size {name} depends on values cannot go to another rank of a pipeline.\n"
                    '  Keep its shape with a mask, or do not return it, as with outputs="loss".'
                )
        task.receives.append(number)
