"""`sw-place-arguments`: the arguments take the layouts and pins that the caller holds them with."""

from dataclasses import dataclass, replace

from ...dialects.func import FuncOp
from ...dialects.ops import type_of
from ...errors import ShardingError
from ..func_pass import FuncPass
from ..propagate.relayout import Relayout, require_plannable


@dataclass(frozen=True)
class PlaceArgumentsPass(FuncPass):
    """Applies what each argument says is `given`. Every op keeps its own layout."""

    name = "sw-place-arguments"

    def keeps_loops(self, func: FuncOp) -> bool:
        return True

    def run(self, func: FuncOp) -> None:
        types, arguments, moves = [], [], False
        for value, argument in func.arguments:
            tensor = type_of(value)
            if (given := argument.given) is not None:
                if given.type.shape != tensor.shape or given.type.pending:
                    raise ShardingError(
                        f"{argument.name!r} is {tensor}, and cannot be given as {given.type}."
                    )
                moves |= given.type.layout != tensor.layout
                argument = replace(
                    argument,
                    role="shared" if given.shared else argument.role,
                    pins=given.pins,
                    given=None,
                    rests_in="" if given.type.dtype == tensor.dtype else given.type.dtype,
                )
                tensor = tensor._replace(layout=given.type.layout)
            types.append(tensor)
            arguments.append(argument)
        info = replace(func.info, arguments=tuple(arguments))
        if moves:
            require_plannable(func, self.name)
            Relayout(func, info, types).run()
        else:
            func.info = info
