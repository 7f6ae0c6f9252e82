"""Each folder imports only what the table in docs/architecture.md allows."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ALLOWED = {
    "sharding": set(),
    "dialects": {"sharding", "xdsl"},
    "passes": {"dialects", "sharding", "xdsl", "highspy"},
    "frontend": {"dialects", "sharding", "torch", "torch_internals", "patches"},
    "codegen": {"dialects", "sharding", "xdsl"},
    "runtime": {"sharding", "torch", "torch_internals", "patches", "triton"},
}
WATCHED = {*ALLOWED, "api", "tools", "xdsl", "highspy", "torch", "torch_internals", "triton", "transformers"}
WATCHED |= {"patches"}


def imported_by(path):
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = (*base, *(node.module or "").split(".")) if node.module else base
            yield from ([*module, alias.name][0] for alias in node.names)


@pytest.mark.parametrize("folder", ALLOWED)
def test_imports(folder):
    found = {
        name: path for path in (ROOT / folder).rglob("*.py") for name in imported_by(path) if name in WATCHED
    }
    assert folder in found
    assert {name: path for name, path in found.items() if name not in {folder, *ALLOWED[folder]}} == {}
