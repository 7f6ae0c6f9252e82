"""Writes the function that rebuilds a call's result from the graph's outputs, and replays its writes."""

import functools
import logging
import random
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch import nn

from ... import torch_internals as internals
from ...dialects.attributes import Origin
from ...sharding.sizes import to_python
from ..errors import refusal
from ..origins import is_library
from ..output_graph import output_graph
from ..trace import Traced
from ..tracer import Alias, TracedMemory, Tracer
from ..values.rows import whole_of_rows
from ..values.texts import Field, Texts, shown
from .guards import BY_VALUE, UNIQUE
from .kinds import native_base
from .numbers import PLAIN_TYPES
from .snapshots import ITEMS, MISSING, SLOTS, Entries, Items, refill, slot_names
from .source import FunctionWriter, tuple_text
from .state import PythonState, is_plain_container

# A mode like "loss", for a caller who has not asked for that, and whose loss may have dimensions of size 1.
SINGLE_NUMBERS = "single numbers"
# From the graph's outputs, the symbols' values and the guard's objects.
Effects: TypeAlias = Callable[[Any, tuple[int, ...], tuple[Any, ...]], Any]


class OutputSlot(NamedTuple):
    """An output of the graph. It is "returned", kept in a module or a container as "state", "held" by
    some other object, or is the new value of an input that was "written"."""

    tensor: torch.Tensor
    use: str
    input: int | None = None


class LateValues(NamedTuple):
    """What it takes to return numbers that exist only at run time, and the texts that show them."""

    tensor_of: Callable[[Any], Traced]
    texts: Texts
    fake_of: Callable[[Traced], torch.Tensor]


_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, logging.Logger)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from dict.values(value)
    elif isinstance(value, list | tuple | set | deque) and whole_of_rows(value) is None:
        yield from value
    elif isinstance(value, types.FunctionType):
        yield from (SLOTS.get(cell, "cell_contents") for cell in value.__closure__ or ())
    elif isinstance(value, types.MethodType):
        yield value.__self__
    elif isinstance(value, weakref.ref):
        yield value()
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    if not isinstance(value, type | types.ModuleType):
        yield from getattr(value, "__dict__", {}).values()
        yield from (SLOTS.get(value, name) for name in slot_names(value))


def reachable(value: object, known: Container[int]) -> Iterator[Any]:
    """The value and all that it holds, without looking inside tensors or the objects whose id is `known`."""
    seen, queue = {}, [value]
    while queue:
        if id(part := queue.pop()) not in seen:
            seen[id(part)] = part
            yield part
            if id(part) not in known and not isinstance(part, _LEAVES):
                queue += _parts(part)


def _rows(tensor: torch.Tensor) -> list[torch.Tensor]:
    """`list(tensor)`. The rows are taken after the step, so autograd cannot see what they fed."""
    rows = list(tensor)
    for row in rows if tensor.requires_grad else ():
        vars(row)["feeds_compiled_outputs"] = True
    return rows


