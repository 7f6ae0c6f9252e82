"""What a compiled module and all its submodules share: the mesh, the plan and the parameters' layouts."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ...codegen.program import HostProgram
from ...frontend.capture import Capture
from ...passes.pipeline import RECIPE
from ...passes.stages import Schedule
from ...passes.tuning import Machine
from ...runtime.comm.communicator import Communicator
from ...runtime.comm.intents import users_line
from ...runtime.comm.rank_group import RankGroup
from ...runtime.step.draining import TOKEN_CALLS
from ...runtime.tensors.dtensors import layout_of, type_with
from ...runtime.tensors.forms import ParameterRule, contents_of
from ...runtime.tensors.parameters import ParameterTracker, distribute_parameters, relayout, share_buffers
from ...runtime.tensors.references import require_untied
from ...runtime.tensors.sources import ShardedModel
from ...runtime.tensors.subclasses import rule_of
from ...sharding.tensor_type import Layout
from ..ranks.decisions import Decisions
from ..ranks.learning import Learner
from ..settings import Settings
from .cached_compilation import CachedCompilation
from .compilation import Compilation, compiling
from .options import hardware_at_hand
from .pins import Choice, initial_choices
from .planning import resolved, with_layouts_by_name

logger = logging.getLogger("shardwright")

_LAYOUTS = "the layouts"
_copies: Counter[str] = Counter()


class Owner:
    # Whether programs say what their losses are means over, for a trainer that weighs the ranks' losses.
    notes_terms = False
    # Whether the caller of the root, such as a trainer, now reads nothing but its loss.
    reads_only_loss = False
    # Whether the module was compiled again after another `forward` had been wrapped around this owner's.
    is_replaced = False
    _has_warned = False

    def __init__(self, root: nn.Module | None, device_mesh: DeviceMesh | None, settings: Settings) -> None:
        self.root, self.device_mesh, self.settings = root, device_mesh, settings
        # By id, each parameter with its choice. Holding the parameter keeps the id its own.
        self._chosen: dict[int, tuple[nn.Parameter, Choice]] = {}
        self._communicators: dict[torch.device | None, Communicator] = {}
        self.decisions = Decisions(self._offer)
        # Whether example inputs have settled the layouts.
        self.is_inferred = False
        everyone, kind = (
            RankGroup.on(device_mesh).rendezvous,
            "a function" if root is None else type(root).__name__,
        )
        # The same on all ranks, since they compile their models together.
        self.name = f"model {everyone.compiled_models + 1 if everyone else 1} ({kind})"

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_chosen": list(self._chosen.values()), "_communicators": {}}
        return {name: value for name, value in state.items() if name not in ("model", "learner")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _chosen={id(entry[0]): entry for entry in state["_chosen"]})
        self.decisions.make_offer = self._offer
        # Some ranks may make copies that others do not, so each line of the program counts its own.
        origin = f"{state.get('name', 'a model')} at {os.path.basename(users_line())}"
        _copies[origin] += 1
        self.name = f"copy {_copies[origin]} of {origin}"

    @cached_property
    def model(self) -> ShardedModel:
        return ShardedModel(self.name, self.root, self.communicator(), self)

    @cached_property
    def learner(self) -> Learner:
        parameters = self.root.parameters() if self.root is not None else ()
        elements = sum(p.numel() for p in parameters if not nn.parameter.is_lazy(p))
        return Learner(lambda: self.rank_group, elements, hardware_at_hand)

    @property
    def schedule(self) -> Schedule | None:
        """The schedule that the ranks have learned, if they have."""
        return self.learner.schedule

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """A context in which the ranks know the model, although compiling it may yet fail."""
        everyone = self.model.rt.everyone if self.device_mesh is not None else None
        try:
            yield
        finally:
            if everyone is not None:
                del everyone.models[self.name], self.model

    def introduce(self) -> None:
        """Make the model known to the ranks for good."""
        if self.device_mesh is not None and (everyone := self.model.rt.everyone) is not None:
            everyone.compiled_models, everyone.usual_peers = everyone.compiled_models + 1, self.model.rt.peers

    @property
    def rests_split(self) -> bool:
        """Whether a forward may need shards from ranks with other batches."""
        if self.device_mesh is None or not self.model.rt.has_other_batches:
            return False
        if self.settings.auto is not None and RECIPE not in self.decisions.made:
            return True
        info = self.planned.info
        return any(axis in info.local_axes and info.mesh.size(axis) > 1 for axis in info.resting_axes)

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
        group = RankGroup.on(self.device_mesh)
        return group._replace(peers=self.model.rt.peers) if group.rendezvous else group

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
                else Communicator.on(self.device_mesh, self.settings.info.local_axes)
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
        for name, parameter in self.root.named_parameters():
            if (contents := contents_of(parameter)) is not None:
                contents.origin = contents.origin or f"{name!r} in {self.name}"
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

    def _planned_with(
        self,
        capture: Capture,
        slots: Sequence[int],
        choices: Mapping[int, Choice],
        gathers_experts: bool = False,
    ) -> tuple[CachedCompilation, dict[int, Choice]]:
        """A compilation, and the choices that it settles."""
        planned = replace(self.planned, schedule=self.schedule, gathers_experts=gathers_experts)
        settings = with_layouts_by_name(planned, choices, capture)
        compilation = CachedCompilation(capture, slots, *settings, self.decisions)
        settled = compilation.settled_choices(self.planned, choices)
        return compilation, {key: choice for key, choice in settled.items() if choice != choices[key]}

    def infer(
        self, capture: Capture, slots: Sequence[int], choices: Mapping[int, Choice]
    ) -> dict[int, Choice]:
        """The choices that the ranks' graphs settle, before the parameters are distributed."""
        inferred, keys = self._planned_with(capture, slots, choices)[1], self._keys()
        own = {name: inferred[key] for name, key in keys.items() if key in inferred}
        offers = self.rank_group.gather(own, "infer the parameters' layouts")
        return {keys[name]: choice for offer in reversed(offers) for name, choice in offer.items()}

    def _keys(self) -> dict[str, int]:
        return {name: id(p) for name, p in self.root.named_parameters()} if self.root is not None else {}

    def plan(
        self, capture: Capture, slots: Sequence[int], gathers_experts: bool = False
    ) -> CachedCompilation:
        """Plan, and settle the open layouts as the first rank to use them does."""
        while True:
            before, choices = self.planned, self.choices
            compilation, inferred = self._planned_with(capture, slots, choices, gathers_experts)
            if not inferred and self.planned == before:
                return compilation
            keys = {name: key for name, key in self._keys().items() if key in inferred}
            changes = {name: (choices[key], inferred[key]) for name, key in keys.items()}
            self._offer(_LAYOUTS, (changes, self.decisions.made[RECIPE] if self.planned != before else None))
            if all(self._chosen[key][1] == inferred[key] for key in keys.values()):
                return compilation

    def warn_unless_tokens_travel(self, host: HostProgram) -> None:
        axis = self.settings.info.expert_axis
        if (
            axis
            and not self._has_warned
            and not any(sent.kind in TOKEN_CALLS for sent in host.collectives[0])
        ):
            self._has_warned = True
            logger.warning(
                "No tokens travel along %r, which gathers all parameters as FSDP does. sw.explain says why.",
                axis,
            )

    def best_schedule(self, capture: Capture, slots: Sequence[int], machine: Machine) -> Schedule:
        """The schedule for a program that has run. This rank finds it alone, with all else settled."""
        settings = with_layouts_by_name(replace(self.planned, machine=machine), self.choices, capture)
        with compiling():
            return Compilation(capture, slots, *settings, Decisions(None, self.decisions.made)).schedule()

    def _offer(self, subject: str, item: Any) -> Sequence[Any]:
        if self.device_mesh is not None:
            return self.model.offer(subject, item)
        self.adopt(subject, [item])
        return [item]

    def adopt(self, subject: str, offers: Sequence[Any]) -> None:
        if subject != _LAYOUTS:
            self.decisions.adopt(subject, offers)
            return
        keys, moved = self._keys(), set[int]()
        for changes, recipe in offers:
            if recipe is not None:
                # The planner's answer says where every parameter rests, even one that no graph has used.
                self.decisions.made.setdefault(RECIPE, recipe)
                moved.update(self._chosen)
            for name, (before, after) in changes.items():
                if (key := keys.get(name)) in self._chosen and self._chosen[key][1] == before:
                    self._chosen[key] = self._chosen[key][0], after
                    moved.add(key)
        for parameter, choice in (self._chosen[key] for key in keys.values() if key in moved):
            if isinstance(parameter, DTensor) and self.device_mesh is not None:
                relayout(parameter, self._at_rest(parameter, choice), self.device_mesh, self.rule)
