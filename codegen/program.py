"""What code generation gives its caller."""

from dataclasses import dataclass
from typing import NamedTuple

from .triton.kernels import KernelSource


class Sent(NamedTuple):
    """A collective: its axes and kind, the parameters that it carries, and its types and dtypes."""

    axes: tuple[str, ...]
    kind: str
    parameters: tuple[str, ...]
    types: str
    dtypes: tuple[str, ...]


@dataclass(frozen=True)
class HostProgram:
    """The source, and what its caller must know. It is plain data, so that it can be cached."""

    source: str
    symbols: tuple[str, ...]
    # The output slots that forward and backward fill, and the arguments that backward has gradients for.
    forward_slots: tuple[int, ...]
    backward_slots: tuple[int, ...]
    gradients: tuple[int, ...]
    # Which saved tensors backward overwrites, or None for any, and which arguments and output slots they
    # share memory with.
    overwritten: tuple[int, ...] | None
    saved_arguments: tuple[int, ...]
    saved_slots: tuple[int, ...]
    # For forward and for backward, the collectives in the order in which they start.
    collectives: tuple[tuple[Sent, ...], tuple[Sent, ...]]
    # The Triton functions, whose text is in `source` too.
    kernels: tuple[KernelSource, ...] = ()
    # The axis of a pipeline. Its source also defines `pipeline`, which runs the tasks.
    pipeline_axis: str | None = None
