"""Calls torch's functions with a tensor of no dimensions for a Python float, with the float's result.

They promote differently: a float never widens a floating-point tensor, and gives any other the default type.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

_IsNumber: TypeAlias = Callable[[object], bool]
_AsTensor: TypeAlias = Callable[[Any, torch.device], Tensor]

# These take a 16-bit tensor's factor in single precision. The others round it to the tensor's type first.
_SCALING = {"mul", "multiply", "div", "divide", "truediv", "true_divide"}
_ARITHMETIC = {*_SCALING, "add", "sub", "subtract", "rsub", "pow", "lerp"}
_SELECTING = {"eq", "ne", "lt", "le", "gt", "ge", "clamp", "clip", "clamp_min", "clamp_max", "where"}
_FILLING = {"fill", "masked_fill"}
# The argument that is the value of all elements, by its position.
_FACTORIES = {"tensor": 0, "as_tensor": 0, "scalar_tensor": 0, "full": 1, "full_like": 1, "new_tensor": 1}
_FACTORIES["new_full"] = 2


def _name(function: Any) -> str:
    """The name that a function shares with its operator, reflected and in-place forms."""
    name = getattr(function, "__name__", "")
    if not str(getattr(function, "__module__", None) or "torch").startswith("torch"):
        return ""
    if name.startswith("__") and name[2] in "ri" and name[3:-2] in _ARITHMETIC:
        return name[3:-2]
    return name.strip("_")


def takes_tensors_for(function: Any, args: Any, kwargs: dict[str, Any], is_number: _IsNumber) -> bool:
    """Whether `call_with_tensors` can make this call."""
    name, operands = _name(function), [*args, *kwargs.values()]
    if (
        "out" in kwargs
        or kwargs.get("rounding_mode")
        or kwargs.get("requires_grad")
        or "pin_memory" in kwargs
    ):
        return False
    if name in _FACTORIES:
        position, dtype = _FACTORIES[name], _factory_dtype(args, kwargs)
        is_plain = kwargs.keys() <= {"dtype", "device"} and len(args) == position + 1
        # `tensor` takes the type of one of NumPy's floats.
        is_typed = position > 0 or "dtype" in kwargs or type(getattr(args[0], "_value", None)) is float
        return is_plain and is_number(args[position]) and dtype.is_floating_point and is_typed
    tensors = _promoting(name, operands)
    if (
        not tensors
        or any(x.is_complex() for x in tensors)
        or any(isinstance(x, list | tuple) for x in operands)
    ):
        return False
    if "alpha" in kwargs:
        return name in ("add", "sub") and len(args) == len(tensors) == 2 and _are_wide(tensors)
    if name in _FILLING or _is_in_place(function):
        return name in {*_ARITHMETIC, *_SELECTING, *_FILLING} and tensors[0].is_floating_point()
    return name in _ARITHMETIC or name in _SELECTING


def _is_in_place(function: Any) -> bool:
    name = function.__name__
    return name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


def _are_wide(tensors: list[Tensor]) -> bool:
    return all(x.dtype in (torch.float32, torch.float64) for x in tensors)


def _promoting(name: str, operands: list[Any]) -> list[Tensor]:
    """The tensors that decide the type in which the op computes."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    return tensors[:1] if name in _FILLING else tensors


def _factory_dtype(args: Any, kwargs: dict[str, Any]) -> torch.dtype:
    like = args[0].dtype if args and isinstance(args[0], Tensor) else torch.get_default_dtype()
    return kwargs.get("dtype") or like


def _filled(name: str, args: Any, kwargs: dict[str, Any], as_tensor: _AsTensor) -> Tensor:
    like = args[0] if isinstance(args[0], Tensor) else None
    device = kwargs.get("device") or (torch.get_default_device() if like is None else like.device)
    value = as_tensor(args[-1], torch.empty(0, device=device).device)
    options = {"dtype": _factory_dtype(args, kwargs), "device": device}
    if name == "full_like" and like is not None:
        return torch.empty_like(like, **options).copy_(value)
    return torch.empty(args[-2] if name.endswith("full") else (), **options).copy_(value)


def call_with_tensors(
    function: Any, args: Any, kwargs: dict[str, Any], is_number: _IsNumber, as_tensor: _AsTensor
) -> Any:
    """The call, with what `as_tensor` gives, in double precision, for each operand that `is_number`."""
    if (name := _name(function)) in _FACTORIES:
        return _filled(name, args, kwargs, as_tensor)
    operands = [*args, *kwargs.values()]
    tensors = _promoting(name, operands)
    floats = [x for x in tensors if x.is_floating_point()]
    dtype = torch.result_type(floats[0], floats[-1]) if floats else torch.get_default_dtype()
    is_narrow_factor = name in _SCALING and dtype.itemsize < 4
    device = next((x.device for x in tensors if x.device.type != "cpu"), tensors[0].device)

    def convert(operand: Any) -> Any:
        if is_number(operand):
            return as_tensor(operand, device).to(torch.float32 if is_narrow_factor else dtype)
        # `clamp` takes two numbers or two tensors.
        if name in ("clamp", "clip") and type(operand) in (int, float):
            return torch.full((), operand, dtype=dtype, device=device)
        return operand

    args, kwargs = [*map(convert, args)], {key: convert(value) for key, value in kwargs.items()}
    if "alpha" in kwargs:
        args[1] = args[1] * kwargs.pop("alpha")
    result = function(*args, **kwargs)
    return result.to(dtype) if is_narrow_factor else result
