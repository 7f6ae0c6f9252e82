"""What a function says of itself besides its ops: the mesh, the plan and its arguments' roles."""

from dataclasses import dataclass, replace

from ..errors import IRError, ShardingError
from ..sharding.costs import CostModel
from ..sharding.mesh import Mesh
from ..sharding.placement import split
from ..sharding.tensor_type import TensorType

# An input is split by a data axis. Buffers differ by rank only when batches are local, and constants
# never do. A shared parameter belongs to no compiled module: it stays whole, and is trained like one.
ROLES = ("input", "param", "shared", "buffer", "constant", "seed")
PINS = ("fixed", "colwise", "rowwise")


@dataclass(frozen=True)
class Pin:
    """A constraint on a parameter along one axis: its type stands, or it splits like this in `module`."""

    axis: str
    how: str = "fixed"
    module: str = ""


@dataclass(frozen=True)
class Argument:
    role: str
    name: str
    pins: tuple[Pin, ...] = ()

    def __post_init__(self) -> None:
        if self.role not in ROLES or any(pin.how not in PINS for pin in self.pins):
            raise IRError(f"an argument's role is one of {ROLES}, and a pin one of {PINS}")

    @property
    def is_trained(self) -> bool:
        return self.role in ("param", "shared")

    def pin(self, axis: str) -> Pin | None:
        return next((pin for pin in self.pins if pin.axis == axis), None)


@dataclass(frozen=True)
class AxisPlan:
    """What a plan pass did with an axis. Along a `local` one, ranks pass their own batches."""

    axis: str
    role: str
    local: bool = False

    def __post_init__(self) -> None:
        if self.role not in ("data", "fsdp", "tensor", "auto"):
            raise IRError(f"{self.role!r} is not the role of an axis")


@dataclass(frozen=True)
class ProgramInfo:
    """`sizes` are typical values of the symbols. Once `partitioned`, types are a rank's own."""

    mesh: Mesh = Mesh()
    arguments: tuple[Argument, ...] = ()
    plan: tuple[AxisPlan, ...] = ()
    sizes: tuple[tuple[str, int], ...] = ()
    partitioned: bool = False

    @property
    def costs(self) -> CostModel:
        return CostModel(self.mesh, self.sizes)

    def axes(self, *roles: str) -> tuple[str, ...]:
        """The axes with one of these roles that have more than one rank, in the mesh's order."""
        planned = {entry.axis for entry in self.plan if entry.role in roles}
        return tuple(axis for axis in self.mesh.axes if axis in planned and self.mesh.size(axis) > 1)

    @property
    def local_axes(self) -> tuple[str, ...]:
        local = {entry.axis for entry in self.plan if entry.local}
        return tuple(axis for axis in self.mesh.axes if axis in local and self.mesh.size(axis) > 1)

    def planning(self, entry: AxisPlan) -> "ProgramInfo":
        self.mesh.index(entry.axis)
        if self.partitioned:
            raise ShardingError("the program is partitioned already.\n  Run plan passes before sw-partition.")
        if any(other.axis == entry.axis for other in self.plan):
            raise ShardingError(f"the axis {entry.axis!r} is planned twice.\n  Give each axis one role.")
        return replace(self, plan=(*self.plan, entry))

    def in_use(self, parameter: TensorType) -> TensorType:
        """A parameter's type once FSDP has gathered it."""
        return parameter.without(self.axes("fsdp"))

    def at_rest(self, parameter: TensorType) -> TensorType:
        """A parameter's type between steps: FSDP cuts the rows that other axes leave on a rank."""
        parameter = self.in_use(parameter)
        for axis in self.axes("fsdp") if parameter.rank else ():
            parameter = parameter.placed(axis, split(0))
        return parameter
