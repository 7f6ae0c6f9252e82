"""The host's lines for an `sw.kernel`: allocate its results, and launch it."""

from collections.abc import Iterable, Sequence

from ..dialects.kernel import KernelOp
from ..dialects.ops import Op, Value, producer, type_of
from ..sharding.sizes import Size, symbols_of, to_python
from ..sharding.tensor_type import TensorType
from .naming import comment
from .spelling import torch_dtype
from .writer import LineWriter

_EXPECTED_HEADER = "from shardwright.runtime.kernels.expected import ExpectedLaunches"


def _empty(w: LineWriter, tensor: TensorType) -> str:
    return f"torch.empty({w.shape(tensor.shape)}, dtype={torch_dtype(tensor.dtype)}, device=device)"


def _operand(w: LineWriter, op: KernelOp, port: int) -> str:
    value = op.operands[port]
    is_ready = port in op.info.strided or isinstance(value.owner, KernelOp) or not type_of(value).rank
    return w.name(value) if is_ready else f"{w.name(value)}.contiguous()"


def _maker(value: Value) -> Op:
    op = producer(value)
    is_passed_on = op.primitive.is_view and isinstance(op.operands[0].owner, Op)
    return _maker(op.operands[0]) if is_passed_on else op


def write_kernel_call(w: LineWriter, op: KernelOp) -> None:
    launches, partials = w.kernels.write(op)
    names = {
        "operand": [_operand(w, op, port) for port in range(len(op.operands))],
        "result": [w.name_result(value, _maker(inner)) for value, inner in zip(op.results, op.yielded)],
        "partials": [w.namer.fresh("partials") for _ in partials],
    }
    w.lines += [f"{name} = {_empty(w, type_of(value))}" for name, value in zip(names["result"], op.results)]
    w.lines += [f"{name} = {_empty(w, tensor)}" for name, tensor in zip(names["partials"], partials)]
    for name, tensors, spaces, sizes, streams, _ in launches:
        arguments = [f"[{', '.join(names[kind][index] for kind, index in tensors)}]"]
        arguments.append(f"({', '.join(w.shape(tuple(space)) for space in spaces)},)")
        numbers = [sizes, streams] if streams else [sizes] if sizes else []
        arguments += [w.shape(tuple(items)) for items in numbers]
        w.lines.append(f"{name}({', '.join(arguments)}){comment(op.origin)}")
    if partials:
        w.lines.append(f"del {', '.join(names['partials'])}")


def expected_launches(w: LineWriter, symbols: Sequence[str]) -> tuple[list[str], list[str]]:
    """The table of the program's launches, and forward's line that gives it the values of `symbols`.

    A launch is left out if it has a size that forward has yet to find.
    """
    known, rows = {name: w.symbols[name] for name in (*w.ranks, *symbols)}, []
    head = f"lambda {', '.join(known.values())}".strip()

    def spelled(sizes: Iterable[Size]) -> str:
        return f"[{', '.join(to_python(size, known) for size in sizes)}]"

    for name, _, spaces, sizes, streams, types in w.kernels.launches:
        shapes = [*(tensor.shape for tensor in types), *spaces, sizes]
        if all(symbol in known for shape in shapes for size in shape for symbol in symbols_of(size)):
            tensors = ", ".join(f"({torch_dtype(tensor.dtype)}, {spelled(tensor.shape)})" for tensor in types)
            arguments = f"[{tensors}], [{', '.join(map(spelled, spaces))}], {spelled(sizes)}, {streams}"
            rows.append(f"    ({name}, {head}: ({arguments})),\n")
    if not rows:
        return [], []
    table = w.namer.fresh("launches")
    definition = f"{_EXPECTED_HEADER}\n\n{table} = ExpectedLaunches(\n{''.join(dict.fromkeys(rows))})\n"
    coordinate = "(*rt.coordinate, 0)" if w.func.info.has_tasks else "rt.coordinate"
    return [definition], [f"{table}.expect({coordinate}, sizes)"]
