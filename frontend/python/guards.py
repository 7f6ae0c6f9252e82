"""The function that decides whether a captured program still holds, and fetches its inputs."""

import enum
import fractions
import numbers
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from ... import torch_internals as internals
from ..symbolic import Symbols
from .source import FunctionWriter, inlined, joined_exits, tuple_text

# The tensors, the symbols' values and the objects that the effects need; or None if a guard fails.
Match: TypeAlias = tuple[list[torch.Tensor], tuple[int, ...], tuple[Any, ...]]
Guard: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Match | None]

UNIQUE = (type(None), bool, torch.dtype, torch.layout, torch.memory_format, enum.Enum, type(Ellipsis))
BY_VALUE = (int, float, complex, str, bytes, range, slice, frozenset, torch.device, torch.Size)
BY_VALUE += (fractions.Fraction, pathlib.PurePath)


def same_value(left: object, right: object) -> bool:
    """Whether two values are the same. Unlike with `==`, 1 is not True, 0.0 is not -0.0, and NaN is NaN."""
    if type(left) is not type(right):
        return False
    return repr(left) == repr(right) if isinstance(left, float | complex) else left == right


def autocast_state() -> tuple[tuple[bool, torch.dtype], ...]:
    if not internals.any_autocast_enabled():
        return ()
    return tuple(
        (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")
    )


class GuardWriter(FunctionWriter):
    """Writes a `Guard`, one condition at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[str] = []
        self.objects: list[str] = []
        self._late: list[str] = []
        self._attributes: list[tuple[Any, str]] = []
        self._classes: list[tuple[Mapping[str, object], set[str]]] = []
        self._unchanged: dict[tuple[Callable[..., object], tuple[object, ...]], None] = {}
        # Which lines compare numbers or shapes.
        self._numeric: set[int] = set()

    def require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return None")

    def require_last(self, condition: str) -> None:
        """Require a condition on symbols, which are read once all else is known to hold."""
        self._late.append(condition)

    def require_unchanged(self, read: Callable[..., object], *args: object) -> None:
        """Require that `read(*args)` gives what it does after the capture, when all is as it was before."""
        self._unchanged[read, args] = None

    def require_unreplaced(self, owner: Any, name: str) -> None:
        """Require a library's attribute to stay what it is after the capture, which may have filled it in."""
        self._attributes.append((owner, name))

    def require_no_additions(self, contents: Mapping[str, object], names: set[str]) -> None:
        """Require that a class gains none of `names`, which may grow until the capture ends."""
        self._classes.append((contents, names))

    def switches(self) -> list[tuple[Callable[..., object], tuple[object, ...]]]:
        """The functions, with their arguments, whose results must stay as they are."""
        return list(self._unchanged)

    def library_names(self) -> list[tuple[Any, str]]:
        """The libraries' attributes, with their owners, that must not be replaced."""
        return list(self._attributes)

    def _write_unchanged(self) -> None:
        for owner, name in self._attributes:
            if (value := getattr(owner, name, None)) is not None and value is getattr(owner, name):
                self.require_identity(f"{self.constant(owner)}.{name}", value)
        for contents, names in self._classes:
            absent = frozenset(name for name in names.difference(contents) if not name.startswith("__"))
            source = self.constant(contents)
            self.require(f"len({source}) == {len(contents)} or {self.constant(absent)}.isdisjoint({source})")
        for read, args in self._unchanged:
            try:
                value = read(*args)
            except (TypeError, RuntimeError):  # It was no switch, but a function of some operand.
                continue
            if isinstance(value, (*UNIQUE, *BY_VALUE, list, dict)):
                call = f"{self.constant(read)}({', '.join(map(self.constant, args))})"
                self.require(f"{call} == {self.constant(value)}")

    def require_identity(self, source: str, value: object) -> None:
        if source != self.constant(value):
            self.lines.append(f"if {source} is not {self.constant(value)}: return None")

    def require_empty(self, source: str) -> None:
        self.lines.append(f"if {source}: return None")

    def require_value(self, source: str, value: object) -> None:
        boxed = self.constant((value,))
        if isinstance(value, numbers.Number | torch.Size):
            self._numeric.add(len(self.lines))
        self.require(f"{source} is {boxed}[0] or {self.constant(same_value)}({source}, {boxed}[0])")

    def require_modes(self) -> None:
        self.require_identity(f"{self.constant(torch.is_grad_enabled)}()", torch.is_grad_enabled())
        self.require_identity(f"{self.constant(torch.get_default_dtype)}()", torch.get_default_dtype())
        if state := autocast_state():
            self.require(f"{self.constant(autocast_state)}() == {self.constant(state)}")
        else:
            self.require(f"not {self.constant(internals.any_autocast_enabled)}()")
        if modes := internals.function_modes():
            self.require(f"{self.constant(internals.function_modes)}() == {self.constant(modes)}")
        else:
            self.require(f"not {self.constant(internals.has_function_mode)}()")

    def require_tensor(
        self, source: str, tensor: torch.Tensor, geometry: Sequence[list[Any]], symbols: Symbols
    ) -> None:
        constant = self.constant
        self.require(
            f"type({source}) is {constant(type(tensor))} and {source}.dtype is {constant(tensor.dtype)}"
            f" and {source}.requires_grad is {tensor.requires_grad} and "
            + (f"{source}.is_cpu" if tensor.is_cpu else f"{source}.device == {constant(tensor.device)}")
        )
        shape, strides = (tuple_text([symbols.python(size) for size in sizes]) for sizes in geometry)
        is_static = all(type(size) is int for size in geometry[0])
        if not is_static:
            self.require(f"{source}.dim() == {tensor.dim()}")
        condition = f"{source}.stride() == {strides}"
        if tensor.is_contiguous() and 1 in tensor.shape:
            # The stride of a dimension of size 1 means nothing, and differs with how it was made.
            condition = f"{source}.is_contiguous()"
        if is_static:
            self._numeric.add(len(self.lines))
        (self.require if is_static else self.require_last)(f"{source}.shape == {shape} and {condition}")

    def require_distributed_parameter(self, source: str, parameter: torch.Tensor) -> None:
        """Guard all but its layout, which may still be inferred: whoever changes layouts watches those."""
        self.require(
            f"{source} is {self.constant(parameter)} and {source}.dtype is {self.constant(parameter.dtype)}"
            f" and {source}.requires_grad is {parameter.requires_grad} and {source}.is_meta is "
            f"{parameter.is_meta}"
        )

    def object(self, source: str) -> str:
        """How the effects refer to the object that the guard finds at `source`."""
        if source not in self.objects:
            self.objects.append(source)
        return f"objects[{self.objects.index(source)}]"

    def finish(self, symbols: Symbols) -> Guard:
        self._write_unchanged()
        names = [symbols.name(symbol) for symbol in symbols.sources]
        self.lines += [f"{name} = {source}" for name, source in zip(names, symbols.sources.values())]
        for condition in (*symbols.assumptions(), *self._late):
            self.require(condition)
        result = f"return [{', '.join(self.tensors)}], {tuple_text(names)}, {tuple_text(self.objects)}"
        return self._function([*self.lines, result])

    def finish_loosely(self) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        """A guard that ignores numbers and shapes, so that ranks with their own sizes get one answer."""
        self._write_unchanged()
        lines = [line for index, line in enumerate(self.lines) if index not in self._numeric]
        return self._function([*lines, "return True"])

    def _function(self, lines: list[str]) -> Guard:
        handler = ["except (LookupError, AttributeError, ValueError, ArithmeticError):", "    return None"]
        return self.build(
            "guard",
            "args, kwargs",
            ["try:", *(f"    {line}" for line in joined_exits(inlined(lines))), *handler],
        )
