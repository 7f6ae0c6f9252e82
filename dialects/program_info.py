"""What a function says of itself besides its ops: the mesh, the plan and its arguments' roles."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from ..errors import IRError, ShardingError
from ..sharding.costs import CostModel
from ..sharding.dtypes import DTYPES
from ..sharding.mesh import Mesh
from ..sharding.placement import split
from ..sharding.roles import Role
from ..sharding.schedules import SCHEDULES
from ..sharding.sizes import chunk
from ..sharding.tensor_type import TensorType

# An input is split by a data axis. Buffers differ by rank only when batches are local, and constants
# never do. A shared parameter belongs to no compiled module: it stays whole, and is trained like one.
ARGUMENT_ROLES = ("input", "param", "shared", "buffer", "constant", "seed")
PINS = ("fixed", "colwise", "rowwise")
ASSUMPTIONS = ANY, NEAR, EQUAL = "any", "near", "equal"
# At rest, the fullest rank may hold this many times its share of a parameter with this many elements or more.
_MOST_EXCESS, _LEAST_BALANCED = 1.04, 1 << 14


@dataclass(frozen=True)
class Pin:
    """A constraint on a parameter along one axis: its type stands, or it splits like this in `module`."""

    axis: str
    how: str = "fixed"
    module: str = ""


@dataclass(frozen=True)
class Given:
    """How the caller holds an argument: in what type, with which pins, and whether as a shared parameter."""

    type: TensorType
    pins: tuple[Pin, ...] = ()
    shared: bool = False


@dataclass(frozen=True)
class Argument:
    """An argument of a function.

    `given` has no effect until `sw-place-arguments` applies it. `rests_in` is the element type that the
    caller holds it in, if the graph computes in another, until `sw-master-weights` applies that.
    With a `home`, only that rank along the pipeline's axis has it.
    """

    role: str
    name: str
    pins: tuple[Pin, ...] = ()
    given: Given | None = None
    rests_in: str = ""
    home: int | None = None

    def __post_init__(self) -> None:
        if self.role not in ARGUMENT_ROLES or any(pin.how not in PINS for pin in self.pins):
            raise IRError(f"an argument's role is one of {ARGUMENT_ROLES}, and a pin one of {PINS}")
        if self.rests_in and self.rests_in not in DTYPES:
            raise IRError(f"{self.rests_in!r} is not an element type")

    @property
    def is_trained(self) -> bool:
        return self.role in ("param", "shared")

    def pin(self, axis: str) -> Pin | None:
        return next((pin for pin in self.pins if pin.axis == axis), None)


@dataclass(frozen=True)
class AxisPlan:
    """What a plan pass did with an axis. Along a `local` one, ranks pass their own batches."""

    axis: str
    role: Role
    local: bool = False


@dataclass(frozen=True)
class LoopTurn:
    """One layer of a loop: its module's path, the slots of its own outputs, and its random streams."""

    module: str
    slots: tuple[int, ...] = ()
    streams: tuple[int, ...] = ()


@dataclass(frozen=True)
class Loop:
    """Equal layers, of which a function holds the first. `arguments` are each one's, named below its path."""

    turns: tuple[LoopTurn, ...]
    arguments: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len({(len(turn.slots), len(turn.streams)) for turn in self.turns}) != 1:
            raise IRError("a loop needs turns, all with as many slots and streams")


@dataclass(frozen=True)
class Stage:
    """A stretch of the model, on a rank along the pipeline's axis. It begins at the parameter `first`."""

    rank: int
    first: str = ""


@dataclass(frozen=True)
class Pipelining:
    """A function's stages, and the name of their schedule. `sw-cut-stages` fills in the rest.

    `orders` has each rank's steps in the call and in backward: "3" runs task 3 on its next micro-batch, and
    "r2" starts to receive the next message of channel 2. If the call runs backward's work too, it `assumes`
    a gradient for the loss. That may turn out to be "any", or must be "near" or "equal" to the true one.
    """

    axis: str
    schedule: str
    stages: tuple[Stage, ...]
    assumes: str = ""
    orders: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        if self.schedule not in SCHEDULES or self.assumes not in ("", *ASSUMPTIONS):
            raise IRError(f"a schedule is one of {(*SCHEDULES,)}, and assumes one of {ASSUMPTIONS}")


