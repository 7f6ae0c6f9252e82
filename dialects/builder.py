"""Appends ops to a block. No caller gives a result type: each comes from inference."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import LocationAttr, UnknownLoc
from xdsl.ir import Attribute, Block, Operation

from ..sharding.dtypes import DTYPES
from ..sharding.mesh import Mesh
from ..sharding.sizes import Expr, Shape, Size
from ..sharding.tensor_type import TensorType
from .attributes import PrimitiveAttr, piece_attr, tensor_attr
from .func import FuncOp
from .literals import Scalar
from .nodes import append_op, erase_unused, unused_ops
from .ops import Op, Value, global_type_of, op_class, type_of, types_of
from .pieces import inherit_global_type, piece_types
from .primitive import Primitive, infer_types
from .primitives import Broadcast, Cast, Constant, Iota, Pointwise, Reduce, Reshape, Reshard, Transpose

Number = bool | int | float | Expr


class _OpForm(NamedTuple):
    """What a primitive makes of operands of some types. It keeps those alive, since their ids are its key."""

    cls: type[Op]
    primitive: Primitive
    # All such ops share it, so it is replaced and never changed.
    properties: dict[str, Attribute]
    results: Sequence[Attribute]
    given: list[Attribute]


class Builder:
    """Builds a block. With `is_local` that is in a partitioned function, and global types are tracked."""

    def __init__(self, mesh: Mesh, argument_types: Iterable[TensorType] = (), is_local: bool = False) -> None:
        self.mesh, self.is_local = mesh, is_local
        self.begin(argument_types)
        self.location: LocationAttr = UnknownLoc()
        self._forms: dict[tuple[object, ...], _OpForm] = {}

    def begin(self, argument_types: Iterable[TensorType]) -> Sequence[Value]:
        """Start a new block, and give its arguments."""
        self.block = Block(arg_types=[tensor_attr(tensor) for tensor in argument_types])
        return self.block.args

    def _type_like(self, tensor: TensorType, model: Value | None) -> Attribute:
        if model is None or not self.is_local:
            return tensor_attr(tensor)
        return model.type if type_of(model) == tensor else piece_attr(tensor, global_type_of(model))

    def add_argument(self, tensor: TensorType, like: Value | None = None) -> Value:
        """A new last argument, which is a piece of the same global tensor as `like`."""
        return self.block.insert_arg(self._type_like(tensor, like), len(self.block.args))

    def emit(self, primitive: Primitive, *operands: Value, like: Sequence[Value] = ()) -> Sequence[Value]:
        """The results of a new op. If it is a copy of another, `like` are that one's."""
        key = primitive, len(operands), *[id(value._type) for value in (*operands, *like)]
        if (form := self._forms.get(key)) is None:
            form = self._forms[key] = self._infer(primitive, operands, like)
        cls, primitive, properties, types, _ = form
        op = append_op(self.block, cls, operands, types)
        op.properties, op.primitive, op.location = properties, primitive, self.location
        return op.results

    def _infer(self, primitive: Primitive, operands: tuple[Value, ...], like: Sequence[Value]) -> _OpForm:
        results = infer_types(primitive, types_of(operands), self.mesh)
        if not self.is_local:
            types = [tensor_attr(tensor) for tensor in results]
        elif like:
            types = list(map(self._type_like, results, like))
        else:
            types = piece_types(primitive, operands, results)
        given = [value.type for value in (*operands, *like)]
        return _OpForm(
            op_class(primitive.name), primitive, {"primitive": PrimitiveAttr(primitive)}, types, given
        )

    def one(self, primitive: Primitive, *operands: Value) -> Value:
        return self.emit(primitive, *operands)[0]

    def constant(self, value: Number, dtype: str, shape: Shape = ()) -> Value:
        if not isinstance(value, Expr):
            value = {"bool": bool, "int": int}.get(DTYPES[dtype].kind, float)(value)
        literal = Scalar.of(value) if isinstance(value, bool | float) else value
        return self.one(Constant(TensorType(dtype, shape), literal))

    def iota(self, size: Size) -> Value:
        return self.one(Iota(TensorType("i64", (size,))))

    def apply(self, function: str, *operands: Value | Number) -> Value:
        """A pointwise function. Python numbers take the type of the last tensor operand."""
        dtype = next(type_of(operand).dtype for operand in operands[::-1] if isinstance(operand, Value))
        values = [item if isinstance(item, Value) else self.constant(item, dtype) for item in operands]
        return self.one(Pointwise(function), *values)

    def cast(self, value: Value, dtype: str) -> Value:
        return value if type_of(value).dtype == dtype else self.one(Cast(dtype), value)

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        return value if type_of(value).shape == tuple(shape) else self.one(Reshape(tuple(shape)), value)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        return value if list(order) == sorted(order) else self.one(Transpose(tuple(order)), value)

    def broadcast(self, value: Value, shape: Sequence[Size]) -> Value:
        tensor = type_of(value)
        if tensor.shape == tuple(shape):
            return value
        return self.one(Broadcast(tensor._replace(shape=tuple(shape))), value)

    def reduce(self, kind: str, value: Value, dims: Iterable[int]) -> Value:
        dims = tuple(sorted(dim for dim in set(dims) if type_of(value).shape[dim] != 1))
        return self.one(Reduce(kind, dims), value) if dims else value

    def reshard(self, value: Value, to: TensorType) -> Value:
        return value if type_of(value) == to else self.one(Reshard(to), value)


class Rewriter(Builder):
    """Builds a function's next body from its present one, so that every type is inferred anew."""

    def __init__(
        self, func: FuncOp, argument_types: Iterable[TensorType] | None = None, partitions: bool = False
    ) -> None:
        super().__init__(func.mesh, is_local=bool(func.mesh.axes) and (partitions or func.info.partitioned))
        self.func = func
        self.values: dict[Value, Value] = {}
        old_arguments = func.block.args
        tensors = argument_types or types_of(old_arguments)
        self.block = Block(arg_types=map(self._type_like, tensors, old_arguments))
        for old, new in zip(old_arguments, self.block.args):
            self.values[old] = new
            new.name_hint = old.name_hint

    def operands(self, op: Operation) -> list[Value]:
        """The new operands of `op`. What is built next takes its location."""
        self.location = op.location
        return [*map(self.values.__getitem__, op.operands)]

    def bind(self, op: Operation, results: Sequence[Value]) -> None:
        """Let `results` stand for those of `op` from now on."""
        for old, new in zip(op.results, results, strict=True):
            self.values[old] = new
            if new._type is not old._type and self.is_local:
                inherit_global_type(old, new, self.mesh)

    def copy(self, op: Op) -> None:
        self.bind(op, self.emit(op.primitive, *self.operands(op), like=op.results))

    def finish(self) -> None:
        self.func.replace_body(self.block)
        remove_dead_ops(self.block)


def remove_dead_ops(block: Block) -> None:
    for op in unused_ops(block):
        if not (isinstance(op, Op) and op.primitive.has_effect):
            erase_unused(op)
