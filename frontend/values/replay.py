"""Computes values before the graph, by running a slice of the trace on the real tensors.

Each line runs once when it is written, which gives tracing the value, and then in each call's guard.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ... import patches
from ... import torch_internals as internals
from .. import schemas
from ..python.guards import same_value
from ..python.source import FunctionWriter, tuple_text
from ..symbolic import Symbols
from ..trace import WRITE_VIEW, AtenCall, Traced, aten
from .sources import Sources, ancestry

_KEEP_ORDER = (aten.squeeze, aten.unsqueeze)


def _with_view_written(base: torch.Tensor, new: torch.Tensor, view: Callable[..., Any], index: int) -> Any:
    base = base.clone(memory_format=torch.contiguous_format)
    schemas.flattened(view(base))[index].copy_(new)
    return base


def _filled(source: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    result = torch.empty(shape, dtype=dtype, device=device)
    if not isinstance(source, torch.Tensor):
        return result.fill_(source)
    return result.copy_(source.reshape(source.shape[max(0, source.dim() - result.dim()) :]))


class Replay(FunctionWriter):
    """Writes the function that computes what a capture read. `input_of` gives an input's index and tensor."""

    def __init__(
        self, symbols: Symbols, sources: Sources, input_of: Callable[[Traced], tuple[int, torch.Tensor]]
    ) -> None:
        super().__init__()
        self._symbols, self._sources, self._input_of = symbols, sources, input_of
        self._names: dict[Traced, str] = {}
        self._by_number: dict[int, str] = {}
        self._lists: dict[str, str] = {}
        self._defined_at: dict[Any, int] = {}
        self._tensors: dict[int, torch.Tensor] = {}
        self._scope: dict[str, Any] = {"tensors": self._tensors}
        # The caller's generator as the draws so far have left it, and the calls that made them.
        self.generator_state = torch.get_rng_state()
        self.draws: list[AtenCall] = []

    @contextmanager
    def _computing(self) -> Iterator[None]:
        self._scope.update({self._symbols.name(s): value for s, value in self._symbols.hints.items()})
        self._scope.update(self._namespace)
        with (
            patches.profile_hook(None),
            internals.real_tensors(),
            internals.without_autocast(),
            torch.no_grad(),
        ):
            yield

    def value(self, expression: str) -> Any:
        """What an expression gives in the call that is being traced."""
        with self._computing():
            return eval(expression, self._scope)

    def assign(self, expression: str) -> str:
        value = self.value(expression)
        self._scope[name := self.variable(expression)] = value
        return name

    def name(self, value: Traced) -> str:
        """The variable that holds a tensor, which is computed now if it has not been."""
        for part in ancestry(value, self._names):
            if (number := self._sources.number(part)) not in self._by_number:
                self._compute(part.call) if part.call else self._load(part)
            self._names[part] = self._by_number[number]
        return self._names[value]

    def bind(self, value: Traced, expression: str) -> None:
        self._names[value] = self._by_number[self._sources.number(value)] = self.variable(expression)
        self._scope[self._names[value]] = self.value(expression)

    def _load(self, value: Traced) -> None:
        index, tensor = self._input_of(value)
        with self._computing():
            ones = torch.ones((), dtype=tensor.dtype, device="cpu")
            self._tensors[index] = ones.expand(tensor.shape) if tensor.is_meta else tensor
        is_same = (tensor.dtype, tensor.device) == (value.dtype, value.device)
        cast = "" if is_same else f".to({self.constant(value.device)}, {self.constant(value.dtype)})"
        self.bind(value, f"tensors[{index}]{cast}")

    def _compute(self, call: AtenCall) -> None:
        for value, expression in zip(call.results, self.results(call)):
            if value is not None:
                self.bind(value, expression)

    def results(self, call: AtenCall) -> list[str]:
        """Run a call, and give an expression for each of its results."""
        arguments = [self._text(argument) for argument in call.arguments]
        if call.op is WRITE_VIEW:
            return [self.assign(self._write_view(call, *arguments[:2]))]
        if call.op in internals.RESHAPES:
            # An operand need not have the strides that it had in eager.
            return [self.assign(f"{arguments[0]}.reshape({arguments[1]})")]
        if call.op in (aten.copy.default, aten.fill.Scalar) and (like := call.results[0]):
            options = self._text([like.shape, like.dtype, like.device])
            return [self.assign(f"{self.constant(_filled)}({arguments[1]}, *{options})")]
        copies = []
        for index in schemas.written_indices(call.op, call.arguments):
            if isinstance(call.arguments[index], Traced):
                arguments[index] = self.assign(f"{arguments[index]}.clone()")
                copies.append(arguments[index])
        text = self._call_text(call, arguments)
        returned = self._draw(call, text) if call.stream is not None else self.assign(text)
        if isinstance(results := self._scope[returned], torch.Tensor):
            return [returned, *copies]
        flat = self.assign(f"{self.constant(schemas.flattened)}({returned})")
        return [*(f"{flat}[{index}]" for index in range(len(schemas.flattened(results)))), *copies]

    def _draw(self, call: AtenCall, text: str) -> str:
        with self._computing():
            tracing = torch.get_rng_state()
            torch.set_rng_state(self.generator_state)
            try:
                name = self.assign(text)
                self.generator_state = torch.get_rng_state()
            finally:
                torch.set_rng_state(tracing)
        self.draws.append(call)
        return name

    def _call_text(self, call: AtenCall, arguments: list[str]) -> str:
        parts = [
            f"{spec.name}={text}" if spec.kwarg_only else text
            for spec, text, argument in zip(internals.schema(call.op).arguments, arguments, call.arguments)
            if argument is not schemas.DEFAULT
        ]
        return f"{self.constant(call.op)}({', '.join(parts)})"

    def _write_view(self, call: AtenCall, base: str, new: str) -> str:
        view, index = call.arguments[2:]
        if view.op in internals.RESHAPES or view.op.overloadpacket in _KEEP_ORDER:
            return f"{new}.reshape({base}.shape)"
        take = self._call_text(view, ["base", *map(self._text, view.arguments[1:])])
        return f"{self.constant(_with_view_written)}({base}, {new}, lambda base: {take}, {index})"

    def _text(self, argument: Any) -> str:
        if isinstance(argument, Traced):
            return self.name(argument)
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(self._text, argument))}]"
        if isinstance(argument, torch.SymInt):
            return self._symbols.python(argument)
        return "None" if isinstance(argument, AtenCall) else self.constant(argument)

    def number(self, value: Traced) -> tuple[str, str]:
        """An expression for a tensor's one element, and the variable that it is or is a part of.

        The elements of `tolist` come from the device in one piece.
        """
        path = ""
        while (call := value.call) and call.op is aten.unbind.int and call.arguments[1] == 0:
            value, path = call.arguments[0], f"[{call.results.index(value)}]{path}"
        name = self.name(value)
        if not path:
            return (item := self.assign(f"{name}.item()")), item
        if name not in self._lists:
            self._lists[name] = self.assign(f"{name}.tolist()")
        return self._lists[name] + path + "[0]" * (len(value.shape) - path.count("[")), self._lists[name]

    def require(self, expression: str, value: object) -> None:
        if isinstance(value, int):
            self.lines.append(f"if {expression} != {value!r}: return None")
        else:
            same = f"{self.constant(same_value)}({expression}, {self.constant(value)})"
            self.lines.append(f"if not {same}: return None")

    def define(self, symbol: Any, expression: str) -> None:
        self.lines.append(f"{self._symbols.name(symbol)} = {expression}")
        self._defined_at[symbol] = len(self.lines)

    def finish(self, precomputed: dict[int, Traced]) -> Callable[..., tuple[int, ...] | None]:
        """A function of a call's tensors and sizes. It fills in the `precomputed` tensors, by their index,
        and returns all sizes, or None if a value is not as tracing assumed."""
        stores = [f"tensors[{index}] = {self.name(value)}" for index, value in precomputed.items()]
        # Each assumption is tested as early as it can be, since later lines may rely on it.
        tests: dict[int, list[str]] = {}
        for condition, symbols in self._symbols.value_assumptions():
            place = max(self._defined_at.get(symbol, 0) for symbol in symbols)
            tests.setdefault(place, []).append(f"if not ({condition}): return None")
        body = [text for count, line in enumerate(self.lines, 1) for text in (line, *tests.get(count, ()))]
        sizes = tuple_text([self._symbols.name(symbol) for symbol in self._symbols.sources])
        return self.build("values", "tensors, sizes", [f"{sizes} = sizes", *body, *stores, f"return {sizes}"])