@dataclass(frozen=True)
class ProgramInfo:
    """`sizes` are typical values of the symbols. Once `partitioned`, types are a rank's own."""

    mesh: Mesh = Mesh()
    arguments: tuple[Argument, ...] = ()
    plan: tuple[AxisPlan, ...] = ()
    sizes: tuple[tuple[str, int], ...] = ()
    partitioned: bool = False
    loops: tuple[Loop, ...] = ()
    pipelining: Pipelining | None = None

    @cached_property
    def costs(self) -> CostModel:
        return CostModel(self.mesh, self.sizes)

    def _axes(self, is_wanted: Callable[[AxisPlan], bool]) -> tuple[str, ...]:
        """The wanted axes that have more than one rank, in the mesh's order."""
        wanted = {entry.axis for entry in self.plan if is_wanted(entry)}
        return tuple(axis for axis in self.mesh.axes if axis in wanted and self.mesh.size(axis) > 1)

    @cached_property
    def batch_axes(self) -> tuple[str, ...]:
        """The axes that split the batch."""
        return self._axes(lambda entry: entry.role.splits_batch)

    @cached_property
    def local_axes(self) -> tuple[str, ...]:
        """The axes along which ranks pass their own batches."""
        return self._axes(lambda entry: entry.local)

    @cached_property
    def context_axes(self) -> tuple[str, ...]:
        """The axes that split the sequence."""
        return self._axes(lambda entry: entry.role.splits_sequence)

    @cached_property
    def expert_axis(self) -> str | None:
        """The axis along which tokens travel to their experts."""
        return next(iter(self._axes(lambda entry: entry.role.holds_experts)), None)

    @cached_property
    def pipeline_axis(self) -> str | None:
        """The axis along which the stages lie."""
        return next(iter(self._axes(lambda entry: entry.role.splits_layers)), None)

    @property
    def has_tasks(self) -> bool:
        return self.pipelining is not None and bool(self.pipelining.orders)

    @cached_property
    def resting_axes(self) -> tuple[str, ...]:
        """The axes that split parameters between steps only, outermost first.

        Those with one batch add up their terms of a gradient before it is averaged over batches.
        """
        resting = self._axes(lambda entry: entry.role.rests_split)
        return tuple(sorted(resting, key=lambda axis: axis not in self.context_axes))

    @property
    def gathers_beside_other_batches(self) -> bool:
        """Whether ranks with their own batches must meet in the gathers of parameters."""
        return not set(self.local_axes).isdisjoint(self.resting_axes)

    @property
    def stages_beside_other_batches(self) -> bool:
        """Whether ranks with their own batches must cut their programs into the same stages."""
        return self.pipeline_axis is not None and bool(self.local_axes)

    @property
    def gathers_again(self) -> bool:
        """Whether backward may gather parameters again. A stage keeps its own for all micro-batches."""
        return bool(self.resting_axes) and self.pipeline_axis is None

    @cached_property
    def layout_axes(self) -> tuple[str, ...]:
        """The axes along which each parameter has a layout of its own."""
        return self._axes(lambda entry: entry.role.splits_parameters)

    @cached_property
    def fetching_axes(self) -> tuple[str, ...]:
        """The axes along which parameters are gathered in buckets, ahead of their use.

        What the planner gathers may depend on the batch, and so must stay out of local batches' buckets.
        """
        return self._axes(lambda e: e.role.rests_split or (e.role.weighs_memory and not self.local_axes))

    def planning(self, entry: AxisPlan) -> "ProgramInfo":
        self.mesh.index(entry.axis)
        if self.partitioned:
            raise ShardingError("the program is partitioned already.\n  Run plan passes before sw-partition.")
        if any(other.axis == entry.axis for other in self.plan):
            raise ShardingError(f"the axis {entry.axis!r} is planned twice.\n  Give each axis one role.")
        rivals = {
            "hold the experts": entry.role.holds_experts and self.expert_axis,
            "hold a pipeline's stages": entry.role.splits_layers and self.pipeline_axis,
        }
        for job, rival in rivals.items():
            if rival and self.mesh.size(entry.axis) > 1:
                raise ShardingError(
                    f"both {rival!r} and {entry.axis!r} are to {job}.\n"
                    "  Make them one axis, or give one another role."
                )
        return replace(self, plan=(*self.plan, entry))

    def in_use(self, parameter: TensorType) -> TensorType:
        """A parameter's type once FSDP has gathered it."""
        return parameter.without(self.resting_axes)

    def at_rest(self, parameter: TensorType) -> TensorType:
        """A parameter's type between steps: FSDP cuts what other axes leave on a rank.

        A stack of matrices may be experts, so the expert axis has its first dimension to itself.
        """
        home, parameter = parameter.home, self.in_use(parameter).with_home(())
        is_stack = parameter.rank == 3 and parameter.shape[0] != 1 and not parameter.axes_of(0)
        holder = self.expert_axis if is_stack else None
        for axis in self.resting_axes if parameter.rank else ():
            dim = 0 if axis == holder else self._even_dim(parameter, axis, first=int(holder is not None))
            parameter = parameter.placed(axis, split(dim))
        return parameter.with_home(home)

    def _even_dim(self, parameter: TensorType, axis: str, first: int) -> int:
        """From `first` on, the first dimension that the axis splits about evenly, or else the best."""
        if self.costs.estimate(parameter.numel) < _LEAST_BALANCED:
            return first
        ways, sizes = self.mesh.size(axis), map(self.costs.estimate, parameter.local(self.mesh).shape[first:])
        excess = [max(_MOST_EXCESS, chunk(size, ways, 0) * ways / max(1, size)) for size in sizes]
        return first + excess.index(min(excess))
