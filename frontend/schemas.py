"""What an ATen op's schema says: which operands it writes or views, and its form without mutation."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from .. import torch_internals as internals
from .trace import aten

LITERAL_TYPES = (
    type(None),
    int,
    float,
    complex,
    str,
    torch.SymInt,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)

# These update their running statistics in training, and their schemas do not say so.
_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)


class SchemaInfo(NamedTuple):
    """How an op treats its operands. `functional` is its form without mutation, if it has one."""

    is_view: bool
    only_inspects: bool
    changes_metadata: bool
    written: tuple[int, ...]
    out_names: tuple[str, ...]
    functional: Any


def _signature(arguments: list[Any]) -> list[tuple[str, str, bool]]:
    return [(argument.name, str(argument.type), argument.kwarg_only) for argument in arguments]


def _functional_form(op: Any, written: list[Any]) -> Any:
    """The overload that returns what `op` writes, and takes the same arguments otherwise."""
    schema = internals.schema(op)
    name = schema.name.partition("::")[2]
    if not all(argument.is_out for argument in written):
        if len(written) > 1 or written[0].name != schema.arguments[0].name:
            return None
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    wanted = _signature([argument for argument in schema.arguments if not argument.is_out])
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    for overload in [getattr(packet, key) for key in packet.overloads()] if packet else ():
        fits = _signature(internals.schema(overload).arguments) == wanted and len(
            internals.schema(overload).returns
        ) == len(written)
        if (
            fits
            and not internals.schema(overload).is_mutable
            and "Tensor" in str(internals.schema(overload).returns[0].type)
        ):
            return overload
    return None


@cache
def info_of(op: Any) -> SchemaInfo:
    schema = internals.schema(op)
    indices = [i for i, arg in enumerate(schema.arguments) if arg.alias_info and arg.alias_info.is_write]
    written = [schema.arguments[index] for index in indices]
    returns_tensors = any("Tensor" in str(item.type) for item in schema.returns)
    return SchemaInfo(
        is_view=not written and any(item.alias_info for item in schema.returns),
        only_inspects=bool(schema.returns) and not returns_tensors and not written,
        changes_metadata=torch.Tag.inplace_view in op.tags,
        written=tuple(indices),
        out_names=tuple(argument.name for argument in written if argument.is_out),
        functional=_functional_form(op, written) if written else None,
    )


def in_order(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument of the schema, in its order."""
    return [*args, *[kwargs.get(name, default) for name, default in _defaults(op)[len(args) :]]]


@cache
def _defaults(op: Any) -> list[tuple[str, Any]]:
    return [(argument.name, _default(argument)) for argument in internals.schema(op).arguments]


def _default(argument: Any) -> Any:
    # A schema holds these as bare integers.
    is_enum = any(kind in str(argument.real_type) for kind in ("ScalarType", "MemoryFormat", "Layout"))
    return DEFAULT if is_enum and argument.default_value is not None else argument.default_value


class _Default(str):
    """Stands for a default that must be left for the op to fill in."""


DEFAULT = _Default("default")


def flattened(value: object) -> list[Any]:
    return (
        [leaf for item in value for leaf in flattened(item)] if isinstance(value, list | tuple) else [value]
    )


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(change, item) for item in value])
    return {key: map_tensors(change, item) for key, item in value.items()} if type(value) is dict else value


def written_indices(op: Any, arguments: list[Any]) -> tuple[int, ...]:
    if op in _BATCH_NORMS or op is aten._native_batch_norm_legit.default:
        return (3, 4) if arguments[5] else ()
    return info_of(op).written


def written_tensors(op: Any, arguments: list[Any]) -> list[torch.Tensor]:
    written = [arguments[index] for index in written_indices(op, arguments)]
    return [item for item in flattened(written) if item is not None]


def draws_random_numbers(op: Any, arguments: list[Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    named = {argument.name: value for argument, value in zip(internals.schema(op).arguments, arguments)}
    return named.get("dropout_p", named.get("dropout")) != 0
