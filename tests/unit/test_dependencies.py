"""What Shardwright takes from other packages: it is declared, in range, and private in two modules only."""

import ast
import importlib.metadata
import re
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import pytest
import torch

import shardwright as sw
from shardwright import versions

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = [ROOT.joinpath(*name.split(".")[1:]) for name in PROJECT["tool"]["setuptools"]["packages"]]
SOURCE = [path for folder in FOLDERS for path in folder.glob("*.py")]
BESIDE = {name: list((ROOT / name).rglob("*.py")) for name in ("examples", "bench", "tests")}
# Private names of Python, xDSL and Triton.
NOT_TORCHS = {"_replace", "_asdict", "_fields", "_make", "_getframe", "_exit"}
NOT_TORCHS |= {"_type", "_resume_from", "_current_token", "_implicit_cvt"}
NOT_TORCHS |= {"_first_op", "_last_op", "_next_op", "_prev_op", "_prev_use", "_operands", "_operand_uses"}
NOT_TORCHS |= {"_successors"}


def nodes_of(paths):
    return [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def imported_by(node):
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def is_private(name):
    return re.match(r"_[^_]", name) is not None


def test_private_torch_apis_are_in_two_modules():
    """ATen operators are exempt: traces hold them, whatever their names."""
    exempt = {ROOT / "torch_internals.py", *(ROOT / "patches").glob("*.py")}
    nodes = nodes_of({*SOURCE, *BESIDE["examples"]} - exempt)
    ours = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    for _, node in nodes:
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            ours.add(node.target.id)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
            ours.add(node.attr)
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno} {ast.unparse(node)}"
        for path, node in nodes
        if any(re.match(r"torch\b.*\.(_[^_]|experimental)", name) for name in imported_by(node))
        or (
            isinstance(node, ast.Attribute)
            and is_private(node.attr)
            and node.attr not in ours | NOT_TORCHS
            and not ast.unparse(node.value).endswith("aten")
        )
    ]
    assert found == []


def canonical(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_every_import_is_declared():
    needed, extras = PROJECT["project"]["dependencies"], PROJECT["project"]["optional-dependencies"]
    owners = importlib.metadata.packages_distributions()
    everything = [*needed, *(requirement for extra in extras.values() for requirement in extra)]
    tools = [path for path in SOURCE if path.parent.name == "tools"]
    optional = [
        path for path in SOURCE if path.parent.name == "trainers" or path.stem in ("conversions", "hub")
    ]
    groups = [(set(SOURCE) - {*tools, *optional}, needed), (tools, needed + extras["demo"])]
    groups.append((optional, needed + extras["huggingface"]))
    groups.append(([path for paths in BESIDE.values() for path in paths], everything))
    known = {"shardwright", *sys.stdlib_module_names, *(p.stem for paths in BESIDE.values() for p in paths)}
    # The tests of guards make these modules as they run.
    known |= {"some_settings", "some_tables"}
    missing = {
        (path.name, name)
        for paths, declared in groups
        for path, node in nodes_of(paths)
        for name in {module.partition(".")[0] for module in imported_by(node)} - known
        if not {*map(canonical, owners.get(name, [name]))} & {*map(canonical, declared)}
    }
    assert missing == set()


def test_every_package_is_listed():
    found = {path.parent for folder in FOLDERS for path in folder.glob("*/__init__.py")}
    assert found == set(FOLDERS) - {ROOT}


def test_releases_outside_the_range_get_a_message():
    with pytest.raises(sw.ShardwrightError, match=r"torch 2\.9\.1 is too old.* 2\.11 to 2\.14"):
        versions.check_torch("2.9.1")
    with pytest.warns(UserWarning, match=r"torch 3\.0\.0 is untested"):
        versions.check_torch("3.0.0")
    with warnings.catch_warnings(action="error"):
        for version in ("2.11.0a0+git1234", "2.14.1+cu130", torch.__version__):
            versions.check_torch(version)
    assert "torch>={}.{}".format(*versions.OLDEST_TORCH) in PROJECT["project"]["dependencies"]


WITHOUT_TRITON = """
import copy, sys
sys.modules.update(dict.fromkeys(["triton", "transformers", "accelerate", "huggingface_hub"]))
import pytest, torch, shardwright as sw

version, torch.__version__ = torch.__version__, "2.10.0"
with pytest.raises(sw.ShardwrightError, match="too old"):
    sw.compile
torch.__version__ = version

eager, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), torch.randn(3, 4)
model = sw.compile(copy.deepcopy(eager))
for module in (model, eager):
    module(x).sum().backward()
torch.testing.assert_close(model[0].weight.grad, eager[0].weight.grad)
assert not sw.explain(eager, {"dp": 2}, sw.FSDP("dp"), example_inputs=x).kernels
with pytest.raises(sw.ShardwrightError, match="Triton is not installed"):
    sw.compile(eager, kernels="triton")
with pytest.raises(sw.ShardwrightError, match="Pass a Trainer or an Accelerator"):
    sw.adapt(eager, None, [])
with pytest.raises(sw.ShardwrightError, match="needs huggingface_hub"):
    sw.materialize(eager, "someone/model")
"""


def test_the_aten_path_needs_no_triton_and_nothing_of_hugging_faces():
    run = subprocess.run([sys.executable, "-P", "-c", WITHOUT_TRITON], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
