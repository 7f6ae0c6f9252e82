"""The dialect, and reading and writing its text."""

from io import StringIO

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.ir import Dialect
from xdsl.printer import Printer

from .attributes import InfoAttr, PrimitiveAttr, TensorAttr
from .func import FuncOp
from .kernel import KernelAttr, KernelOp
from .ops import op_class
from .parser import read_module
from .primitive import PRIMITIVES
from .upgrade import upgrade


def dialect() -> Dialect:
    """The `sw` dialect, with an op for each primitive that has been declared."""
    ops = [FuncOp, KernelOp, *map(op_class, PRIMITIVES)]
    return Dialect("sw", ops, [TensorAttr, PrimitiveAttr, InfoAttr, KernelAttr])


def parse_module(text: str, name: str = "<text>") -> ModuleOp:
    """Read a module in any version of the format. It is not verified yet."""
    context = Context()
    context.load_dialect(Builtin)
    context.load_dialect(dialect())
    module = read_module(context, text, name)
    for func in functions(module):
        upgrade(func)
    return module


def print_module(module: ModuleOp) -> str:
    stream = StringIO()
    Printer(stream).print_op(module)
    return stream.getvalue() + "\n"


def functions(module: ModuleOp) -> list[FuncOp]:
    return [op for op in module.ops if isinstance(op, FuncOp)]
