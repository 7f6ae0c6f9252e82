"""Turns a module's parameters into DTensors, and keeps optimizers and state dicts working with them."""

import gc
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ... import patches
from ... import torch_internals as internals
from ...errors import ShardingError, UnsupportedError
from ...sharding.tensor_type import Layout
from ..comm.communicator import Communicator
from ..step.accumulation import drop_cleared
from . import aliases
from .aliases import Mirror
from .dtensors import whole_of
from .forms import ParameterRule, contents_of
from .references import current, pass_on
from .subclasses import distribute, in_layout, like
from .views import tensor_with
from .whole import WholeDTensor, as_parameter


class ParameterTracker:
    """Tracks the parameters that are replaced or laid out anew, anywhere in the process.

    `version` grows with each such change, and `replacements` maps an old parameter to its new one.
    Before an optimizer's step, `communicators` are checked for gradients that they still hold back.
    """

    version = 0
    replacements: Any = WeakIdKeyDictionary()
    communicators: ClassVar["weakref.WeakSet[Communicator]"] = weakref.WeakSet()
    _seen_by: ClassVar[MutableMapping[Optimizer, tuple[int, int]]] = weakref.WeakKeyDictionary()

    @classmethod
    def note_change(cls, optimizers: Iterable[Optimizer] = ()) -> None:
        if not cls.version:
            patches.before_optimizer_steps(cls._before_step)
        cls.version += 1
        for optimizer in optimizers:
            rebind(optimizer)

    @classmethod
    def _before_step(cls, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            untraced: Any = torch.compiler.disable(cls._before_step)
            untraced(optimizer, args, kwargs)
            return
        if cls._seen_by.get(optimizer) != (state := (cls.version, len(optimizer.param_groups))):
            cls._seen_by[optimizer] = state
            rebind(optimizer)
        for rt in cls.communicators:
            drop_cleared(rt)
            if rt.held and rt.syncing:
                name = next(iter(rt.held))
                rt.held.clear()
                raise UnsupportedError(
                    f"the gradient of {name!r} was accumulated under no_sync and never sent, so it is "
                    "dropped.\n"
                    "  Run the last backward of each step outside no_sync."
                )


WholeDTensor.on_resize = ParameterTracker.note_change


def rebind(optimizer: Optimizer) -> None:
    """Point an optimizer at the replacements of its parameters, and lay its state out as they are."""
    for group in getattr(optimizer, "param_groups", ()):
        for index, old in enumerate(group["params"]):
            new = group["params"][index] = ParameterTracker.replacements.get(old, old)
            if old in optimizer.state and isinstance(new, DTensor):
                optimizer.state[new] = {
                    key: like(value.to(new.device), new) if _is_per_element(key, value, new) else value
                    for key, value in optimizer.state.pop(old).items()
                }


def _is_per_element(key: object, value: object, parameter: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == parameter.shape and key != "step"


def _live(cls: type) -> list[Any]:
    """All objects of a class in the process."""
    return [item for item in gc.get_objects() if issubclass(type(item), cls)]


def _from_first_rank(tensor: Tensor, rt: Communicator) -> Tensor:
    """The first rank's value, as in DDP, so that ranks that initialized differently train one model."""
    whole = whole_of(tensor)
    if whole.is_meta or isinstance(tensor, DTensor):
        return whole
    copy = whole.to(rt.device, memory_format=torch.contiguous_format, copy=True)
    return rt.from_first(copy, rt.mesh.axes, "the initial weights")


def _sharded_twin(old: Tensor, layout: Layout, device_mesh: DeviceMesh, rule: ParameterRule) -> Tensor | None:
    """Another module's parameter that had the very memory of `old`, if the two can share their shards."""

    def plan_of(layout: Layout, device_mesh: DeviceMesh, rule: Any) -> tuple[object, ...]:
        return {axis for axis, _ in layout if axis in rule.local_axes}, device_mesh, rule

    for mirror in aliases.mirrors_of(old):
        form = mirror.sharded.contents.home
        is_alike = plan_of(form.layout, form.device_mesh, form.rule) == plan_of(layout, device_mesh, rule)
        if is_alike and mirror.is_exactly(old):
            return mirror.sharded
    return None


def _require_shareable(name: str, old: Tensor, *plan: Any) -> None:
    if old.requires_grad and isinstance(old, aliases.ParameterAlias) and _sharded_twin(old, *plan) is None:
        raise ShardingError(
            f"{name!r} shares its memory with a parameter that is sharded already, with another shape or "
            "plan, and sharding it too would untie them.\n  Clone it, or load it without assign=True."
        )


@torch.inference_mode(False)
@torch.no_grad()
def _replacement(
    old: nn.Parameter,
    layout: Layout,
    device_mesh: DeviceMesh,
    rt: Communicator,
    rule: ParameterRule,
    mirrors: list[Mirror],
) -> nn.Parameter:
    """The sharded form of `old`. If other tensors share its storage, `mirrors` gets one for it."""
    twin = _sharded_twin(old, layout, device_mesh, rule)
    aliases.refresh(old)
    aliases.release(old)
    if twin is not None:
        relayout(new := nn.Parameter(twin, old.requires_grad), layout, device_mesh, rule)  # pyright: ignore
    else:
        whole = _from_first_rank(old, rt)
        new = nn.Parameter(distribute(whole, layout, device_mesh, rule), old.requires_grad)
        if aliases.has_plain_memory(old) and internals.storage_users(old) > 1:
            if not torch.equal(old, whole := whole.to(old.device)):
                old.data.copy_(whole)
            mirrors.append(Mirror(old.detach(), new.detach()))
    vars(new).update(vars(old))
    if old.grad is not None:
        new.grad = distribute(_from_first_rank(old.grad, rt), layout, device_mesh, rule)
    pass_on(old, new)
    ParameterTracker.replacements[old] = new
    return new


# A first call may come in inference mode, whose tensors could never be trained.
@torch.inference_mode(False)
@torch.no_grad()
def relayout(parameter: DTensor, layout: Layout, device_mesh: DeviceMesh, rule: ParameterRule) -> None:
    """Change a parameter's layout in place, so that all who hold the parameter keep holding it."""
    if (changed := in_layout(parameter, layout, device_mesh, rule)) is not parameter:
        gradient, parameter.grad = parameter.grad, None
        if (contents := contents_of(parameter)) is not None and contents.form is not None:
            # Its `.data`, its views and earlier state dicts have these very contents.
            contents.move(changed.contents.local, changed.contents.home)  # pyright: ignore
            changed = tensor_with(contents)
        internals.become(parameter, changed)
        as_parameter(parameter)
        parameter.grad = None if gradient is None else like(gradient, parameter)
        ParameterTracker.note_change()


def distribute_parameters(
    module: nn.Module,
    layouts: Mapping[int, Layout],
    device_mesh: DeviceMesh,
    rt: Communicator,
    rule: ParameterRule,
) -> None:
    """Make DTensors of the parameters whose ids are the keys of `layouts`. Ties are kept."""
    # Holding them keeps their ids their own.
    replaced: list[nn.Parameter] = []
    mirrors: list[Mirror] = []
    for name, old in module.named_parameters():
        if id(old) in layouts:
            _require_shareable(name, old, layouts[id(old)], device_mesh, rule)
    for owner in module.modules():
        for name, old in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            if id(old) not in layouts:
                continue
            # Another module that shares the parameter may have had it replaced.
            if isinstance(new := current(old), DTensor):
                relayout(new, layouts[id(old)], device_mesh, rule)
            else:
                new = _replacement(old, layouts[id(old)], device_mesh, rt, rule, mirrors)
            if new is not old:
                replaced.append(old)
                setattr(owner, name, new)
            if not getattr(owner, "_loads_whole_tensors", False):
                owner.register_load_state_dict_pre_hook(_accept_whole_tensors)
                vars(owner)["_loads_whole_tensors"] = True
    if mirrors := _still_shared(mirrors):
        patches.unfreeze_gc()
        aliases.follow_all(mirrors, _live(Tensor))
    if replaced:
        # An optimizer's next step is too late to rebind it for `zero_grad` or `unscale_`.
        ParameterTracker.note_change(_live(Optimizer))


def _still_shared(mirrors: list[Mirror]) -> list[Mirror]:
    """Those whose storage holds more than mirrors, unlike a file that was mapped for the module alone."""
    counts = Counter(internals.storage_id(mirror.memory) for mirror in mirrors)
    return [m for m in mirrors if internals.storage_users(m.memory) > counts[internals.storage_id(m.memory)]]


def install(module: nn.Module, values: Mapping[int, Tensor]) -> None:
    """Give the module's tensors, by their ids, these values. Parameters stay the objects that they are."""
    for parameter in module.parameters():
        if id(parameter) in values:
            internals.move_into(parameter, nn.Parameter(values[id(parameter)], parameter.requires_grad))
            if isinstance(parameter, WholeDTensor):
                as_parameter(parameter)
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
            if id(buffer) in values:
                setattr(owner, name, values[id(buffer)])


def share_buffers(module: nn.Module, rt: Communicator) -> None:
    for buffer in module.buffers():
        if not buffer.is_meta and not isinstance(buffer, DTensor):
            shared = _from_first_rank(buffer, rt)
            if buffer.device != shared.device or not torch.equal(buffer, shared):
                buffer.data = shared


def _accept_whole_tensors(module: nn.Module, state: dict[str, Any], prefix: str, *details: object) -> None:
    """A hook with which `load_state_dict` takes plain tensors, and DTensors in any layout."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if isinstance(parameter, DTensor) and isinstance(value, Tensor) and value.shape == parameter.shape:
            for mirror in aliases.mirrors_of(value):
                if mirror.sharded.contents is contents_of(parameter) and mirror.is_exactly(value):
                    # Its own entry in a state dict from before sharding, so nothing is sent or changed.
                    value = mirror.sharded.detach()
            on_device = (
                value if parameter.is_meta or isinstance(value, DTensor) else value.to(parameter.device)
            )
            state[prefix + name] = like(on_device, parameter)
