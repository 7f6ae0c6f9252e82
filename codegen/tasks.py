"""Writes a pipeline as a function for each task, and a table from which `runtime/step/stages.py` runs them.

    task(rt, sizes, microbatch, given) -> kept

What passes between tasks is numbered: the arguments first, then values and the sizes that the step binds.
"""

import re
import zlib
from collections.abc import Hashable, Iterable, Sequence
from typing import cast

from xdsl.ir import Operation

from ..dialects.analysis.merges import is_absorbed, merged, tensors_read
from ..dialects.analysis.tasks import Channel, TaskBody
from ..dialects.func import FuncOp
from ..dialects.ops import Op, Value, primitive_of, type_of
from ..dialects.primitives import AssumedGradient, Grad, JoinMicrobatches, Output, Receive, Send
from ..dialects.program_info import EQUAL, NEAR, Pipelining
from ..sharding.mesh import MICROBATCH
from .collective_calls import cut_text, microbatch_text
from .functions import OpWriter
from .kernel_calls import expected_launches
from .program import HostProgram, Sent
from .spelling import torch_dtype

_IMPORT = "from shardwright.runtime.step import stages"
_ASSUMED = "assumed"


class TaskWriter(OpWriter):
    def __init__(self, func: FuncOp) -> None:
        super().__init__(func)
        self.preamble.append(_IMPORT)
        self._tasks, self._pipelining = func.tasks(), cast(Pipelining, func.info.pipelining)
        self._numbers: dict[Hashable, int] = {value: index for index, value in enumerate(func.block.args)}
        self._repeated: set[int] = set()
        self._in_forward = 0
        self._binders = {name: self._tasks.of[op] for op in func.ops() for name in op.primitive.bound_symbols}
        # Each function's name, parameters and lines. The symbols are known only once all are written.
        self._functions: list[tuple[str, str, list[str], list[str]]] = []
        marker = func.phases()[1]
        self._incoming = list(marker.results) if marker else []
        self.value_names.update({value: self.namer.fresh("grad_output") for value in self._incoming})
        self._ops = [[op for op in task.ops if not is_absorbed(op)] for task in self._tasks.bodies]
        self._reads = [self._read_by(ops) for ops in self._ops]
        sent = (value for channel in self._tasks.channels.values() for value in channel.send.operands)
        self._passed = {*sent, *(value for reads in self._reads for value in reads)}

    def _read_by(self, ops: Sequence[Operation]) -> list[Value]:
        """What a task is given. That includes what it receives."""
        made = {x for op in ops for x in op.results if not isinstance(primitive_of(x), Receive)}
        computing = (op for op in ops if not (isinstance(op, Op) and op.primitive.sends_operands))
        return list(dict.fromkeys(x for op in computing for x in tensors_read(op) if x not in made))

    def _numbered(self, items: Iterable[Hashable]) -> list[int]:
        numbers = []
        for item in items:
            numbers.append(number := self._numbers.setdefault(item, len(self._numbers)))
            binder = self._binders.get(item) if isinstance(item, str) else None
            if (binder and binder.repeats) or (isinstance(item, Value) and self._tasks.is_repeated(item)):
                self._repeated.add(number)
        return numbers

    def write(self, op: Operation) -> None:
        primitive = op.primitive if isinstance(op, Op) else None
        if isinstance(primitive, JoinMicrobatches):
            self._write_join(cast(Op, op), primitive)
        elif isinstance(primitive, AssumedGradient):
            tensor = primitive.type
            self.assign(
                op, f"{_ASSUMED}.to({torch_dtype(tensor.dtype)}, copy=True).view({self.shape(tensor.shape)})"
            )
        else:
            super().write(op)

    def _write_join(self, op: Op, join: JoinMicrobatches) -> None:
        total = self.name_result(op.results[0], op)
        if call := merged(op):
            expression = f"add_product({total}, {self.names(call.reads)}{'.t()' * (call.form == 'linear')})"
        elif join.reduction:
            details = f"{join.reduction!r}, {torch_dtype(join.dtype)}"
            expression = f"reduce({total}, {self.name(op.operands[0])}, {details})"
        else:
            details = f"{cut_text(self, join.source, MICROBATCH)}, {microbatch_text(self)}"
            expression = f"collect({total}, {self.name(op.operands[0])}, {details})"
        self.assign_to(total, op, f"stages.{expression}")

    def _define(self, wish: str, body: list[str], given: dict[Hashable, str], own: Iterable[str] = ()) -> str:
        """Add a function. Returns its name and the numbers of its inputs, as arguments for the table."""
        words = set(re.findall(r"\w+", " ".join(body))) if self._binders else set()
        given = given | {
            x: self.symbols[x] for x in self._binders.keys() - set(own) if self.symbols[x] in words
        }
        given = dict(sorted(given.items(), key=lambda item: item[1]))
        name, microbatch = self.namer.fresh(wish), self.size(self.mesh.rank_symbol(MICROBATCH))
        opening = [f"{', '.join(given.values())}, = given", "given.clear()"] if given else []
        self._functions.append((name, f"rt, sizes, {microbatch}, given", opening, body))
        return f"{name}, {self._numbered(given)}"

    def _task(self, task: TaskBody) -> str:
        """Write a task's function, and return its row of the table."""
        ops, primitives = self._ops[task.number], [op.primitive for op in task.ops if isinstance(op, Op)]
        received = [x for number in task.receives for x in self._tasks.channels[number].receive.results]
        for value in received:
            self.name_result(value, cast(Op, value.owner))
        computing = [
            op for op in ops if not (isinstance(op, Op) and isinstance(op.primitive, Send | Receive))
        ]
        totals = [x for op in computing for x in op.results if isinstance(primitive_of(x), JoinMicrobatches)]
        kept = [x for op in computing for x in op.results if x in self._passed or x in totals]
        self.unbound_at_top = bound = {name for primitive in primitives for name in primitive.bound_symbols}
        before = len(self.outputs), len(self.gradients), len(self.collectives)
        body = self.body(computing, kept)
        results: dict[Hashable, str] = {value: self.name(value) for value in kept}
        results |= {name: self.symbols[name] for name in sorted(bound)}
        results |= {(Output, slot): name for slot, name in [*self.outputs.items()][before[0] :]}
        results |= {(Grad, index): name for index, name in [*self.gradients.items()][before[1] :]}
        given: dict[Hashable, str] = {
            value: self.name(value) for value in (*self._reads[task.number], *totals)
        }
        given |= (
            {(AssumedGradient,): _ASSUMED} if any(isinstance(p, AssumedGradient) for p in primitives) else {}
        )
        wish = f"{'all' if task.stage is None else f'stage{task.stage}'}_{task.work}"
        function = self._define(wish, [*body, f"return [{', '.join(results.values())}]"], given, bound)
        axes = sorted({axis for sent in self.collectives[before[2] :] for axis in sent.axes})
        return (
            f"stages.TaskCode({function}, {self._numbered(results)}, {task.receives}, {task.sends}, {axes})"
        )

    def _message(self, number: int, channel: Channel) -> str:
        self.start_function()
        self.unbound_at_top, values = set(), channel.send.operands
        forms = ", ".join(
            f"({self.shape(type_of(x).shape)}, {torch_dtype(type_of(x).dtype)})" for x in values
        )
        function = self._define(f"channel{number}", [*self.size_lines, f"return [{forms}]"], {})
        ends = f"{self._numbered(values)}, {self._numbered(channel.receive.results)}"
        is_spare = all(
            x.has_one_use() and self.buffers.of(x) == {x} and x.owner is not self.func.block for x in values
        )
        ranks = [*channel.receiver.ranks]
        return f"stages.MessageCode({function}, {ends}, {channel.source}, {ranks}, {is_spare})"

    def _absent(self, phase: int) -> str:
        """Write what ranks return in place of an output or a gradient. Returns the table's row."""
        self.start_function()
        self.unbound_at_top, results = set(), dict[Hashable, str]()
        homes = {
            argument.name: (index, argument.home) for index, argument in enumerate(self.func.info.arguments)
        }
        rank = self.size(self.mesh.rank_symbol(self._pipelining.axis))
        for op, task in self._tasks.of.items():
            if (
                task.phase == phase
                and len(task.ranks) == 1
                and isinstance(op, Op)
                and op.primitive.returns_operand
            ):
                tensor, primitive = type_of(op.operands[0]), op.primitive
                shape = self.shape((0, *tensor.shape[1:]))
                text = f"torch.empty({shape}, dtype={torch_dtype(tensor.dtype)}, device=device)"
                if isinstance(primitive, Grad) and op.operands[0] in self.held_back:
                    text = f"rt.accumulated({primitive.of!r}, {text})"
                key = (
                    (Grad, homes[primitive.of][0])
                    if isinstance(primitive, Grad)
                    else (Output, cast(Output, primitive).slot)
                )
                results[key] = f"... if {rank} == {task.ranks[0]} else {text}"
        lines = "".join(f"        {text},\n" for text in results.values())
        function = self._define(f"elsewhere{phase}", [*self.size_lines, f"return [\n{lines}    ]"], {})
        return f"stages.TaskCode({function}, {self._numbered(results)}, [], [], [])"

    def _phase_collectives(self, phase: int, sent: Sequence[Sent]) -> tuple[Sent, ...]:
        """The phase's collectives, and what else ranks must have in common if they are to meet in them."""
        pipelining, info = self._pipelining, self.func.info
        orders = f"{zlib.crc32(repr((pipelining.orders, self._tasks.microbatches)).encode())}"
        shared = [Sent((pipelining.axis,), "send", (), orders, ())]
        if info.expert_axis and any(step.kind.endswith("_tokens") for step in sent):
            work = pipelining.schedule, self._tasks.microbatches, self._repeated_exchanges(phase)
            shared.append(Sent((info.expert_axis,), "count_tokens", (), repr(work), ()))
        if phase and pipelining.assumes in (NEAR, EQUAL):
            shared += [
                Sent((axis,), "all_reduce", (), pipelining.assumes, ()) for axis in self._repeating_axes()
            ]
        return *sent, *shared

    def _repeated_exchanges(self, phase: int) -> list[list[object]]:
        """For each rank, the order of the tasks in which it trades tokens."""
        trading = [
            task
            for task in self._tasks.bodies
            if any(isinstance(x, Op) and x.primitive.moves_tokens for x in task.ops)
        ]
        places = {str(task.number): index for index, task in enumerate(trading)}
        return [
            [places[step] for step in order[phase].split() if step in places]
            for order in self._pipelining.orders
        ]

    def _repeating_axes(self) -> list[str]:
        """The axes along which all ranks must do the call again, if one has assumed the wrong gradient."""
        used = {axis for sent in self.collectives[: self._in_forward] for axis in sent.axes}
        axes, local = self.mesh.real_axes, self.func.info.local_axes
        return [axis for axis in axes if self.mesh.size(axis) > 1 and (axis in used or axis not in local)]

    def program(self) -> HostProgram:
        tasks, pipelining = self._tasks, self._pipelining
        rows = [self._task(task) for task in tasks.bodies if not task.phase]
        slots, self._in_forward = tuple(sorted(self.outputs)), len(self.collectives)
        rows += [self._task(task) for task in tasks.bodies if task.phase]
        messages = [
            f"{number}: {self._message(number, channel)}" for number, channel in tasks.channels.items()
        ]
        later_slots, is_checked = tuple(self.outputs)[len(slots) :], pipelining.assumes in (NEAR, EQUAL)
        fields = {
            "axis": repr(pipelining.axis),
            "microbatches": tasks.microbatches,
            "tasks": "[" + "".join(f"\n        {row}," for row in rows) + "\n    ]",
            "messages": "{" + "".join(f"\n        {row}," for row in messages) + "\n    }",
            "elsewhere": f"[{self._absent(0)}, {self._absent(1)}]",
            "orders": pipelining.orders,
            "incoming": self._numbered(self._incoming),
            "outputs": [self._numbered((Output, slot) for slot in side) for side in (slots, later_slots)],
            "gradients": self._numbered((Grad, index) for index in self.gradients),
            "assumed": f"stages.Assumed({self._numbered([(AssumedGradient,)])[0]}, "
            f"{pipelining.assumes == NEAR}, {self._repeating_axes()})"
            if is_checked
            else None,
            "repeated": sorted(self._repeated),
        }
        symbols = self.given_symbols
        table, expecting = expected_launches(self, symbols)
        functions = [
            self.function(f"{name}({parameters})", opening, body, symbols)
            for name, parameters, opening, body in self._functions
        ]
        functions.append(
            "pipeline = stages.StagedStep(\n" + "".join(f"    {k}={v},\n" for k, v in fields.items()) + ")\n"
        )
        functions.append(
            self.function(
                "forward(rt, sizes, args)", expecting, ["return pipeline.forward(rt, sizes, args)"], ()
            )
        )
        if self._incoming:
            body = ["return pipeline.backward(rt, sizes, saved, grads)"]
            functions.append(self.function("backward(rt, sizes, saved, grads)", [], body, ()))
        later = (
            x
            for task in tasks.bodies
            if task.phase
            for op in self._ops[task.number]
            for x in tensors_read(op)
        )
        held = frozenset[Value]().union(*map(self.buffers.of, later))
        sent = self.collectives[: self._in_forward], self.collectives[self._in_forward :]
        return HostProgram(
            source=self.source([*table, *functions]),
            kernels=self.kernels.sources,
            collectives=(self._phase_collectives(0, sent[0]), self._phase_collectives(1, sent[1])),
            symbols=symbols,
            forward_slots=slots,
            backward_slots=later_slots,
            gradients=tuple(self.gradients),
            overwritten=None,
            saved_arguments=tuple(
                value.index for value in self.func.block.args if value in held or is_checked
            ),
            saved_slots=tuple(slot for slot in slots if self.output_buffers[slot] & held),
            pipeline_axis=pipelining.axis,
        )
