"""Under `torch.profiler`, a step runs a second copy of its code, in which each line is a named range."""

import ast
import itertools
import re
from collections.abc import Callable
from typing import Any

from torch.profiler import record_function

from .. import torch_internals as internals

# Generated code ends an op's line with its module, file and line.
_COMMENT = re.compile(r"  # (?P<module>.*?) ?(?P<place>\S+:\d+)?$")
_COLLECTIVE = re.compile(r"rt\.(all_gather|reduce_scatter|all_reduce|all_to_all|permute)\((\(.*?\)|.*?), \[")


def _label(line: str, statement: ast.stmt) -> str:
    code, rest = line[: statement.end_col_offset], line[statement.end_col_offset :]
    where = (comment["module"] or comment["place"] or "") if (comment := _COMMENT.match(rest)) else ""
    if collective := _COLLECTIVE.search(code):
        return f"{collective[1]}({collective[2]}) {where}"
    return f"wait {where}" if code.endswith(".wait()") else where


def _with_ranges(source: str, function: Callable[..., Any]) -> Callable[..., Any]:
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


def profiled(source: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which `source` defines. Without a profiler it costs one check a call."""
    ranged: list[Callable[..., Any]] = []

    def run(*arguments: Any) -> Any:
        if not internals.is_profiling():
            return function(*arguments)
        if not ranged:
            ranged.append(_with_ranges(source, function))
        return ranged[0](*arguments)

    return run
