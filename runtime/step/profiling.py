"""Names the lines of generated code, as ranges for `torch.profiler` and for errors."""

import ast
import itertools
import re
from collections.abc import Callable
from typing import Any

from torch.profiler import record_function

# Generated code ends an op's line with its module, file and line.
_COMMENT = re.compile(r"  # (?P<module>.*?) ?(?P<place>\S+:\d+)?$")
_COLLECTIVE = re.compile(
    r"rt\.(all_gather|reduce_scatter|all_reduce|all_to_all|permute|\w+_tokens)\((\(.*?\)|.*?), \["
)


def collective_at(source: str, number: int, phase: str) -> str | None:
    """The collective that a line starts or waits for, and where in the user's code it comes from."""
    lines = source.split("\n")
    line = lines[number - 1]
    if handle := re.search(r"= (\w+)\.wait\(\)", line):
        line = next((other for other in lines if other.startswith(f"    {handle[1]} = ")), line)
    if not (collective := _COLLECTIVE.search(line)):
        return None
    comment = _COMMENT.search(line, collective.end())
    module, place = (comment["module"], comment["place"]) if comment else ("", "")
    owner = f"the module '{module}'" if module else "the outermost module"
    text = f"the {collective[1]} over {collective[2]} in the {phase} of {owner}"
    return f"{text} ({place})" if place else text


def first_collective(source: str, phase: str) -> str | None:
    """The first collective of a phase, as `collective_at` names it."""
    lines = source.split("\n")
    start = next(number for number, line in enumerate(lines, 1) if line.startswith(f"def {phase}("))
    body = itertools.takewhile(lambda pair: pair[1].startswith(" "), enumerate(lines[start:], start + 1))
    return next(
        (collective_at(source, number, phase) for number, line in body if _COLLECTIVE.search(line)), None
    )


def named_frame(name: str) -> Callable[..., Any]:
    """A function that calls its argument, and shows in stack traces as `name`."""

    def call(function: Callable[[], Any]) -> Any:
        return function()

    name = name.encode(errors="replace").decode()
    call.__code__ = call.__code__.replace(co_name=name, co_qualname=name)
    return call


def _label(line: str, statement: ast.stmt) -> str:
    code, rest = line[: statement.end_col_offset], line[statement.end_col_offset :]
    where = (comment["module"] or comment["place"] or "") if (comment := _COMMENT.match(rest)) else ""
    if collective := _COLLECTIVE.search(code):
        return f"{collective[1]}({collective[2]}) {where}"
    return f"wait {where}" if code.endswith(".wait()") else where


def with_ranges(source: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A second copy of `function`, which `source` defines, in which each line is a named range."""
    lines, name = source.split("\n"), function.__name__
    tree = next(node for node in ast.parse(source).body if getattr(node, "name", None) == name)
    assert isinstance(tree, ast.FunctionDef)
    labels = [""]
    for statement in tree.body:
        line = lines[(statement.end_lineno or 1) - 1].encode().decode("latin-1")
        labels.append(labels[-1] if isinstance(statement, ast.Delete) else _label(line, statement))
    body: list[ast.stmt] = []
    for label, group in itertools.groupby(zip(labels[1:], tree.body), lambda pair: pair[0]):
        statements = [statement for _, statement in group]
        text = ast.Constant(f"{name}: {label}".strip())
        scope = ast.withitem(ast.Call(ast.Name("_named_range", ast.Load()), [text], []))
        body += [ast.copy_location(ast.With([scope], statements), statements[0])] if label else statements
    tree.body = body
    namespace = function.__globals__ | {"_named_range": record_function}
    module = ast.fix_missing_locations(ast.Module([tree], []))
    exec(compile(module, function.__code__.co_filename, "exec"), namespace)
    return namespace[name]
