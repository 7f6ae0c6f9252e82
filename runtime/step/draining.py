"""Takes a rank whose forward or backward has failed through the rest of its collectives along the data axes.

The other ranks are waiting in them. They get the true weights and gradients of zero, finish the phase, and
hear of the failure in their next meeting.
"""

import ast
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from torch import Tensor

from ..comm.communicator import Handle


def _names(statement: ast.stmt, use: type) -> set[str]:
    return {node.id for node in ast.walk(statement) if type(node) is ast.Name and type(node.ctx) is use}


def _method_call(statement: ast.stmt) -> tuple[str, str, Any]:
    """The object, the method and the first argument of a call that a statement makes, if it is so plain."""
    for node in ast.walk(statement):
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), method), arguments):
                return owner, method, getattr(arguments[0], "value", None) if arguments else None
    return "", "", None


def _needed(statements: Sequence[ast.stmt], axes: Collection[str]) -> list[ast.stmt]:
    """The collectives along `axes`, with what computes their operands from parameters."""
    kept, wanted = [], set[str]()
    for statement in reversed(statements):
        owner, method, first = _method_call(statement)
        is_gradient = (owner, method) == ("rt", "accumulated")
        is_sent = owner == "rt" and not is_gradient and first in axes
        is_wanted = is_sent or not wanted.isdisjoint(_names(statement, ast.Store))
        if is_wanted and not is_gradient:
            wanted |= _names(statement, ast.Load)
        if is_wanted or method == "wait" or isinstance(statement, ast.Delete):
            kept.append(statement)
    return kept[::-1]


def drain(
    source: str, frame: FrameType, line: int, axes: Collection[str], zeros: Callable[[str], Tensor]
) -> None:
    """Go on from `line` of the generated function in `frame`. `zeros` gives a parameter's gradient."""
    function = next(x for x in ast.parse(source).body if getattr(x, "name", None) == frame.f_code.co_name)
    assert isinstance(function, ast.FunctionDef)
    variables = dict(frame.f_locals)
    for statement in _needed([x for x in function.body if (x.end_lineno or 0) >= line], axes):
        owner, method, first = _method_call(statement)
        if isinstance(statement, ast.Delete):
            for name in _names(statement, ast.Del):
                variables.pop(name, None)
        elif (owner, method) == ("rt", "accumulated"):
            (name,) = _names(statement, ast.Store)
            variables[name] = variables["rt"].accumulated(first, zeros(first))
        elif method != "wait" or owner == "rt" or isinstance(variables.get(owner), Handle):
            # What cannot be computed is missing, and so is a collective that needs it.
            with suppress(NameError):
                code = compile(ast.Module([statement], []), frame.f_code.co_filename, "exec")
                exec(code, frame.f_globals, variables)
    for value in variables.values():
        if isinstance(value, Handle):
            value.wait()
