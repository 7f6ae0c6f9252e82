"""Takes a rank whose forward or backward has failed through the rest of its collectives along the data axes.

The other ranks are waiting in them. They get the true weights and gradients of zero, finish the phase, and
hear of the failure in their next meeting. Its experts go on serving their tokens.
"""

import ast
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from ..comm.communicator import Handle

TOKEN_CALLS = ("count_tokens", "send_tokens", "return_tokens")
_GRADIENT_CALLS = ("accumulated", "of_own_experts")


def _names(statement: ast.stmt, use: type) -> set[str]:
    return {node.id for node in ast.walk(statement) if type(node) is ast.Name and type(node.ctx) is use}


def _method_call(statement: ast.stmt) -> tuple[str, str, Any]:
    """The object, the method and the first argument of a call that a statement makes, if it is so plain."""
    for node in ast.walk(statement):
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), method), arguments):
                return owner, method, getattr(arguments[0], "value", None) if arguments else None
    return "", "", None


def _call_of(statement: ast.stmt, method: str) -> ast.Call:
    calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
    return next(call for call in calls if getattr(call.func, "attr", None) == method)


def _tokens_in(statement: ast.stmt, method: str) -> set[str]:
    """The names of the tensors that a statement exchanges as tokens."""
    return _names(ast.Expr(_call_of(statement, method).args[1]), ast.Load) if method in TOKEN_CALLS else set()


def _needed(statements: Sequence[ast.stmt], axes: Collection[str]) -> list[ast.stmt]:
    """The collectives along `axes`, with what computes their operands from parameters."""
    kept, wanted = [], set[str]()
    for statement in reversed(statements):
        owner, method, first = _method_call(statement)
        is_gradient = owner == "rt" and method in _GRADIENT_CALLS
        is_sent = owner == "rt" and not is_gradient and first in axes
        is_wanted = is_sent or not wanted.isdisjoint(_names(statement, ast.Store))
        if is_wanted and not is_gradient:
            own = _tokens_in(statement, method) if method != "return_tokens" else set()
            wanted |= _names(statement, ast.Load) - own
        if is_wanted or method == "wait" or isinstance(statement, ast.Delete):
            kept.append(statement)
    return kept[::-1]


def generated_frame(error: BaseException, function: Callable[..., Any]) -> tuple[FrameType | None, int]:
    """The innermost frame of a phase or a task from the source of `function`, and its line."""
    name = function.__code__.co_filename
    frames = [*traceback.walk_tb(error.__traceback__)][::-1]
    return next(
        ((f, line) for f, line in frames if f.f_code.co_filename == name and "rt" in f.f_locals), (None, 0)
    )


@lru_cache(1)
def _definitions(source: str) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}


def drain(frame: FrameType, line: int, axes: Collection[str], zeros: Callable[..., Tensor]) -> None:
    """Go on from `line` of the generated function in `frame`. `zeros` stands in for a gradient."""
    _go_on(frame.f_code, frame.f_globals, dict(frame.f_locals), line, axes, zeros)


def drain_unstarted(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    axes: Collection[str],
    zeros: Callable[..., Tensor],
) -> None:
    """The same for a task that comes after the failure. It is given None for what could not be computed."""
    code = function.__code__
    _go_on(code, function.__globals__, dict(zip(code.co_varnames, arguments)), 0, axes, zeros)


def _go_on(
    code: CodeType,
    namespace: dict[str, Any],
    variables: dict[str, Any],
    line: int,
    axes: Collection[str],
    zeros: Callable[..., Tensor],
) -> None:
    function = _definitions(namespace["__source__"])[code.co_name]
    for statement in _needed([x for x in function.body if (x.end_lineno or 0) >= line], axes):
        owner, method, first = _method_call(statement)
        if isinstance(statement, ast.Delete):
            for name in _names(statement, ast.Del):
                variables.pop(name, None)
        elif (owner, method) == ("rt", "accumulated"):
            (name,) = _names(statement, ast.Store)
            variables[name] = variables["rt"].accumulated(first, zeros(first))
        elif (owner, method) == ("rt", "of_own_experts"):
            (name,) = _names(statement, ast.Store)
            axis, experts = map(ast.literal_eval, _call_of(statement, method).args[2:])
            variables[name] = variables["rt"].of_own_experts(first, zeros(first, axis), axis, experts)
        elif method != "wait" or owner == "rt" or isinstance(variables.get(owner), Handle):
            variables.update(dict.fromkeys(_tokens_in(statement, method) - variables.keys()))
            # What cannot be computed is missing, and so is a collective that needs it, but for tokens.
            with suppress(NameError if owner == "rt" or method == "wait" else Exception):
                exec(compile(ast.Module([statement], []), code.co_filename, "exec"), namespace, variables)
    for value in variables.values():
        if isinstance(value, Handle):
            value.wait()
