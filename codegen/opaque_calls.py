"""The Python expression for an op that was imported as it is."""

import keyword
from typing import Any

from ..dialects.literals import PortRef
from ..dialects.ops import Op, types_of
from ..dialects.primitives import Opaque
from .spelling import may_be_zero
from .writer import LineWriter


def _operand(w: LineWriter, op: Op, port: int) -> str:
    p, name = op.primitive, w.name(op.operands[port])
    assert isinstance(p, Opaque)
    order = p.orders[port] if port < len(p.orders) else None
    if order is not None and len(order):
        name = f"{name}.contiguous()" if list(order) == sorted(order) else f"ops.dense({name}, {order})"
    return f"ops.Written({name})" if port in p.mutates else name


def _argument(w: LineWriter, value: object, op: Op) -> str:
    match value:
        case tuple():
            return f"[{', '.join(_argument(w, item, op) for item in value)}]"
        case PortRef(port, None):
            return _operand(w, op, port)
        case PortRef(port, int(dim)):
            return w.size(types_of([*op.operands, *op.results])[port].shape[dim])
    return w.literal(value)


def opaque_call(w: LineWriter, op: Op, p: Opaque) -> str:
    arguments = [_argument(w, argument, op) for argument in p.arguments]
    for name, value in p.keywords:
        text = _argument(w, value, op)
        arguments.append(f"**{{{name!r}: {text}}}" if keyword.iskeyword(name) else f"{name}={text}")
    target = w.operator(p.target)
    if p.stream is not None:
        target = f"ops.seeded({target}, {w.name(op.operands[-1])}, {p.stream})"
    call = f"{target}({', '.join(arguments)})"
    if p.picks is not None or len(op.results) > 1:
        call = f"ops.call({', '.join([target, str(p.picks), *arguments])})"
    elif op.results:
        call = f"ops.only({call})" if not p.target.startswith("aten.") or p.aliases or not p.factors else call
    # Many kernels refuse an empty shard, which has nothing to contribute anyway.
    is_split = p.factors and any(tensor.layout for tensor in types_of(op.operands))
    sizes = (
        dict.fromkeys(f"({w.size(size)})" for size in _split_sizes(p) if may_be_zero(size))
        if is_split
        else {}
    )
    if not sizes or not op.results:
        return call
    zeros = [w.filled(tensor.shape, tensor.dtype, "0") for tensor in types_of(op.results)]
    empty = f"[{', '.join(zeros)}]" if p.picks is not None or len(zeros) > 1 else zeros[0]
    return f"{call} if {' and '.join(sizes)} else {empty}"


def _split_sizes(p: Opaque) -> list[Any]:
    rule: Any = p.rule(p.operands, p.results)
    return [
        size for labels, t in zip(rule.labels, p.operands) for label, size in zip(labels, t.shape) if label
    ]
