"""The dialect, and reading and writing its text."""

from io import StringIO

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.ir import Dialect
from xdsl.parser import Parser
from xdsl.printer import Printer

from .attributes import InfoAttr, PrimitiveAttr, TensorAttr
from .func import FuncOp
from .kernel import KernelAttr, KernelOp
from .ops import OPS

SW = Dialect("sw", [FuncOp, KernelOp, *OPS.values()], [TensorAttr, PrimitiveAttr, InfoAttr, KernelAttr])


def new_context() -> Context:
    context = Context()
    context.load_dialect(Builtin)
    context.load_dialect(SW)
    return context


def parse_module(text: str, name: str = "<text>") -> ModuleOp:
    return Parser(new_context(), text, name).parse_module()


def print_module(module: ModuleOp) -> str:
    stream = StringIO()
    Printer(stream).print_op(module)
    return stream.getvalue() + "\n"


def functions(module: ModuleOp) -> list[FuncOp]:
    return [op for op in module.ops if isinstance(op, FuncOp)]
