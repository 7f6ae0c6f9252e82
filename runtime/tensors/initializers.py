"""Runs a module's own initializers on whole tensors, with only those of the running op in memory.

Initializers see ordinary tensors and draw from one generator, so what they make does not depend on the
plan. A parameter that is out of use shrinks to the rank's shard, and is gathered if it is touched again.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_internals as internals
from ..comm.rank_group import RankGroup
from .dtensors import blocks_of, own_part, whole_of
from .subclasses import empty_on

aten: Any = torch.ops.aten

_OVERWRITES = {aten.normal_, aten.uniform_, aten.zero_, aten.fill_, aten.copy_}


class _Page:
    """A tensor `whole` that stands in for `original`. While it has no memory, its value is in `kept`."""

    def __init__(self, original: Tensor, is_wanted: bool, device: torch.device) -> None:
        self.original, self.is_wanted = original, is_wanted
        # Allocated before any whole tensor is filled, so that the heap is not left full of holes.
        self.kept = empty_on(original, device) if is_wanted else original
        self.whole = torch.empty(original.shape, dtype=original.dtype, device=device)
        self.has_value = not is_wanted and not original.is_meta
        self.is_written, self.is_complete = False, is_wanted and not original.numel()
        self.put_away()

    def bring_in(self, is_overwritten: bool) -> None:
        if self.whole.untyped_storage().nbytes() < self.whole.nbytes:
            self.whole.untyped_storage().resize_(self.whole.nbytes)
        if self.has_value and not is_overwritten:
            self.whole.data.copy_(whole_of(self.kept))
        elif not is_overwritten:
            # What no initializer sets shows afterwards.
            self.whole.data.fill_(torch.nan if self.is_wanted and self.whole.is_floating_point() else 0)

    def keep(self, value: Tensor) -> None:
        if self.is_wanted and value.shape == self.original.shape:
            local = own_part(self.kept)
            for place, local_place in blocks_of(self.kept):
                local[local_place] = value[place]
            self.has_value, self.is_complete = True, not value.isnan().any()

    def put_away(self) -> None:
        if self.is_written:
            self.keep(self.whole)
        self.is_written = False
        # A buffer is whole on every rank anyway, and a module may have kept a reference to it.
        if isinstance(self.original, nn.Parameter) and self.whole.untyped_storage().resizable():
            self.whole.untyped_storage().resize_(0)


class _Pager(internals.TorchDispatchMode):
    """Gives memory to the pages that each op uses, and takes it from the others."""

    def __init__(self, pages: Collection[_Page]) -> None:
        super().__init__()
        self.pages = {internals.storage_id(page.whole): page for page in pages}
        self.resident: list[_Page] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def _pages_in(self, values: Collection[Any]) -> list[_Page]:
        flat = [item for value in values for item in (value if isinstance(value, list) else [value])]
        found = (self.pages.get(internals.storage_id(item)) for item in flat if isinstance(item, Tensor))
        return list(dict.fromkeys(filter(None, found)))

    def keep_only(self, needed: Collection[_Page]) -> None:
        for page in self.resident:
            if page not in needed:
                page.put_away()
        self.resident = [page for page in self.resident if page in needed]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = internals.schema(func).arguments
        named = dict(zip((argument.name for argument in schema), args)) | (kwargs or {})
        needed = self._pages_in(named.values())
        written = self._pages_in(
            [named.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
        )
        if absent := [page for page in needed if page not in self.resident]:
            self.keep_only(needed)
            for page in absent:
                overwrites = func.overloadpacket in _OVERWRITES and written == needed
                page.bring_in(overwrites and args[0].numel() == page.whole.numel())
            self.resident += absent
        for page in written:
            page.is_written = True
        return func(*args, **(kwargs or {}))


def _inside_out(module: nn.Module, scheme: Any = None) -> Iterator[tuple[nn.Module, Any]]:
    """The modules, children first, each with the closest `_init_weights(module)` around it, if any."""
    own = getattr(module, "_init_weights", None)
    scheme = own if callable(own) and inspect.signature(own).parameters else scheme
    for child in module.children():
        yield from _inside_out(child, scheme)
    yield module, scheme


def _initializers(root: nn.Module, wanted: Collection[int]) -> list[tuple[nn.Module, Callable[[], object]]]:
    """The initializers in the order of construction: each layer's own, and then the model's scheme."""
    own, schemes = [], []
    for module, scheme in dict(_inside_out(root)).items():
        if any(id(tensor) in wanted for tensor in (*module.parameters(), *module.buffers())):
            for name in ("reset_parameters", "_reset_parameters", "_init_weights"):
                method = getattr(module, name, None)
                if callable(method) and method != scheme and _takes_nothing(method):
                    own.append((module, method))
            if scheme is not None:
                schemes.append((module, partial(scheme, module)))
    return own + schemes


def _takes_nothing(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True


@contextmanager
def _first_ranks_generator(group: RankGroup, advance: bool) -> Iterator[None]:
    """Give all ranks the first one's random state. One that was seeded otherwise gets its own back after."""
    device = group.device
    modules = [torch.random] if device.type == "cpu" else [torch.random, torch.get_device_module(device)]
    own = [module.get_rng_state() for module in modules]
    first = group.gather(own, "share a seed")[0]
    for module, state in zip(modules, first):
        module.set_rng_state(state)
    try:
        yield
    finally:
        for module, ours, theirs in zip(modules, own, first):
            if not advance or not torch.equal(ours, theirs):
                module.set_rng_state(ours)


def initial_values(
    root: nn.Module, wanted: Collection[int], group: RankGroup, last: Sequence[Callable[[Any], object]] = ()
) -> dict[int, Tensor]:
    """The values, by id, of those `wanted` tensors that the initializers, and then `last`, set in full.

    They are laid out as the module's tensors are, and the module is left as it was.
    """
    initializers = _initializers(root, wanted) + [(root, partial(function, root)) for function in last]
    pages: dict[int, _Page] = {}
    places: dict[nn.Module, list[tuple[dict[str, Any], str, _Page]]] = {}
    for module in root.modules():
        for table in internals.tensor_tables(module):
            for name, tensor in table.items():
                if tensor is not None:
                    page = pages.get(id(tensor)) or _Page(tensor, id(tensor) in wanted, group.device)
                    pages[id(tensor)] = page
                    places.setdefault(module, []).append((table, name, page))
    pager = _Pager(pages.values())

    def show(table: dict[str, Any], name: str, page: _Page) -> None:
        is_parameter = isinstance(page.original, nn.Parameter)
        table[name] = nn.Parameter(page.whole, page.original.requires_grad) if is_parameter else page.whole

    def take_assigned(module: nn.Module) -> None:
        """Keep the tensors that an initializer has assigned, where most write into the old ones."""
        for table, name, page in places.get(module, ()):
            now = table.get(name)
            if isinstance(now, Tensor) and internals.storage_id(now) not in pager.pages:
                pager.keep_only(())
                page.keep(now)
                show(table, name, page)

    everywhere = [place for own in places.values() for place in own]
    draws = any(page.is_wanted and isinstance(page.original, nn.Parameter) for page in pages.values())
    try:
        for place in everywhere:
            show(*place)
        with torch.no_grad(), _first_ranks_generator(group, advance=draws):
            for module, initialize in initializers:
                with pager, group.device:
                    initialize()
                for inner in module.modules():
                    take_assigned(inner)
            pager.keep_only(())
    finally:
        for table, name, page in everywhere:
            table[name] = page.original
    return {key: page.kept for key, page in pages.items() if page.is_complete}
