"""The order of the passes. It is written here and nowhere else."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..dialects.func import FuncOp
from .analysis.logits import output_layers
from .experts.route import RouteTokensPass
from .func_pass import FuncPass
from .fuse.fuse import FusePass
from .loops.roll import RollPass
from .loops.unroll import UnrollPass
from .lower.bucket import DEFAULT_BUCKET_BYTES, BucketPass
from .lower.chunk_loss import ChunkLossPass
from .lower.decompose_reshards import DecomposeReshardsPass
from .lower.gather_keys import GatherKeysPass
from .lower.interleave import InterleavePass
from .lower.partition import PartitionPass
from .lower.recompute import RecomputePass
from .lower.regather import DEFAULT_KEEP_BYTES, RegatherPass
from .lower.schedule import SchedulePass
from .pipelining.cut import CutStagesPass
from .plan.choice import RolePass
from .plan.place_arguments import PlaceArgumentsPass
from .precision.float8 import Float8Pass
from .precision.masters import MasterWeightsPass, NarrowGathersPass, narrowed_gathers
from .precision.wide_sums import WidenSumsPass, narrow_sums
from .propagate.propagate import PropagatePass
from .simplify.attention import RecoverCausalPass, RecoverGroupsPass
from .simplify.masks import RecoverMasksPass
from .simplify.routing import RecoverRoutingPass, has_grouped_products
from .simplify.shifts import ShiftLogitsPass
from .simplify.simplify import SimplifyPass

# The share of a bucket that the first gather and the last reduction take.
EDGE = 0.25


@dataclass(frozen=True)
class Schedule:
    """How communication is laid beside the compute. `tuning.py` finds one for a model and its links.

    It is plain numbers, so ranks that share it meet in the same collectives whatever their batches are.
    """

    # A bucket's size, as a multiple of a layer's parameters or of `DEFAULT_BUCKET_BYTES` if that is more.
    bucket_scale: float = 1.0
    # These are the options of `sw-regather`, `sw-bucket`, `sw-schedule` and, if not 0, `sw-interleave`.
    keep_bytes: int = DEFAULT_KEEP_BYTES
    late_bytes: int = 0
    prefetch: int = 1
    reductions: int = 1
    halved_bytes: int = 0


@dataclass(frozen=True)
class StageOptions:
    """What decides which passes run, and how. A size that is None was not asked for, and may be tuned."""

    # A pass for each axis, in any order.
    plan: tuple[RolePass, ...] = ()
    # Patterns for the weights that are multiplied in float8.
    float8: tuple[str, ...] = ()
    # The element type in which gradients are summed over ranks, if not their own.
    reduce: str = ""
    recompute: RecomputePass | None = None
    keep_bytes: int | None = None
    bucket_bytes: int | None = None
    fuse: bool = True
    schedule: Schedule = Schedule()
    # The size that no bucket grows past to hold a layer.
    most_bucket_bytes: int | None = None
    # Whether experts are gathered even along an expert axis, as ranks on different paths need them.
    gathers_experts: bool = False


def in_turn(plan: Sequence[RolePass], func: FuncOp) -> tuple[RolePass, ...]:
    """The passes of a plan, in the order in which they run."""
    return tuple(sorted(plan, key=lambda step: (step.turn, func.mesh.index(step.axis))))


def _roll(options: StageOptions, func: FuncOp) -> Iterator[FuncPass]:
    """A search for layouts weighs all layers together, so loops help only where a plan needs none."""
    settled = {step.axis for step in options.plan if step.keeps_loops(func)}
    if not options.float8 and all(axis in settled or func.mesh.size(axis) == 1 for axis in func.mesh.axes):
        yield RollPass()


def _unroll(func: FuncOp) -> Iterator[FuncPass]:
    if func.info.loops:
        yield UnrollPass()


def _recover_routing(func: FuncOp) -> Iterator[FuncPass]:
    if has_grouped_products(func):
        yield RecoverRoutingPass()


def _route_tokens(options: StageOptions, func: FuncOp) -> Iterator[FuncPass]:
    if any(op.primitive.is_routed for op in func.ops()):
        yield RouteTokensPass("stay" if options.gathers_experts else "auto")


def _reshards(func: FuncOp) -> Iterator[FuncPass]:
    if func.info.context_axes:
        yield GatherKeysPass()
    if narrow_sums(func):
        yield WidenSumsPass()
    yield DecomposeReshardsPass()


def _precision(options: StageOptions, func: FuncOp) -> Iterator[FuncPass]:
    if narrowed_gathers(func):
        yield NarrowGathersPass()
    if options.reduce or any(argument.rests_in for argument in func.info.arguments):
        yield MasterWeightsPass(reduce=options.reduce)


def _bucket(options: StageOptions, func: FuncOp) -> Iterator[FuncPass]:
    schedule, scale = options.schedule, options.schedule.bucket_scale
    if not func.info.has_tasks:
        yield RegatherPass(schedule.keep_bytes if options.keep_bytes is None else options.keep_bytes)
    if schedule.halved_bytes and not func.info.has_tasks:
        yield InterleavePass(schedule.halved_bytes)
    if options.bucket_bytes is None:
        least = int(scale * DEFAULT_BUCKET_BYTES)
        yield BucketPass(least, scale, options.most_bucket_bytes, EDGE, schedule.late_bytes)
    else:
        yield BucketPass(options.bucket_bytes, late_bytes=schedule.late_bytes)


# Each stage's passes, given the function as the stage before has left it. One with none is left out.
STAGES: dict[str, Callable[[StageOptions, FuncOp], Sequence[FuncPass]]] = {
    "import": lambda options, func: [
        *_roll(options, func),
        SimplifyPass(),
        RecoverCausalPass(),
        RecoverMasksPass(),
        ShiftLogitsPass(),
        *_recover_routing(func),
    ],
    "plan": lambda options, func: [PlaceArgumentsPass(), *in_turn(options.plan, func)],
    "propagate": lambda options, func: [PropagatePass()],
    "float8": lambda options, func: [Float8Pass(options.float8)] if options.float8 else [],
    "decompose-reshards": lambda options, func: [*_reshards(func)],
    "partition": lambda options, func: [PartitionPass(), RecoverGroupsPass(), *_unroll(func)],
    "route-tokens": lambda options, func: [*_route_tokens(options, func)],
    "precision": lambda options, func: [*_precision(options, func)],
    "chunk-loss": lambda options, func: [ChunkLossPass()] if any(output_layers(func)) else [],
    "recompute": lambda options, func: [options.recompute] if options.recompute else [],
    "cut-stages": lambda options, func: [CutStagesPass()] if func.info.pipelining else [],
    "bucket": lambda options, func: [*_bucket(options, func)],
    "schedule": lambda options, func: [SchedulePass(options.schedule.prefetch, options.schedule.reductions)],
    "fuse": lambda options, func: [FusePass()] if options.fuse else [],
}


class Runner:
    """Runs the passes of a stage. A subclass may keep what they make."""

    def run_stage(self, stage: str, passes: Sequence[FuncPass], func: FuncOp) -> None:
        for rewrite in passes:
            rewrite.run_on_any(func)

    def run(self, func: FuncOp, options: StageOptions, first: str, last: str = "fuse") -> None:
        """Run the stages from `first` through `last`."""
        names = list(STAGES)
        for stage in names[names.index(first) : names.index(last) + 1]:
            if passes := STAGES[stage](options, func):
                self.run_stage(stage, passes, func)
