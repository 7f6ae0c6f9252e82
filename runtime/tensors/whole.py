"""`WholeDTensor`: a parameter, gradient or optimizer state that eager code may take for the whole tensor.

Such a tensor has one value on all ranks, and a plain tensor may have one for each rank. So an op on both
gives a plain tensor, and a plain gradient is averaged when it reaches a parameter.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor, Replicate

from ... import patches
from ... import torch_internals as internals
from ...sharding.tensor_type import Layout
from ..comm.rendezvous import Rendezvous
from ..comm.sections import SECTIONS
from . import updates
from .derivations import is_differentiating
from .dispatch import plain
from .dtensors import blocks_of, type_with, whole_of
from .forms import Contents, ParameterRule, ShardForm, ViewContents, contents_of, form_of
from .gathered import from_first_rank
from .held import HeldDTensor
from .references import current
from .repeats import has_joined_ranks, route_apart
from .requests import RETURNED, fate_at
from .routing import route_of
from .scaler import UNSCALE, unscale
from .sources import named
from .views import tensor_with

_DATA: Any = Tensor.data
_REQUIRES_GRAD: Any = Tensor.requires_grad
# These functions take the shape of `to_local()` for that of the layer, which here computes as a whole one.
_LAYER_SIZERS = {("peft.tuners.tuners_utils", "_get_in_out_features")}


class _FlatContext(tuple[Any, ...]):
    """What a flattened DTensor keeps beside its shard. `torch.compile` insists on that very tuple."""

    layout: Layout
    rule: ParameterRule | None


class WholeDTensor(DTensor):
    """A DTensor in any layout, on which each op gives what it would on the whole tensor.

    Its placements name the dimensions that are split. `pieces` says how, also for fused q, k and v or
    uneven heads, which placements cannot express.
    """

    __slots__ = ()
    contents: Contents
    # Called when a parameter gets another shape, which no program's guard looks at.
    on_resize: ClassVar[Any] = None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (Rendezvous.apart or is_differentiating()) and not SECTIONS.depth:
            return route_apart(func, args, kwargs or {})
        return route_of(func)(func, args, kwargs or {})

    @property
    def pieces(self) -> Layout:
        return self._caught_up().contents.home.layout

    @property
    def placements(self) -> tuple[Any, ...]:
        return internals.spec_of(self._caught_up()).placements

    def _caught_up(self) -> "WholeDTensor":
        """Itself, with the shard and the placements that it has since its parameter was last laid out."""
        contents = self.contents
        if contents.is_parameter and contents.form and internals.local_of(self) is not contents.local:
            internals.become(self, tensor_with(contents))
        return self

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: Any) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        is_parameter, form, origin = self.contents.is_parameter, self.contents.home, self.contents.origin
        theirs = contents_of(value := current(value))
        if theirs is None or theirs.form is not form:
            whole = whole_of(value)
            if is_parameter and (theirs is None or theirs.root.form is None):
                whole = from_first_rank(whole.clone(memory_format=torch.contiguous_format), form)
            form = form if whole.shape == form.shape else _resized(form, tuple(whole.shape))
            value = form.wrap(form.take(whole))
        if is_parameter and form is not self.contents.home and WholeDTensor.on_resize:
            WholeDTensor.on_resize()
        internals.set_data(self, value)
        internals.become(self, value)
        self.contents.is_parameter |= is_parameter
        self.contents.origin = origin or self.contents.origin

    def requires_grad_(self, mode: bool = True) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        super().requires_grad_(mode)
        if self.is_leaf:
            as_parameter(self)
        return self

    requires_grad: Any = property(_REQUIRES_GRAD.__get__, lambda self, mode: _set_requires_grad(self, mode))

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        if grad_placements is not None and torch.is_grad_enabled() and self.requires_grad:
            return _AsDTensor.apply(self).full_tensor(grad_placements=grad_placements)  # pyright: ignore
        return torch.alias_copy(self)

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> DTensor:
        mesh = self.device_mesh
        whole = DTensor.from_local(self.full_tensor(), mesh, [Replicate()] * mesh.ndim)
        return whole.redistribute(device_mesh, placements, **options)

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        contents, caller = self.contents, sys._getframe(1)
        if (caller.f_globals.get("__name__"), caller.f_code.co_name) in _LAYER_SIZERS:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        if contents.form is None:
            return self.full_tensor() if self.requires_grad else contents.whole()
        if not torch.is_grad_enabled():
            return contents.local
        return _ToLocal.apply(self, grad_placements)  # pyright: ignore[reportReturnType]

    def tolist(self) -> Any:
        return self.contents.whole().tolist()

    # `torch.tensor([norm, ...])` calls these with dispatch turned off.
    def __float__(self) -> float:
        return float(self.contents.whole())

    def __int__(self) -> int:
        return int(self.contents.whole())

    def __index__(self) -> int:
        return self.contents.whole().__index__()

    def __bool__(self) -> bool:
        return bool(self.contents.whole())

    def numpy(self, *, force: bool = False) -> Any:
        whole = self.contents.whole().detach().requires_grad_(self.requires_grad)
        return whole.numpy(force=force)

    def __format__(self, format_spec: str) -> str:
        is_number = not self.dim() and not self.is_meta and not self.contents.root.home.split_axes
        return format(self.contents.whole().item() if is_number else repr(self), format_spec)

    def __repr__(self) -> str:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Sends nothing, so that one rank alone may print it."""
        root = self.contents.root
        if not root.home.split_axes:
            return f"WholeDTensor({self.contents.whole()!r})"
        what = "" if root is self.contents else f"a view {list(self.shape)} of "
        whole = root.home.type._replace(dtype=type_with(root.local).dtype)
        return f"WholeDTensor({what}{whole}, local_tensor={root.local})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            return super().__deepcopy__(memo)
        with torch.no_grad():
            twin = memo[id(self)] = self.clone()
        Tensor.requires_grad_(twin, self.requires_grad)
        attributes = {name: value for name, value in vars(self).items() if name != "contents"}
        vars(twin).update(copy.deepcopy(attributes, memo))
        twin.grad = copy.deepcopy(self.grad, memo)
        return as_parameter(twin) if self.contents.is_parameter else twin

    def __getstate__(self) -> Any:
        contents = self.contents
        form, attributes = contents.home, {k: v for k, v in vars(self).items() if k != "contents"}
        attributes |= {"pieces": form.layout, "rule": form.rule and tuple(form.rule)}
        local = contents.local if contents.form else contents.whole().contiguous()
        return attributes, internals.dtensor_slots(local, form.spec(local.dtype))

    def __reduce_ex__(self, proto: Any) -> Any:
        if type(self) is not WholeDTensor:
            return self.detach().clone().__reduce_ex__(proto)
        return super().__reduce_ex__(proto)

    def __setstate__(self, state: Any) -> None:
        # One that is unpickled may be the first of the process.
        patch_dtensor()
        attributes = dict(state[0])
        layout, rule = attributes.pop("pieces"), attributes.pop("rule", None)
        internals.restore_attributes(self, (attributes, state[1]))
        form = form_of(tuple(self.shape), layout, self.device_mesh, rule and ParameterRule(*rule))
        self.contents = Contents(internals.local_of(self), form)
        if isinstance(self, torch.nn.Parameter) or self.requires_grad:
            as_parameter(self)

    def __tensor_flatten__(self) -> Any:
        inner, context = super().__tensor_flatten__()
        context = _FlatContext(context)
        context.layout, context.rule = self.pieces, self.contents.home.rule
        return inner, context

    @staticmethod
    def __tensor_unflatten__(
        inner_tensors: Any, flatten_spec: Any, outer_size: Any, outer_stride: Any
    ) -> Any:
        context, layout, rule = tuple(flatten_spec), flatten_spec.layout, flatten_spec.rule
        usual = DTensor.__tensor_unflatten__(inner_tensors, context, outer_size, outer_stride)
        tensor = form_of(tuple(map(int, outer_size)), layout, usual.device_mesh, rule).wrap(
            internals.local_of(usual)
        )
        return Tensor.requires_grad_(tensor, usual.requires_grad)

    def _blocks(self) -> Iterator[tuple[torch.Size, Tensor]]:
        """What the checkpointer reads and writes: each block's offsets, and a view of it."""
        local = self.contents.local if self.contents.form else self.contents.whole()
        if not local.numel():
            # The checkpointer knows a tensor only by its blocks, and so needs one for an empty tensor too.
            yield from () if self.numel() else [(torch.Size([0] * self.dim()), local)]
            return
        for place, local_place in blocks_of(self):
            yield torch.Size(run.start for run in place), local.detach()[local_place]

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(offsets, block.shape) for offsets, block in self._blocks()]

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(self.contents.root.local)
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(block for offsets, block in self._blocks() if offsets == index.offset)


