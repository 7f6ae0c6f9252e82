"""What the ranks must agree about, and the error that names the first difference."""

import hashlib
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ... import torch_internals as internals
from ...dialects.func import FuncOp
from ...dialects.literals import format_fields
from ...dialects.ops import Value, types_of
from ...errors import RankError
from ...frontend.capture import Capture
from ...frontend.origins import current_origin
from ...frontend.python.guards import autocast_state
from ...runtime.comm.rank_group import RankGroup
from ...runtime.tensors.dtensors import layout_of
from ...runtime.tensors.weights import contents
from ..plans import Solved
from ..settings import OPTIONS, Settings

# By what each is a fact about, such as "the plan".
Facts: TypeAlias = dict[str, str]

# Addresses and the numbers of devices differ between ranks that agree.
_INCIDENTAL = re.compile(r"0x[0-9a-f]+|(?<=[a-z]):\d+|index=\d+")
_LONGEST_FACT = 200


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _of(path: str) -> str:
    return f"the module {path!r}" if path else "the module"


def _described(tensor: Tensor) -> str:
    if nn.parameter.is_lazy(tensor):
        return "without a shape"
    text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    placements = f" as {tensor.placements}" if isinstance(tensor, DTensor) else ""
    return text + placements + (" on the meta device" if tensor.is_meta else "")


def setup_facts(root: nn.Module | None, settings: Settings, has_examples: bool) -> Facts:
    # Each node may have its own copy of a plan file.
    plan = [replace(entry, file="") if isinstance(entry, Solved) else entry for entry in settings.plan]
    facts = {"the mesh": str(settings.mesh), "the plan": repr(plan)}
    facts |= {f"the option {name}": repr(getattr(settings, name)) for name in OPTIONS}
    facts["example_inputs"] = "given" if has_examples else "not given"
    if root is not None:
        for name, parameter in root.named_parameters():
            has_grad = parameter.grad is not None
            facts[f"the parameter {name!r}"] = _described(parameter) + (
                " with a gradient" if has_grad else ""
            )
        facts |= {f"the buffer {name!r}": _described(buffer) for name, buffer in root.named_buffers()}
        for path, module in root.named_modules():
            facts[_of(path)] = f"{type(module).__name__}({_INCIDENTAL.sub('', module.extra_repr())})"
    return facts


def mode_facts(module: nn.Module | None, path: str) -> Facts:
    facts = {
        "grad mode": "enabled" if torch.is_grad_enabled() else "disabled",
        "autocast": " ".join(str(dtype) for is_on, dtype in autocast_state() if is_on) or "off",
        "the default dtype": str(torch.get_default_dtype()),
    }
    if module is not None:
        for name, part in module.named_modules(prefix=path):
            facts[f"the mode of {_of(name)}"] = "training" if part.training else "eval"
        for name, parameter in module.named_parameters(path):
            facts[f"requires_grad of {name!r}"] = str(parameter.requires_grad)
    return facts


def _by_name(args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
    return {f"args[{i}]": x for i, x in enumerate(args)} | {f"kwargs[{k!r}]": x for k, x in kwargs.items()}


def argument_facts(args: Sequence[object], kwargs: Mapping[str, object]) -> Facts:
    """The facts about the arguments that are passed directly, without the values of tensors."""
    return {
        f"the input {name}": _described(value) if isinstance(value, Tensor) else repr(value)
        for name, value in _by_name(args, kwargs).items()
        if isinstance(value, Tensor | int | float | str | None)
    }


def _with_checksum(tensor: Tensor) -> str:
    checksum = 0
    for data in contents(tensor.detach().resolve_conj().resolve_neg().contiguous()):
        checksum = zlib.crc32(data, checksum)
    return f"{_described(tensor)} with values whose checksum is {checksum:08x}"


def checksum_facts(args: Sequence[object], kwargs: Mapping[str, object]) -> Facts:
    """Checksums of the dense tensors that are passed directly, for a call that has no capture."""
    return {
        f"the input {name}": _with_checksum(value)
        for name, value in _by_name(args, kwargs).items()
        if type(value) is Tensor and value.layout == torch.strided and not internals.is_transformed()
    }


def value_facts(capture: Capture, tensors: Sequence[Tensor], roles: Sequence[str]) -> Facts:
    """Checksums of the tensors in these `roles` that a call reads. A DTensor's shards are meant to differ."""
    facts = {}
    for item, tensor in zip(capture.inputs, tensors):
        if item.role in roles and layout_of(tensor) is None:
            name = f"input {item.name}" if item.role == "input" else f"tensor {item.name!r}"
            facts[f"the {name}"] = _with_checksum(tensor)
    return facts


def graph_facts(func: FuncOp) -> tuple[Facts, Facts]:
    """What each op computes, and where it comes from. Ranks that agree may differ in the latter."""
    numbers: dict[Value, str] = {value: f"%{index}" for index, value in enumerate(func.block.args)}
    parameters = [argument.name for argument in func.info.arguments if argument.role == "param"]
    ops, origins = {"the parameters that are read": str(parameters)}, {}
    texts: dict[object, str] = {}
    for index, op in enumerate(func.ops()):
        operands = ", ".join([numbers[value] for value in op.operands])
        for result in op.results:
            numbers[result] = f"%{len(numbers)}"
        if (form := op.form) not in texts:
            types = ", ".join(map(str, types_of(op.results)))
            texts[form] = f"{format_fields(op.primitive, skip=('kind',))} : {types}"
        if id(op.location) not in texts:
            texts[id(op.location)] = str(op.origin)
        label = f"op {index} of the graph"
        ops[label], origins[label] = f"{op.name} {operands} {texts[form]}", texts[id(op.location)]
    return ops, origins


def first_difference(ours: Facts, theirs: Facts) -> tuple[str, str, str] | None:
    """The subject of the first fact that differs, and its two forms."""
    for label in ours | theirs:
        if (pair := (ours.get(label, "absent"), theirs.get(label, "absent")))[0] != pair[1]:
            common = next((i for i, (a, b) in enumerate(zip(*pair)) if a != b), min(map(len, pair)))
            start = max(0, common - _LONGEST_FACT // 2)
            first, second = (("..." if start else "") + fact[start : start + _LONGEST_FACT] for fact in pair)
            return label, first, second
    return None


def require_same(
    rank_group: RankGroup,
    facts: Facts,
    remedy: str,
    *,
    about: str = "compare their calls",
    among: object = None,
    causes: Facts | None = None,
    origins: Facts | None = None,
) -> None:
    """Raise on all ranks if two with the same `among` have different facts.

    `causes` may differ as long as the facts do not, and otherwise explain them better.
    """
    if rank_group.rendezvous is None:
        return
    me, firsts = dist.get_rank(), dict[object, tuple[int, str]]()
    for rank, key, theirs in rank_group.gather((me, among, digest(facts)), about):
        other, expected = firsts.setdefault(key, (rank, theirs))
        if theirs != expected:
            details: Any = (causes or {}, facts, origins or {}) if me in (other, rank) else None
            first, second = filter(None, rank_group.gather(details, about))
            label, ours, theirs = (
                first_difference(first[0], second[0])
                or first_difference(first[1], second[1])
                or ("the order of the module's parts", "one way", "another")
            )
            raise RankError(
                f"the ranks disagree about {label}: it is {ours} on rank {other}, and {theirs} on rank "
                f"{rank}.\n  At {first[2].get(label) or current_origin({})}\n  {remedy}"
            )
