"""Only patches/ changes Python, torch or Triton, and docs/patches.md lists what it does."""

import ast
import builtins
import cProfile
import gc
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright import patches

ROOT = Path(__file__).parents[2]
PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
SOURCE = [path for name in PACKAGES for path in ROOT.joinpath(*name.split(".")[1:]).glob("*.py")]
PATCHING_CALL = re.compile(
    r"sys\.set\w+|threading\.set(profile|trace)\w*|gc\.(disable|enable|freeze|set_\w+)|unittest\.mock\..*"
    r"|warnings\.(filterwarnings|simplefilter|catch_warnings)|signal\.signal|atexit\.register|copyreg\..*"
    r"|torch\..*(safe_globals|register_(optimizer|module)_\w+_hook|register_pytree_node)|.*\._patch_lang"
)
MUTATING_METHODS = {"append", "extend", "insert", "remove", "add", "discard"}
MUTATING_METHODS |= {"update", "setdefault", "pop", "clear", "__setitem__", "__setattr__"}


def dotted(node, foreign):
    """The foreign object that an expression reaches by attributes, items and `vars`, or None."""
    match node:
        case ast.Name(id=name):
            return foreign.get(name)
        case ast.Attribute(value=base, attr=name):
            return (path := dotted(base, foreign)) and f"{path}.{name}"
        case ast.Subscript(value=base) | ast.Call(func=ast.Name(id="vars" | "getattr"), args=[base, *_]):
            return (path := dotted(base, foreign)) and f"{path}[]"
        case ast.Call(func=ast.Name(id="cast"), args=[_, base]):
            return dotted(base, foreign)
    return None


def in_scope(scope):
    """The nodes of a module or function, without the insides of the functions that it defines."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, ast.FunctionDef):
            yield from in_scope(node)


def bind(node, foreign):
    """Note the names that an import or an assignment gives to foreign objects."""
    match node:
        case ast.Import(names=names):
            for alias in names:
                top = alias.name.partition(".")[0]
                foreign[alias.asname or top] = alias.name if alias.asname else top
        case ast.ImportFrom(module=module, names=names, level=0):
            foreign.update({alias.asname or alias.name: f"{module}.{alias.name}" for alias in names})
        case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value):
            are_tuples = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
            for name, source in zip(target.elts, value.elts) if are_tuples else [(target, value)]:
                if isinstance(name, ast.Name):
                    foreign[name.id] = dotted(source, foreign)


def is_patch(node, foreign):
    match node:
        case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
            return bool(dotted(node, foreign))
        case ast.Call(func=ast.Name(id="setattr" | "delattr"), args=[target, *_]):
            return bool(dotted(target, foreign))
        case ast.Call(func=function) if path := dotted(function, foreign):
            owner, _, method = path.rpartition(".")
            # A function of a module, such as `torch.add`, is no method of a container.
            is_mutation = method in MUTATING_METHODS and owner not in sys.modules
            return is_mutation or bool(PATCHING_CALL.fullmatch(path))
    return False


def patches_in(scope, outer=None):
    foreign = dict(outer or {})
    for node in in_scope(scope):
        bind(node, foreign)
        if is_patch(node, foreign):
            yield node
    for node in in_scope(scope):
        if isinstance(node, ast.FunctionDef):
            parameters = [argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)]
            yield from patches_in(node, foreign | dict.fromkeys(parameters))


def test_no_other_source_patches():
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno} {ast.unparse(node)}"
        for path in SOURCE
        if path.parent != ROOT / "patches"
        for node in patches_in(ast.parse(path.read_text()))
        # The command lines own their processes.
        if not (path.parent.name == "tools" and ast.unparse(node).startswith("os.environ.setdefault"))
    ]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch.nn.Module.forward = None",
        "import builtins\nbuiltins.print, other = None, None",
        "from torch import nn\ndef f():\n    cls: Any = nn.Module\n    del cls.__getattribute__",
        "from torch import nn\ncast(Any, nn.Module).forward = None",
        "import triton.language as tl\nsetattr(tl, 'load', None)",
        "import torch\nvars(torch._VF).update(lstm=None)",
        "import linecache\nlinecache.cache['name'] = None",
        "def f():\n    from torch.optim.optimizer import _foreach_supported_types as t\n    t.append(int)",
        "import sys\nsys.meta_path.append(None)",
        "from sys import setprofile as hook\nhook(None)",
        "import gc\ngc.disable()",
        "import torch\ntorch.serialization.add_safe_globals([int])",
        "from torch.optim import optimizer\noptimizer.register_optimizer_step_pre_hook(None)",
    ],
)
def test_the_search_finds_each_kind_of_patch(source):
    assert len(list(patches_in(ast.parse(source)))) == 1


def test_the_page_lists_every_patch():
    nodes = [node for path in (ROOT / "patches").glob("*.py") for node in ast.parse(path.read_text()).body]
    public = {node.name for node in nodes if isinstance(node, ast.FunctionDef) and node.name[0] != "_"}
    public.remove("replaced")
    assert public <= set(patches.__all__)
    assert set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/patches.md").read_text(), re.MULTILINE)) == public


def test_a_compile_that_fails_undoes_its_patches():
    def patched():
        return dict(vars(nn.Module)), dict(vars(torch._VF)), builtins.print, sys.getprofile(), gc.isenabled()

    def fails(x):
        raise KeyError("in the program")

    with cProfile.Profile():
        before = patched()
        with pytest.raises(KeyError, match="in the program"):
            sw.compile(fails)(torch.ones(2))
        assert patched() == before


def test_paused_gc_nests():
    with patches.paused_gc():
        with patches.paused_gc():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()
