"""Writes a partitioned function as straight-line Python: a `forward`, and perhaps a `backward`.

    forward(rt, sizes, args) -> (outputs, saved)
    backward(rt, sizes, saved, grads) -> (outputs, gradients)

`rt` is the rank's communicator and `sizes` holds the symbols' values. Backward empties `saved`.
The values of the symbols that forward binds are its last item.
"""

from ..dialects.analysis.merges import is_absorbed, tensors_read
from ..dialects.func import FuncOp
from ..errors import IRError
from .functions import OpWriter
from .kernel_calls import expected_launches
from .program import HostProgram
from .tasks import TaskWriter


class _HostWriter(OpWriter):
    def program(self) -> HostProgram:
        forward, marker, backward = self.func.phases()
        forward, backward = ([op for op in ops if not is_absorbed(op)] for ops in (forward, backward))
        made_later = {result for op in (*backward, *filter(None, [marker])) for result in op.results}
        saved = list(
            dict.fromkeys(value for op in backward for value in tensors_read(op) if value not in made_later)
        )
        first = self.body(forward, saved)
        bound = ", ".join(self.symbols[name] for name in self.bound) if marker else ""
        carried = [*map(self.name, saved), *([f"torch.tensor([{bound}], device='cpu')"] if bound else [])]
        first.append(f"return [{', '.join(self.outputs.values())}], [{', '.join(carried)}]")
        self.unbound_at_top = set()
        forward_slots, self.outputs, self.overwritten = tuple(self.outputs), {}, set()
        in_forward = len(self.collectives)
        incoming = list(marker.results) if marker else []
        self.value_names.update({value: self.namer.fresh("grad_output") for value in incoming})
        second = self.body(backward, ())
        second.append(f"return [{', '.join(self.outputs.values())}], [{', '.join(self.gradients.values())}]")
        symbols = self.given_symbols
        table, expecting = expected_launches(self, symbols)
        opening = [*self.unpacking(self.func.block.args, "args"), *expecting]
        functions = [self.function("forward(rt, sizes, args)", opening, first, symbols)]
        if marker:
            unpacked = [
                *([f"{bound}, = saved.pop().tolist()"] if bound else []),
                *self.unpacking(saved, "saved"),
                "saved.clear()",
                *self.unpacking(incoming, "grads"),
            ]
            functions.append(self.function("backward(rt, sizes, saved, grads)", unpacked, second, symbols))
        held = frozenset().union(*map(self.buffers.of, saved))
        return HostProgram(
            source=self.source([*table, *functions]),
            kernels=self.kernels.sources,
            collectives=(tuple(self.collectives[:in_forward]), tuple(self.collectives[in_forward:])),
            symbols=symbols,
            forward_slots=forward_slots,
            backward_slots=tuple(self.outputs),
            gradients=tuple(self.gradients),
            overwritten=tuple(
                i for i, value in enumerate(saved) if self.buffers.of(value) & self.overwritten
            ),
            saved_arguments=tuple(value.index for value in self.func.block.args if value in held),
            saved_slots=tuple(slot for slot in forward_slots if self.output_buffers[slot] & held),
        )


def write_host_program(func: FuncOp) -> HostProgram:
    if func.info.loops:
        raise IRError(f"cannot generate code for @{func.symbol}, which has loops.\n  Add -p sw-lower.")
    if not func.info.partitioned:
        raise IRError(
            f"cannot generate code for @{func.symbol}, which is not partitioned.\n  Add -p sw-lower."
        )
    if func.info.pipelining and not func.info.has_tasks:
        raise IRError(
            f"cannot generate code for @{func.symbol}, whose stages are not cut.\n  Add -p sw-lower."
        )
    return (TaskWriter if func.info.has_tasks else _HostWriter)(func).program()