class ViewDTensor(WholeDTensor):
    """A view of a `WholeDTensor`. It has no shard, so code that asks for one gets the whole view."""

    __slots__ = ()
    _local_tensor: Any = property(lambda self: self.contents.whole(), lambda self, value: None)


ShardForm.tensor_class, ShardForm.view_class = WholeDTensor, ViewDTensor


def _resized(form: ShardForm, shape: tuple[int, ...]) -> ShardForm:
    """A form for another shape, split as before where that does not depend on the sizes."""
    keeps = len(shape) == len(form.shape) and not any(placement.parts for _, placement in form.layout)
    return form_of(shape, form.layout if keeps else (), form.device_mesh, form.rule)


def _set_requires_grad(tensor: WholeDTensor, mode: bool) -> None:
    _REQUIRES_GRAD.__set__(tensor, mode)
    if mode and tensor.is_leaf:
        as_parameter(tensor)


def is_derived(tensor: Tensor | None) -> bool:
    """Whether eager code has made this of parameters. A compiled call takes it as a plain tensor."""
    is_whole = isinstance(tensor, WholeDTensor) and not isinstance(tensor, torch.nn.Parameter)
    return is_whole and tensor.contents.home.rule is not None  # pyright: ignore


class _GradientHook:
    """A parameter's first hook. It makes a gradient of any kind the mean, laid out like the parameter."""

    __torch_unserializable__ = True

    def __init__(self, attributes: dict[str, Any]) -> None:
        # The parameter's own, since holding the parameter would keep it alive.
        self.attributes = attributes

    def __call__(self, gradient: Any) -> Any:
        contents = self.attributes["contents"]
        is_laid_out = type(gradient) is WholeDTensor and gradient.contents.form is contents.home
        if gradient is None:
            return None
        if not is_laid_out or has_joined_ranks():
            gradient = _Average.apply(gradient, contents.home, contents, torch.is_grad_enabled())
        gradient.contents.origin = contents.origin
        return gradient


