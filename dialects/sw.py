"""The dialect, and reading and writing its text."""

from io import StringIO

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.ir import Dialect
from xdsl.printer import Printer

from .attributes import InfoAttr, PrimitiveAttr, TensorAttr
from .func import FuncOp
from .kernel import KernelAttr, KernelOp
from .ops import OPS
from .parser import read_module

SW = Dialect("sw", [FuncOp, KernelOp, *OPS.values()], [TensorAttr, PrimitiveAttr, InfoAttr, KernelAttr])


def parse_module(text: str, name: str = "<text>") -> ModuleOp:
    """The module is not verified yet."""
    context = Context()
    context.load_dialect(Builtin)
    context.load_dialect(SW)
    return read_module(context, text, name)


def print_module(module: ModuleOp) -> str:
    stream = StringIO()
    Printer(stream).print_op(module)
    return stream.getvalue() + "\n"


def functions(module: ModuleOp) -> list[FuncOp]:
    return [op for op in module.ops if isinstance(op, FuncOp)]
