"""The source keeps the structure that docs/architecture.md describes."""

import ast
import graphlib
import re
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

from shardwright.dialects.primitive import PRIMITIVES
from shardwright.passes.registry import all_passes
from shardwright.sharding.roles import ROLES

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


PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
SOURCE = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for package in PACKAGES
    for path in ROOT.joinpath(*package.split(".")[1:]).glob("*.py")
}


def files_imported_by(name, source):
    """Imports inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(source[name]):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = [*name.split("/")[: -node.level], *filter(None, (node.module or "").split("."))]
            for alias in node.names:
                paths = ("/".join([*module, alias.name]), "/".join(module))
                files = (f"{path}{end}".lstrip("/") for path in paths for end in (".py", "/__init__.py"))
                yield next(file for file in files if file in source)


def cycle_in(source):
    try:
        graphlib.TopologicalSorter({name: set(files_imported_by(name, source)) for name in source}).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_no_files_import_each_other():
    assert cycle_in(SOURCE) is None
    hidden = {"a/b.py": "from .c import x", "a/c.py": "def f():\n    from . import b"}
    assert cycle_in({name: ast.parse(text) for name, text in hidden.items()})


def test_each_class_name_has_one_meaning():
    homes = defaultdict(list)
    for name, tree in SOURCE.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(name)
            elif isinstance(node, ast.AnnAssign) and ast.unparse(node.annotation) == "TypeAlias":
                homes[node.target.id].append(name)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


# The ops that every function is built around, and the files whose job is to rewrite particular others.
STRUCTURAL = {"boundary", "collectives", "loops", "stages"}
PATTERNS = {
    "passes/lower/interleave.py": {"Cast", "Concat", "Pointwise", "Reshape", "Slice"},
    "passes/lower/chunk_loss.py": {
        "Broadcast",
        "Cast",
        "Concat",
        "Constant",
        "Pointwise",
        "Reshape",
        "Slice",
    },
    "passes/lower/gather_keys.py": {"Concat", "Slice", "Split"},
    "passes/analysis/logits.py": {"Matmul", "Opaque", "Reduce", "Softmax", "SumExp"},
    "passes/analysis/linearity.py": {
        "Constant",
        "CrossEntropyGrad",
        "GroupedMatmul",
        "Opaque",
        "SumRows",
        "TakeRows",
    },
    "passes/pipelining/cut.py": {"Cast", "Constant", "Pointwise"},
    "passes/pipelining/placement.py": {"BindSize", "Check"},
    "passes/lower/schedule.py": {"ExpertsGradient"},
    "passes/analysis/rows.py": {"Reshape"},
    "passes/analysis/orders.py": {"Reshape", "Transpose"},
    "passes/fuse/align.py": {"Matmul", "Pad", "Pointwise", "Reduce", "Slice", "Transpose"},
    "passes/fuse/collectives.py": {"Broadcast", "Matmul", "Pointwise", "Slice"},
    "passes/fuse/members.py": {"Reduce"},
    "passes/fuse/prepare.py": {"Cast", "Reduce", "Transpose"},
}


def test_fusion_lowering_and_planning_ask_for_traits():
    concrete = {c.__name__ for c in PRIMITIVES.values() if c.__module__.rpartition(".")[2] not in STRUCTURAL}
    named = {
        name: {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & concrete
        for name, tree in SOURCE.items()
        if re.match(r"passes/(?!simplify|precision|experts)", name)
    }
    assert {name: ops for name, ops in named.items() if ops} == PATTERNS


def test_no_code_compares_an_axis_role_with_a_name():
    found = [
        f"{name}:{node.lineno}"
        for name, tree in SOURCE.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare) and re.search(r"role\b", ast.unparse(node))
        if any(isinstance(part, ast.Constant) and part.value in ROLES for part in ast.walk(node))
    ]
    assert found == []


@pytest.mark.parametrize("name", all_passes())
def test_every_pass_has_a_filecheck_file(name):
    text = (ROOT / "tests/filecheck/passes" / f"{name.removeprefix('sw-')}.mlir").read_text()
    assert re.search(rf"RUN: shardwright-opt .*\b{name}\b(?!-)", text)