class EffectWriter(FunctionWriter):
    """Writes the `Effects` of a forward or a backward.

    `outputs` is the mode that `compile` was given. `where` is blamed for what cannot be replayed.
    """

    def __init__(
        self,
        state: PythonState,
        tracer: Tracer,
        slots: list[OutputSlot],
        outputs: str,
        where: Origin,
        late: LateValues,
    ) -> None:
        super().__init__()
        self.state, self.tracer, self.slots, self.mode, self.where = state, tracer, slots, outputs, where
        self._late, self._drops = late, outputs in ("loss", SINGLE_NUMBERS)
        self._built: dict[int, tuple[object, str]] = {}
        self._pending: list[tuple[str, torch.Tensor, str]] = []
        self._names = {name: name for name in map(state.symbols.name, state.symbols.sources)}

    def _tensors_in(self, value: object) -> list[torch.Tensor]:
        return [part for part in reachable(value, self.state.known) if isinstance(part, torch.Tensor)]

    def expression(self, value: Any, use: str) -> str:
        """Code that makes `value` again, with real tensors."""
        if self._drops and use == "returned" and self._is_dropped(value):
            return "None"
        if self.state.symbols.is_late_number(value):
            output = self._output(self._late.tensor_of(value))
            return f"(None if {output} is None else {output}.item())"
        if type(value) is str and len(parts := self._late.texts.parts(value)) > 1:
            return f"''.join([{', '.join(map(self._text, parts))}])"
        if isinstance(value, torch.SymInt):
            return to_python(self.state.symbols.size(value), self._names)
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return self.constant(float(value) if isinstance(value, torch.SymFloat) else bool(value))
        if isinstance(value, torch.Size | slice):
            parts = value if isinstance(value, torch.Size) else (value.start, value.stop, value.step)
            text = tuple_text([self.expression(part, use) for part in parts])
            return f"torch.Size({text})" if isinstance(value, torch.Size) else f"slice{text}"
        if isinstance(value, UNIQUE + BY_VALUE):
            if isinstance(value, str) and "FakeTensor(" in value:
                cause = (
                    "a tensor is formatted as text, and its values are not known when the step is compiled."
                )
                raise refusal(cause, self.where, "Pass the tensor itself, or format it outside the module.")
            return self.constant(value)
        if id(value) in self.state.known:
            return self.state.guards.object(self.state.known[id(value)][1])
        if id(value) not in self._built:
            self._built[id(value)] = value, self._new(value, use)
        return self._built[id(value)][1]

    def _output(self, value: Traced) -> str:
        """Code that reads a new output. One that backward did not get to make is None."""
        self.slots.append(OutputSlot(self._late.fake_of(value), "state"))
        return f"outputs[{len(self.slots) - 1}]"

    def _text(self, part: str | Field) -> str:
        if isinstance(part, Field):
            return f"{self.constant(shown)}({self._output(part.value)}, {self.constant(part.spec)})"
        return self.expression(part, "state")

    def _is_dropped(self, value: object) -> bool:
        if isinstance(value, torch.Tensor):
            is_single = all(type(size) is int and size == 1 for size in value.shape)
            return not is_single if self.mode == SINGLE_NUMBERS else value.dim() > 0
        tensors = [] if is_plain_container(value) else self._tensors_in(value)
        return bool(tensors) and all(map(self._is_dropped, tensors))

    def _new(self, value: Any, use: str) -> str:
        if isinstance(value, torch.Tensor):
            if isinstance(value, nn.Parameter):
                cause = "a parameter is made during forward."
                raise refusal(
                    cause, self.where, "Make it in __init__, or call the module once before compiling."
                )
            self._pending.append((name := f"t{len(self._pending)}", value, use))
            self._built[id(value)] = value, name
            for key in sorted(vars(value).keys() & self.state.tensor_attributes.get(id(value), (0, ()))[1]):
                self._add(f"setattr({name}, {key!r}, {{}})", vars(value)[key], use)
            return name
        if (whole := whole_of_rows(value)) is not None:
            if self._drops and use == "returned":
                return self.variable(f"[None] * ({self.expression(whole.size(0), use)})")
            return self.variable(f"{self.constant(_rows)}({self.expression(whole, 'state')})")
        if isinstance(value, tuple):
            items = tuple_text([self.expression(item, use) for item in value])
            rebuild = f"{self.constant(internals.rebuilt_tuple)}({self.constant(type(value))}, {items})"
            return self.variable(items if type(value) is tuple else rebuild)
        if type(value) is weakref.ref and value.__callback__ is None and id(value()) in self.state.known:
            # As a recurrent layer keeps of its weights.
            return self.variable(f"{self.constant(weakref.ref)}({self.expression(value(), use)})")
        has_state = hasattr(value, "__dict__") or slot_names(value)
        is_code = isinstance(
            value, type | types.ModuleType | types.FunctionType | types.MethodType | nn.Module
        )
        holds_tensors = bool(self._tensors_in(value))
        if is_plain_container(value) and not is_code:
            return self._new_object(value, use)
        is_plain = has_state and (native_base(type(value)) in (object, types.SimpleNamespace))
        if is_plain and not is_code and (holds_tensors or not is_library(type(value).__module__)):
            return self._new_object(value, use if self._drops and use == "returned" else "held")
        if holds_tensors or isinstance(value, Iterator | random.Random):
            cause = f"a {type(value).__name__} made during forward outlives it, and cannot be made again."
            raise refusal(cause, self.where, "Return tensors in tuples, lists, dicts or plain objects.")
        return self.constant(value)

    def _new_object(self, value: Any, use: str) -> str:
        bases = (OrderedDict, defaultdict, dict, list, set, deque, types.SimpleNamespace, object)
        base = self.constant(next(base for base in bases if isinstance(value, base)))
        name = self.variable(f"{base}.__new__({self.constant(PLAIN_TYPES.get(type(value), type(value)))})")
        self._built[id(value)] = value, name
        if isinstance(value, defaultdict):
            self.lines.append(f"{name}.default_factory = {self.expression(value.default_factory, use)}")
        if isinstance(value, deque):
            self.lines.append(f"{base}.__init__({name}, (), {value.maxlen})")
        for key, item in value.items() if isinstance(value, dict) else ():
            self._add(f"{base}.__setitem__({name}, {self.expression(key, use)}, {{}})", item, use)
        if isinstance(value, list | set | deque):
            self._add(f"{self.constant(refill)}({name}, {{}})", tuple(value), use)
        for key, item in getattr(value, "__dict__", {}).items():
            self._add(f"{name}.__dict__[{self.constant((key,))}[0]] = {{}}", item, use)
        for key in slot_names(value):
            if (item := SLOTS.get(value, key)) is not MISSING:
                self._add(f"object.__setattr__({name}, {key!r}, {{}})", item, use)
        return name

    def _add(self, statement: str, value: object, use: str) -> None:
        before, _, after = statement.rpartition("{}")
        expression = self.expression(value, use)
        self.lines.append(before + expression + after)

    def replay_writes(self, writes_before: dict[TracedMemory, int]) -> None:
        """Replay the writes to containers, and to inputs written more often than `writes_before` says."""
        for memory in self.tracer.input_memories:
            if memory.writes > writes_before.get(memory, 0):
                self.slots.append(OutputSlot(memory.root, "written", memory.input))
        for snapshot in list(self.state.snapshots.values()):
            use = "held" if id(snapshot.target) in self.state.held else "state"
            if isinstance(snapshot, Entries):
                self._replay_entries(snapshot, use)
            else:
                self._replay_items(snapshot, use)
            snapshot.settle()

    def _replay_entries(self, entries: Entries, use: str) -> None:
        for key, value in entries.changes():
            if type(value) is int and key in entries.paths:
                self.state.symbols.history.counters.add(entries.paths[key])
            target = self.state.guards.object(entries.source)
            put = f"{self.constant(entries.accessor.put)}({target}, {self.expression(key, use)}, {{}})"
            if entries.accessor is ITEMS and not entries.whole and isinstance(value, types.ModuleType):
                entries.original[key] = value  # A lazy import, which may as well stay done.
            elif value is MISSING:
                self.lines.append(put.removesuffix("{})") + f"{self.constant(MISSING)})")
            else:
                self._add(put, value, use)

    def _replay_items(self, items: Items, use: str) -> None:
        if change := items.change():
            appended, values = change
            target = self.state.guards.object(items.source)
            statement = f"{target}.extend({{}})" if appended else f"{self.constant(refill)}({target}, {{}})"
            self._add(statement, tuple(values), use)

    def replay_calls(self) -> None:
        """Replay what the program printed and logged."""
        for function, values, options in self.state.deferred_calls:
            keywords = "".join(f", {key}={self.expression(item, 'state')}" for key, item in options.items())
            self.lines.append(f"{self.constant(function)}(*{self.expression(values, 'state')}{keywords})")
        self.state.deferred_calls.clear()

    def replay_freezing(self) -> None:
        """Replay `requires_grad_(False)` on inputs. Its opposite comes too late to get them a gradient."""
        origins = self.state.requires_grad_origins
        while origins:
            key, origin = origins.popitem()
            real, place = self.state.real_tensors[key]
            wanted = cast(torch.Tensor, self.state.known[key][0]).requires_grad
            if wanted and not real.requires_grad and torch.is_grad_enabled():
                cause = f"forward makes {place.path!r} require a gradient."
                raise refusal(
                    cause, origin, "Call requires_grad_() before the module, or on a detached copy."
                )
            if wanted != real.requires_grad:
                self.lines.append(f"{self.state.guards.object(place.source)}.requires_grad_({wanted})")

    def replay_seeding(self) -> None:
        """Leave the generator as it is now, for a program that called `torch.manual_seed`."""
        self.lines.append(f"torch.manual_seed({torch.initial_seed()})")
        self.lines.append(f"torch.set_rng_state({self.constant(torch.get_rng_state())})")

    def _bind_tensors(self, is_plain: Callable[[int], bool]) -> list[str]:
        """The lines that name the tensors.

        Outputs that share memory in eager are views of one output, or of an input, here too.
        """
        sharing: dict[TracedMemory, list[Alias]] = defaultdict(list)
        for _, tensor, use in self._pending:
            if use == "state" or (use == "returned" and self.mode != "sharded"):
                sharing[self.tracer.alias(tensor).memory].append(self.tracer.alias(tensor))
        lines, bases, views = [], {}, []
        for name, tensor, use in self._pending:
            alias = self.tracer.alias(tensor)
            memory = alias.memory
            of_input = memory.input is not None and is_plain(memory.input)
            is_shared = alias in sharing[memory] and (of_input or len(sharing[memory]) > 1)
            if not is_shared or (tensor.requires_grad and not memory.root.requires_grad):
                self.slots.append(OutputSlot(tensor, use))
                lines.append(f"{name} = outputs[{len(self.slots) - 1}]")
                continue
            if memory not in bases and of_input:
                bases[memory] = self.state.guards.object(self.state.guards.tensors[memory.input or 0])
            elif memory not in bases:
                self.slots.append(OutputSlot(memory.root, "state"))
                bases[memory] = f"outputs[{len(self.slots) - 1}]"
            lines.append(f"{name} = {self._view(bases[memory], alias)}")
            if alias.views and tensor.requires_grad:
                views.append(name)
        tensors = {
            index: tensor for index, (_, tensor, _) in enumerate(self._pending) if tensor.requires_grad
        }
        feeding = [self._pending[index][0] for index in output_graph(tensors).feeding] if views else []
        # Such a view is taken after the step, so autograd cannot see what it fed. Hooks on it are refused.
        return lines + [f"{name}.feeds_compiled_outputs = True" for name in views if name in feeding]

    def _view(self, base: str, alias: Alias) -> str:
        if alias.memory.root.requires_grad and not alias.tensor.requires_grad:
            base += ".detach()"
        for call, index in alias.views:
            names = [argument.name for argument in internals.schema(call.op).arguments[1:]]
            values = [tuple(item) if isinstance(item, list) else item for item in call.arguments[1:]]
            texts = [
                tuple_text([self.expression(part, "state") for part in item])
                if isinstance(item, tuple)
                else self.expression(item, "state")
                for item in values
            ]
            if call.op is torch.ops.aten.as_strided.default:
                texts[-1] += f" + {base}.storage_offset()"
            base = (
                f"{self.constant(call.op)}({base}{''.join(f', {n}={text}' for n, text in zip(names, texts))})"
            )
            base += f"[{index}]" if "List" in str(internals.schema(call.op).returns[0].type) else ""
        return base

    def finish(self, result: str, is_plain: Callable[[int], bool]) -> Effects:
        sizes = [f"{tuple_text(list(self._names))} = sizes[:{len(self._names)}]"] if self._names else []
        lines = [*sizes, *self._bind_tensors(is_plain), *self.lines, f"return {result}"]
        return self.build("effects", "outputs, sizes, objects", lines)
