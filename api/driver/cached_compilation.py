"""A compilation that takes its plan and its source from the disk cache, and then runs no pass."""

import dataclasses
import logging
import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DTensor

from ...codegen.program import HostProgram
from ...dialects.ops import types_of
from ...runtime.comm.communicator import mesh_of
from ...runtime.tensors.dtensors import layout_of
from ...runtime.tensors.parameters import ParameterTracker
from ...runtime.tensors.whole import is_derived
from ..ranks.facts import graph_facts
from . import cache
from .compilation import Compilation
from .dump import dump_folder
from .pins import Choice
from .planning import resolved

logger = logging.getLogger("shardwright")

_Result = TypeVar("_Result")
_FROM_CACHE = "from the cache: "


def _spelled(value: Any) -> Any:
    """The value with every field spelled out, also those that `repr` leaves out."""
    if dataclasses.is_dataclass(value):
        return type(value).__name__, [_spelled(getattr(value, f.name)) for f in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return [(key, _spelled(item)) for key, item in value.items()]
    return [*map(_spelled, value)] if isinstance(value, tuple | list) else value


class CachedCompilation(Compilation):
    """A compilation whose `func` and `stages` are of no use: they stop wherever the cache took over."""

    def _imported_key(self, choices: Mapping[int, Choice]) -> str:
        graph = self.func.info, types_of(self.func.block.args), self.graph, self.origins
        arguments = [
            (
                choices.get(id(tensor)),
                str(tensor.dtype),
                tensor in ParameterTracker.replacements,
                is_derived(tensor),
            )
            + ((layout_of(tensor), mesh_of(tensor.device_mesh)) if isinstance(tensor, DTensor) else ())
            for tensor in self.examples
            if tensor is not None
        ]
        device = self.device.type, torch.cuda.is_initialized() and torch.cuda.get_device_name()
        return cache.key_of(
            graph, _spelled([self.settings, arguments, self.capture.outputs, self.free]), device
        )

    def _decided(self) -> dict[str, Any]:
        return {
            name: value for name, value in self.decisions.made.items() if not name.startswith(_FROM_CACHE)
        }

    def _remembered(self, stage: str, compute: Callable[[], _Result], decides: bool) -> _Result:
        """The cached result, or else `compute`'s. If that `decides` something, all ranks skip it or none."""
        key = cache.key_of(self._key, stage, _spelled(self._decided()))
        entry = cache.read(key) if dump_folder() is None else None
        if decides:
            ours = pickle.dumps(entry[1]) if entry else b""
            if agreed := self.decisions.least(_FROM_CACHE + stage, lambda: ours):
                self.decisions.made.update(pickle.loads(agreed))
        if entry and entry[1] == self._decided():
            logger.debug("the %s comes from the cache", stage)
            return entry[0]
        result = compute()
        cache.write(key, (result, self._decided()))
        return result

    def _plan(self, choices: Mapping[int, Choice]) -> None:
        self.graph, self.origins = graph_facts(self.func)
        self._key, self._choices = self._imported_key(choices), choices
        decides = self.settings.auto is not None or self.settings.info.stages_beside_other_batches
        self.argument_types, self.output_types = self._remembered("plan", self._planned, decides)

    def _planned(self) -> Any:
        if not self.stages:
            super()._plan(self._choices)
        return self.argument_types, self.output_types

    def _lowered(self) -> HostProgram:
        self._planned()
        return super().lower()

    def lower(self) -> HostProgram:
        info = resolved(self.settings, self.decisions).info
        decides = self.pipeline.lowering_decides(info, self.decisions.made)
        return self._remembered("program", self._lowered, bool(self.slots) and decides)
