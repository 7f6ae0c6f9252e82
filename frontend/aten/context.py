"""What a handler has to work with, and the table of handlers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from ...dialects.attributes import Origin
from ...dialects.builder import Builder
from ...dialects.ops import Value, type_of
from ...errors import IRError
from ...sharding.dtypes import DTYPES
from ...sharding.mesh import Mesh
from ...sharding.sizes import Shape, Size, evaluate, symbols_of
from ...sharding.tensor_type import TensorType
from ..errors import refusal
from ..symbolic import Symbols
from ..trace import AtenCall, Traced

# Takes the context and the schema's arguments. None, or an IRError, sends the op the opaque way.
Handler: TypeAlias = Callable[..., Value | Sequence[Value] | None]
HANDLERS: dict[Any, Handler] = {}

_Handler = TypeVar("_Handler", bound=Handler)
_DTYPE_NAMES = {getattr(torch, dtype.torch_name): name for name, dtype in DTYPES.items()}


def imports(*ops: Any) -> Callable[[_Handler], _Handler]:
    """Each of `ops` is an overload, or a packet for all of its overloads."""

    def register(handler: _Handler) -> _Handler:
        HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _DTYPE_NAMES:
        raise refusal(
            f"tensors of type {dtype} cannot be compiled.", Origin(), "View them as an integer type."
        )
    return _DTYPE_NAMES[dtype]


def _hint(size: Any) -> int:
    return size.node.shape_env.hint_of(size) if isinstance(size, torch.SymInt) else size


def dense_order(tensor: Traced) -> tuple[int, ...] | None:
    """The dimensions from outermost to innermost in memory, unless there are gaps or overlaps."""
    sizes, strides = ([*map(_hint, values)] for values in (tensor.shape, tensor.strides))
    dims = range(len(sizes))
    for order in (dims, sorted(dims, key=lambda dim: (-strides[dim], sizes[dim] == 1))):
        step = 1
        for dim in reversed(order):
            if sizes[dim] != 1 and strides[dim] != step:
                break
            step *= sizes[dim]
        else:
            return tuple(order)
    return None


class Context(Builder):
    call: AtenCall
    seed: Value

    def __init__(self, mesh: Mesh, symbols: Symbols) -> None:
        super().__init__(mesh)
        self.symbols = symbols
        self.values: dict[Traced, Value] = {}
        # Gradients that autograd would not have computed.
        self.absent: set[Traced] = set()
        # What one handler leaves for another, by the call that it was made for.
        self.notes: dict[AtenCall, Any] = {}
        self._types: dict[object, tuple[TensorType, object]] = {}
        self._hints = symbols.typical
        self._late = set(map(symbols.name, symbols.late))

    def convert(self, call: AtenCall, arguments: list[object]) -> Sequence[Value]:
        raise NotImplementedError

    @property
    def result(self) -> TensorType:
        """The type that eager gave the call's first result."""
        return self.type_of(next(filter(None, self.call.results)))

    def type_of(self, tensor: Traced) -> TensorType:
        # Equal layers' values have the very same shapes.
        if (known := self._types.get(key := (id(tensor.shape), tensor.dtype))) is None:
            found = TensorType(dtype_name(tensor.dtype), tuple(map(self.symbols.size, tensor.shape)))
            known = self._types[key] = found, tensor.shape
        return known[0]

    def hint(self, size: Size) -> int:
        """Its value in the traced call. What tracing compared is guarded, and so holds for all calls."""
        return evaluate(size, self._hints.__getitem__)

    def require_guarded(self, *sizes: Size) -> None:
        """Send the op the opaque way if a size is late, so that no guard has compared it."""
        if self._late and not self._late.isdisjoint(name for size in sizes for name in symbols_of(size)):
            raise IRError("a size is known only at run time")

    def same_but_for_spelling(self, left: TensorType, right: TensorType) -> bool:
        """Symbolic sizes can be equal and still be written differently."""
        return left == right or (
            left.dtype == right.dtype and [*map(self.hint, left.shape)] == [*map(self.hint, right.shape)]
        )

    def value(self, tensor: Traced) -> Value:
        if tensor in self.absent:
            return self.constant(0, dtype_name(tensor.dtype), self.type_of(tensor).shape)
        return self.values[tensor]

    def lifted(self, argument: Any) -> Any:
        kind = type(argument)
        if kind is Traced:
            return self.value(argument)
        if kind is list or issubclass(kind, tuple):
            return [item if type(item) is int else self.lifted(item) for item in argument]
        return self.symbols.size(argument) if kind is torch.SymInt else argument

    def along(self, vector: Value, dim: int, rank: int) -> Value:
        """A vector, shaped to broadcast along `dim` of a tensor of this rank."""
        return self.reshape(vector, (type_of(vector).numel, *[1] * (rank - dim - 1)))

    def positions(self, shape: Shape, strides: Sequence[Size] | None = None, offset: Size = 0) -> Value:
        """Each element's place in memory, by default in row-major order."""
        total, step = self.constant(offset, "i64"), 1
        for dim in reversed(range(len(shape))):
            if shape[dim] != 1:
                term = self.apply("mul", self.iota(shape[dim]), step if strides is None else strides[dim])
                total = self.apply("add", self.along(term, dim, len(shape)), total)
            step = step * shape[dim]
        return self.broadcast(total, shape)


def wrapped(dim: int, value: Value) -> int:
    return dim % max(1, type_of(value).rank)
