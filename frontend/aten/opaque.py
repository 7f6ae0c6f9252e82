"""Imports any op as it is, with a rule if one is known."""

from collections.abc import Sequence
from typing import Any

import torch

from ... import torch_internals as internals
from ...dialects.literals import PortRef, Scalar, TorchName
from ...dialects.ops import Value, type_of
from ...dialects.primitives import Opaque
from ...dialects.primitives.opaque import points
from ...errors import IRError, ShardingError
from ...sharding.sizes import Size, divide
from .. import schemas
from ..errors import located
from ..trace import AtenCall, Traced
from .context import Context, dense_order
from .rules import Site, rule_for
from .user_rules import registered_rule


def _literal(argument: Any, operands: list[Value]) -> object:
    """An argument as the IR holds it. Tensors are moved to `operands`."""
    if isinstance(argument, Value):
        operands.append(argument)
        return PortRef(len(operands) - 1)
    if isinstance(argument, list | tuple):
        return tuple(_literal(item, operands) for item in argument)
    if isinstance(argument, torch.device):
        return TorchName("device")
    if isinstance(argument, torch.dtype | torch.layout | torch.memory_format):
        return TorchName(str(argument).removeprefix("torch."))
    return Scalar.of(argument) if isinstance(argument, bool | float | complex) else argument


def _flops_per_point(site: Site, factors: str) -> Size:
    """The assumed cost of each point of an op. One with a user's rule is taken to be worth splitting."""
    if site.flops != 0 and factors:
        return divide(site.flops, points(factors, site.operands, site.results)) or 2
    return 2 if registered_rule(site.op) else 0


def import_opaque(b: Context, call: AtenCall, arguments: list[Any]) -> Sequence[Value]:
    op, operands = call.op, []
    schema = internals.schema(op).arguments
    named = {spec.name: _literal(argument, operands) for spec, argument in zip(schema, arguments)}
    if "device" in named:
        named["device"] = TorchName("device")
    if "pin_memory" in named:
        named["pin_memory"] = None
    results = tuple(b.type_of(result) for result in call.results if result)
    site = Site(op, named, [type_of(value) for value in operands], results)
    is_plain = not call.mutates and call.stream is None
    factors = "" if call.binds else registered_rule(op) or (rule_for(site) if is_plain else "")
    traced: list[Traced] = list(call.operands())
    mutated = [
        item
        for spec in schemas.written_indices(op, arguments)
        for item in schemas.flattened(named[schema[spec].name])
    ]
    picks = tuple(index for index, result in enumerate(call.results) if result)
    if call.stream is not None:
        operands.append(b.constant(0, "i64") if call.is_seeded else b.seed)
    primitive = Opaque(
        target=f"{op.namespace}.{op.__name__}",
        arguments=tuple(named[spec.name] for spec in schema if not spec.kwarg_only),
        operands=tuple(map(type_of, operands)),
        results=results,
        keywords=tuple(
            (spec.name, named[spec.name])
            for spec in schema
            if spec.kwarg_only
            and named[spec.name] is not schemas.DEFAULT
            and (
                named[spec.name] is not None or not spec.has_default_value() or spec.default_value is not None
            )
        ),
        factors=factors,
        picks=None if len(picks) == len(call.results) and not call.mutates else picks,
        mutates=tuple(item.port for item in mutated if isinstance(item, PortRef)),
        # Kernels may rely on the order in memory that eager gave them. Pointwise ones never do.
        orders=()
        if site.is_pointwise or len(traced) != len(site.operands)
        else tuple(map(dense_order, traced)),
        aliases=schemas.info_of(op).is_view or op.namespace != "aten",
        stream=call.stream,
        binds=tuple(call.binds),
        flops_per_point=_flops_per_point(site, factors),
    )
    try:
        return b.emit(primitive, *operands)
    except IRError as error:
        remedy = "Correct it in sw.register_rule." if registered_rule(op) else ""
        raise ShardingError(located(f"cannot import {op}: {error}", call.origin, remedy)) from None
