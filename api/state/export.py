"""`export`: writes a sharded module as a folder that plain PyTorch and Hugging Face open."""

import copy
import itertools
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.comm.rank_group import RankGroup
from ...runtime.progress import progress
from ...runtime.tensors import weights
from ...runtime.tensors.dtensors import whole_of
from ...runtime.tensors.lazy import LazyTensor
from ...sharding.paths import local_path
from . import adapters, conversions
from .materialize import persistent_tensors, require_values
from .staging import staged


def _write_weights(
    module: nn.Module, tensors: dict[str, Tensor], folder: Path, group: RankGroup, dtype: torch.dtype | None
) -> None:
    def stored(tensor: Tensor) -> torch.dtype:
        return dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype

    def lazy(name: str) -> LazyTensor:
        return LazyTensor.of(tensors[name], lambda box: wholes[name][box], [name])

    what, path, wholes = f"export to {folder.parent}", folder / weights.WEIGHTS, dict[str, Tensor]()
    with group.sharing_io_errors(what):
        written = conversions.for_files(module, {name: lazy(name) for name in tensors})
        # The widest first, so that every tensor is aligned.
        written = dict(sorted(written.items(), key=lambda item: -stored(item[1]).itemsize))
        shapes = {name: torch.empty(t.shape, dtype=stored(t), device="meta") for name, t in written.items()}
        if not group.rank:
            path.write_bytes(weights.header(shapes))
    with progress("Exporting", sum(shape.nbytes for shape in shapes.values()), not group.rank) as bar:
        for sources, items in itertools.groupby(written.items(), lambda item: item[1].sources):
            wholes.clear()
            wholes.update({name: whole_of(tensors[name]) for name in sources})
            with group.sharing_io_errors(what):
                for name, tensor in () if group.rank else items:
                    with path.open("ab") as file:
                        file.writelines(weights.contents(tensor.whole().to(stored(tensor))))
                    bar.update(shapes[name].nbytes)


def _write_configuration(module: Any, folder: Path, dtype: torch.dtype | None) -> None:
    if hasattr(getattr(module, "config", None), "save_pretrained"):
        config = copy.deepcopy(module.config)
        config.architectures = [type(module).__name__]
        config.dtype = dtype or getattr(module, "dtype", None)
        config.save_pretrained(folder)
    if hasattr(getattr(module, "generation_config", None), "save_pretrained"):
        module.generation_config.save_pretrained(folder)


def export(module: nn.Module, folder: str | os.PathLike[str], *, dtype: torch.dtype | None = None) -> None:
    """Write whole weights, and a Hugging Face model's configuration. Call it on all ranks.

    One tensor is gathered at a time, and the first rank writes it, as `dtype` if that is given.
    Of a `peft` model, the adapters are written.
    """
    group, what = RankGroup.of(module), f"export to {folder}"
    with group.sharing_io_errors(what):
        folder = local_path(folder)
        require_values(module, "export")
    if adapters.is_wrapper(module):
        adapters.export(module, folder, group, dtype)
        return
    # `from_pretrained` ties weights again by itself, and `load_state_dict` needs every name.
    tied = getattr(module, "all_tied_weights_keys", None) or {}
    tensors = {
        name: tensor
        for tensor, names in persistent_tensors(module)
        for name in names
        if tied.get(name) not in names
    }
    with staged(folder, group, what, outdated=[weights.INDEX]) as unfinished:
        _write_weights(module, tensors, unfinished, group, dtype)
        with group.sharing_io_errors(what):
            if not group.rank:
                _write_configuration(module, unfinished, dtype)
