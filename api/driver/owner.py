"""What a compiled module and all its submodules share: the mesh, the plan and the parameters' layouts."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ...errors import RankError
from ...frontend.capture import Capture
from ...runtime.comm.communicator import Communicator
from ...runtime.comm.rank_group import RankGroup
from ...runtime.tensors.dtensors import layout_of, type_with
from ...runtime.tensors.forms import ParameterRule
from ...runtime.tensors.parameters import ParameterTracker, distribute_parameters, relayout, share_buffers
from ...runtime.tensors.references import require_untied
from ...runtime.tensors.subclasses import rule_of
from ...sharding.tensor_type import Layout
from ..ranks.decisions import Decisions
from ..settings import Settings
from .cached_compilation import CachedCompilation
from .pins import Choice, initial_choices
from .planning import resolved, with_layouts_by_name


class Owner:
    def __init__(self, root: nn.Module | None, device_mesh: DeviceMesh | None, settings: Settings) -> None:
        self.root, self.device_mesh, self.settings = root, device_mesh, settings
        # By id, each parameter with its choice. Holding the parameter keeps the id its own.
        self._chosen: dict[int, tuple[nn.Parameter, Choice]] = {}
        self._communicators: dict[torch.device | None, Communicator] = {}
        self.decisions = Decisions(device_mesh)
        # Whether example inputs have settled the layouts.
        self.is_inferred = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_chosen": list(self._chosen.values()), "_communicators": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _chosen={id(entry[0]): entry for entry in state["_chosen"]})

    @property
    def planned(self) -> Settings:
        """The settings with the planner's answer in place of `Auto`, once there is one."""
        return resolved(self.settings, self.decisions)

    @property
    def rule(self) -> ParameterRule:
        """How eager code uses the parameters, and averages their gradients."""
        dtypes = map(self.settings.fsdp_dtype, ("param_dtype", "reduce_dtype"))
        return ParameterRule(self.settings.info.local_axes, *dtypes)

    @property
    def rank_group(self) -> RankGroup:
        return RankGroup.on(self.device_mesh)

    @property
    def choices(self) -> dict[int, Choice]:
        return {key: choice for key, (_, choice) in self._chosen.items()}

    @property
    def output_mesh(self) -> DeviceMesh | None:
        """The axes over which ranks share an output. Along the others each has its own."""
        local = self.settings.info.local_axes
        shared = tuple(axis for axis in self.settings.mesh.axes if axis not in local)
        return (
            None
            if self.device_mesh is None or not shared
            else self.device_mesh[shared]
            if local
            else self.device_mesh
        )

    def communicator(self, device: torch.device | None = None) -> Communicator:
        key = None if self.device_mesh is not None else device
        if key not in self._communicators:
            rt = (
                Communicator.alone(device or torch.device("cpu"))
                if self.device_mesh is None
                else Communicator.on(self.device_mesh)
            )
            self._communicators[key], rt.local_axes = rt, self.settings.info.local_axes
            ParameterTracker.communicators.add(rt)
        return self._communicators[key]

    def _at_rest(self, parameter: torch.Tensor, choice: Choice) -> Layout:
        return self.planned.info.at_rest(type_with(parameter, choice.layout)).layout

    def distribute(self, choices: Mapping[int, Choice]) -> None:
        """Lay the root's parameters out as `choices`, which is keyed by their ids, says."""
        if self.root is None or self.device_mesh is None:
            return
        require_untied(dict(self.root.named_parameters()) | dict(self.root.named_buffers()))
        named = {name: choices[id(p)] for name, p in self.root.named_parameters() if id(p) in choices}
        layouts = {
            id(p): self._at_rest(p, choices[id(p)]) for p in self.root.parameters() if id(p) in choices
        }
        if not self._chosen:
            share_buffers(self.root, self.communicator())
        distribute_parameters(self.root, layouts, self.device_mesh, self.communicator(), self.rule)
        self._chosen = {
            id(parameter): (parameter, named[name] if name in named else self._chosen[id(parameter)][1])
            for name, parameter in self.root.named_parameters()
            if name in named or id(parameter) in self._chosen
        }

    def _lies_as_chosen(self, parameter: nn.Parameter) -> bool:
        """False for a new one, and for one that was resized or that another module has laid out since."""
        if id(parameter) not in self._chosen:
            return False
        return layout_of(parameter) == self._at_rest(parameter, self._chosen[id(parameter)][1])

    def adopt_new_parameters(self) -> None:
        """Shard the parameters that were assigned or added since the last time. Each compile starts here."""
        self.decisions.forget_failures()
        if self.root is None or self.device_mesh is None:
            return
        # What `functional_call` puts in a parameter's place for one call stays the caller's.
        own = [parameter for parameter in self.root.parameters() if isinstance(parameter, nn.Parameter)]
        new = [parameter for parameter in own if not self._lies_as_chosen(parameter)]
        for parameter, _ in self._chosen.values():
            # As in a module that an earlier release pickled.
            if isinstance(parameter, DTensor) and rule_of(parameter) is None:
                relayout(parameter, layout_of(parameter) or (), self.device_mesh, self.rule)
        if new:
            choices = initial_choices(self.root, self.settings.mesh, self.planned.plan, strict=False)
            for parameter in new:
                # One that is split already, as after `load_state_dict(assign=True)`, stays as it is.
                if isinstance(parameter, DTensor) and parameter.device_mesh == self.device_mesh:
                    layout = self.planned.info.in_use(type_with(parameter, layout_of(parameter) or ())).layout
                    choices[id(parameter)] = (
                        Choice.settled(layout, self.planned.info) if layout else choices[id(parameter)]
                    )
            self.distribute({id(parameter): choices[id(parameter)] for parameter in new})

    def _agreed(
        self, capture: Capture, slots: Sequence[int], choices: Mapping[int, Choice]
    ) -> tuple[CachedCompilation, dict[int, Choice]]:
        """Plan, and settle the open layouts as the first rank does, whose batch may have another size."""

        def plan(known: Mapping[int, Choice]) -> CachedCompilation:
            return CachedCompilation(
                capture, slots, *with_layouts_by_name(self.planned, known, capture), self.decisions
            )

        compilation = plan(choices)
        settled = compilation.settled_choices(self.planned, choices)
        inferred = {key: choice for key, choice in settled.items() if choice != choices[key]}
        if not inferred or self.device_mesh is None:
            return compilation, inferred
        offers = self.rank_group.gather(list(inferred.values()), "infer the parameters' layouts")
        if any(len(offer) != len(inferred) for offer in offers):
            raise RankError(
                "the ranks use different parameters in their first call.\n  Take one path on all ranks."
            )
        if offers[0] == list(inferred.values()):
            return compilation, inferred
        inferred = dict(zip(inferred, offers[0]))
        return plan({**choices, **inferred}), inferred

    def infer(
        self, capture: Capture, slots: Sequence[int], choices: Mapping[int, Choice]
    ) -> dict[int, Choice]:
        """The choices that a graph settles, before the parameters are distributed."""
        return self._agreed(capture, slots, choices)[1]

    def plan(self, capture: Capture, slots: Sequence[int]) -> CachedCompilation:
        before = self.planned
        compilation, inferred = self._agreed(capture, slots, self.choices)
        # The planner's answer says where every parameter rests, even one that this graph does not use.
        for key, choice in (inferred if self.planned == before else self.choices | inferred).items():
            parameter = self._chosen[key][0]
            if isinstance(parameter, DTensor) and self.device_mesh is not None:
                relayout(parameter, self._at_rest(parameter, choice), self.device_mesh, self.rule)
            self._chosen[key] = parameter, choice
        return compilation
