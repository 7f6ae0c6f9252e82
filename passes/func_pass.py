"""The base of the passes, which all work on one function at a time."""

import re
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ParameterType

from ..dialects.func import FuncOp
from ..dialects.loops import unroll
from ..dialects.ops import Op
from ..dialects.sw import functions
from ..errors import IRError

# The passes whose modules have been imported, by name.
DECLARED: dict[str, type["FuncPass"]] = {}

_BARE = re.compile(r"(?!true$|false$)[A-Za-z_][A-Za-z0-9_-]*")
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"})


def _format_option(value: ParameterType) -> str:
    """The value as `-p` reads it. xDSL's own text has no escapes, and floats that it cannot read."""
    if isinstance(value, str):
        return value if _BARE.fullmatch(value) else f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, float):
        return re.sub(r"^(\d+)e", r"\1.0e", repr(value))
    return str(value).lower()


@dataclass(frozen=True)
class FuncPass(ModulePass):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            DECLARED[cls.name] = cls

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in functions(op):
            self.run_on_any(func)

    def keeps_loops(self, func: FuncOp) -> bool:
        """Whether what it makes of a loop's first turn is right for every turn, and loses nothing."""
        return False

    def run_on_any(self, func: FuncOp) -> None:
        """Run it on a function that may have loops."""
        if func.info.loops and not self.keeps_loops(func):
            unroll(func)
        self.run(func)

    def run(self, func: FuncOp) -> None:
        raise NotImplementedError

    def __str__(self) -> str:
        """The pass with its options, as `shardwright-opt -p` takes it."""
        options = [
            f"{key}={','.join(map(_format_option, items))}" for key, items in self.spec().parameters.items()
        ]
        return f"{self.name}{{{' '.join(options)}}}" if options else self.name

    def unfused_ops(self, func: FuncOp) -> list[Op]:
        if func.has_kernels:
            raise IRError(f"{self.name} cannot rewrite @{func.symbol}, which has kernels.\n  Run it earlier.")
        return list(func.ops())
