"""Keeps a symbol through the conversions for which Python or torch would fix its value.

Each costs something and hides something, so a capture gets one only once a line has shown that it is needed.
"""

import ast
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import patches
from ... import torch_internals as internals
from .. import schemas
from ..python.numbers import PLAIN_TYPES
from ..python.stand_ins import Shadow
from . import branches
from .indexing import read_item
from .rows import RowList, filled, whole_of_rows

PLAIN_TYPES[RowList] = list

# A builtin and the name of the Python module that calls it, or else this.
Conversion = tuple[str, str]
BY_TORCH: Conversion = ("torch", "")
_TRACED = (internals.FakeTensor, torch.SymInt, torch.SymFloat)


def _number(kind: type, keep: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is internals.FakeTensor and not value.dim():
        value = value.item()
    return keep(value) if type(value) in (torch.SymInt, torch.SymFloat) else kind(value)


def _list(value: Any) -> list[Any]:
    is_symbolic = type(value) is internals.FakeTensor and value.dim() > 1 and type(value.size(0)) is not int
    return RowList.of(value) if is_symbolic else list(value)


class _BuiltinShadow(Shadow, type):
    """The class of what hides a builtin class, for code that only calls that or passes it to `isinstance`."""

    plain: type
    convert: Callable[[Any], Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.convert(*args) if len(args) == 1 and not kwargs else cls.plain(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.plain) or PLAIN_TYPES.get(type(value)) is cls.plain

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.plain)


_SHADOWS = {
    plain.__name__: _BuiltinShadow(plain.__name__, (), {"plain": plain, "convert": staticmethod(convert)})
    for plain, convert in (
        (int, lambda value: _number(int, torch.sym_int, value)),
        (float, lambda value: _number(float, torch.sym_float, value)),
        (list, _list),
    )
}


@cache
def _may_be_hidden(name: str, module: str) -> bool:
    """Whether a module's functions could not tell the builtin from its shadow."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (KeyError, OSError, TypeError, SyntaxError):
        return False
    harmless: list[ast.AST | None] = []
    for node in ast.walk(tree):
        harmless += [getattr(node, "annotation", None), getattr(node, "returns", None)]
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            harmless += [
                node.func,
                *{"isinstance": node.args[1:], "map": node.args[:1]}.get(node.func.id, ()),
            ]
    allowed = {part for node in filter(None, harmless) for part in ast.walk(node)}
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    uses = {part for node in functions for part in ast.walk(node) if getattr(part, "id", None) == name}
    return uses <= allowed and name not in vars(sys.modules[module])


def needed_here() -> list[Conversion]:
    """What would keep the symbol whose value the running line is asking for."""
    frame, action = branches.running_action()
    if action in ("[]", "tensor", "as_tensor"):
        return [BY_TORCH]
    module = frame.f_globals.get("__name__", "") if frame else ""
    if frame is None or action not in _SHADOWS or not _may_be_hidden(action, module):
        return []
    if vars(sys.modules[module]) is not frame.f_globals:
        return []
    return [(action, module), BY_TORCH] if action == "list" else [(action, module)]


@contextmanager
def keeping_symbols(conversions: Collection[Conversion]) -> Iterator[None]:
    with ExitStack() as stack:
        shadow = stack.enter_context(patches.shadowed_builtins())
        for name, module in conversions:
            if (name, module) == BY_TORCH:
                stack.enter_context(_TorchConversions())
            else:
                shadow(vars(sys.modules[module]), name, _SHADOWS[name])
        yield


class _TorchConversions(TorchFunctionMode):
    """Takes over the calls in which torch's bindings read a number, or look into a list."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.cat, torch.concat, torch.stack) and args and kwargs.keys() <= {"dim"}:
            whole, dim = whole_of_rows(args[0]), args[1] if len(args) > 1 else kwargs.get("dim", 0)
            if whole is not None and dim == 0:
                copy = whole.clone(memory_format=torch.contiguous_format)
                return copy if func is torch.stack else copy.flatten(0, 1)
        for argument in (*args, *kwargs.values()):
            for item in argument if type(argument) in (list, tuple) else (argument,):
                filled(item)
        if func in (torch.tensor, torch.as_tensor):
            return _from_numbers(func, args, kwargs)
        return read_item(*args) if func is Tensor.__getitem__ else func(*args, **kwargs)


def _type_of(item: Any) -> torch.dtype | None:
    if type(item) is internals.FakeTensor:
        return None if item.dim() else item.dtype
    kinds = {bool: torch.bool, int: torch.int64, torch.SymInt: torch.int64}
    return torch.get_default_dtype() if type(item) in (float, torch.SymFloat) else kinds.get(type(item))


def _from_numbers(usual: Callable[..., Tensor], args: Any, options: dict[str, Any]) -> Tensor:
    """What `torch.tensor` gives, stacked from its elements if some are traced."""
    is_plain = len(args) == 1 and type(args[0]) in (list, tuple, torch.SymInt, torch.SymFloat)
    items = schemas.flattened(args[0]) if is_plain and options.keys() <= {"dtype", "device"} else []
    if not any(type(item) in _TRACED for item in items) or None in (types := [*map(_type_of, items)]):
        return usual(*args, **options)
    dtype = options.get("dtype") or reduce(torch.promote_types, filter(None, types))
    device = torch.get_default_device() if options.get("device") is None else options["device"]

    def stacked(data: Any) -> Tensor:
        if isinstance(data, list | tuple):
            return torch.stack([stacked(item) for item in data])
        if isinstance(data, Tensor):
            return data.detach().to(device, dtype)
        return torch.scalar_tensor(data, dtype=dtype, device=device)

    return stacked(args[0])