def as_parameter(tensor: Any) -> Any:
    """Make a leaf keep its layout whatever is written to it, and take gradients by the plan's rule."""
    contents = tensor.contents
    if isinstance(contents, ViewContents) or contents.form is not None:
        contents.is_parameter = contents.is_parameter or contents.home.rule is not None
        internals.set_first_hook(tensor, _GradientHook(vars(tensor)))
    return tensor


class _Average(torch.autograd.Function):
    """Turns each rank's own gradient into its shard of the mean. That is also its own derivative."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, form: ShardForm, of: Contents | None, has_graph: bool) -> Tensor:
        ctx.form, theirs = form, contents_of(gradient)
        whole = whole_of(gradient.to_dense() if gradient.is_sparse else gradient)
        is_shared = theirs is not None and theirs.root.form is not None
        if is_shared and not has_joined_ranks():
            return form.wrap(form.take(whole))
        source = named(of, form.rt.everyone)
        return form.wrap(form.averaged(whole, source, partial(_obstacle, source, form, has_graph)))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _Average.apply(grads[0], ctx.form, None, True).full_tensor(), None, None, None  # pyright: ignore


def _obstacle(source: Any, form: ShardForm, has_graph: bool) -> str:
    """Why the gradient of the parameter `source` cannot be put off until backward ends, if it cannot."""
    node = get_gradient_edge(source.tensor(form.rt.everyone)).node
    return RETURNED if has_graph or fate_at(node) == "returned" else ""


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: WholeDTensor, placements: Any) -> Tensor:
        ctx.form, ctx.placements = tensor.contents.form, placements
        return tensor.contents.local.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        form, local = ctx.form, grads[0]
        if ctx.placements is None:
            return form.wrap(form.averaged_replicas(local)), None
        for axis, placement in zip(form.rt.mesh.axes, ctx.placements):
            if placement.is_partial():
                (local,) = form.rt.all_reduce(axis, [local.contiguous()], [placement.reduce_op], 0).wait()
        return form.wrap(local), None


class _AsDTensor(torch.autograd.Function):
    """The whole tensor as torch's own DTensor, for a caller who gives the gradient's placements."""

    @staticmethod
    def forward(ctx: Any, tensor: WholeDTensor) -> Tensor:
        ctx.form = form = tensor.contents.home
        return plain(form.unsplit(form.shape).wrap(tensor.full_tensor()))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return ctx.form.wrap(ctx.form.take(whole_of(grads[0])))


def _swap(first: Tensor, second: Tensor, swap: Callable[[Tensor, Tensor], None]) -> None:
    """Swap two tensors for `Module.to`, which leaves a plain parameter its hooks and attributes."""
    first = current(first)
    if not isinstance(first, WholeDTensor) or not isinstance(second, WholeDTensor):
        swap(first, second)
    elif first.device == second.device:
        first.data, second.data = second.data, first.data
    else:
        attributes = {name: value for name, value in vars(first).items() if name != "contents"}
        is_parameter = first.contents.is_parameter
        internals.keeping_hooks(first, lambda: swap(first, second))
        vars(first).update(attributes)
        if is_parameter:
            as_parameter(first)


@cache
def patch_dtensor() -> None:
    """Patch torch for our DTensors, when the first is made: a process that has none is left alone."""
    patches.override_dtensor_op(UNSCALE, unscale)
    patches.allow_foreach(WholeDTensor)
    patches.dispatch_to_subclasses(WholeDTensor, ViewDTensor, HeldDTensor)
    patches.override_swap(_swap)
    patches.shorten_updates(updates.total_norm, updates.scale, updates.adam)
