"""Sharding rules that users give to their own ops."""

from typing import Any

from ... import torch_internals as internals
from ...errors import IRError, ShardingError
from ...sharding.rules import split_rule_text

_rules: dict[Any, str] = {}


def register_rule(op: Any, rule: str) -> None:
    """Say how `op` can be split, for programs that are compiled from now on.

    `op` is a `torch.ops` operator or what `torch.library.custom_op` returned. `rule` names the
    dimensions of its tensor operands and results, as in `"b m k, k n -> b m n"`. A name that a
    result lacks is summed over. `_` is a dimension that is needed whole, and `...` stands for any
    number of leading ones.
    """
    op = internals.operator_of(op)
    if not isinstance(op, internals.OPERATORS):
        raise ShardingError(
            f"cannot give a rule to {op!r}, which is not an operator.\n"
            "  Pass torch.ops.namespace.name, or what torch.library.custom_op returned."
        )
    try:
        split_rule_text(rule if isinstance(rule, str) else repr(rule))
    except IRError as error:
        raise ShardingError(str(error)) from None
    _rules[op] = rule


def registered_rule(op: Any) -> str:
    return _rules.get(op) or _rules.get(op.overloadpacket, "")
