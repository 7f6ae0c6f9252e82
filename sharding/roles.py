"""What a mesh axis can be for. Other code asks a role about its properties, and never for its name."""

from dataclasses import dataclass
from typing import Any

from ..errors import IRError


@dataclass(frozen=True, repr=False)
class Role:
    """What an axis is for. `name` is for the IR, plan files and the command line, and `title` for reports."""

    name: str
    title: str
    splits_batch: bool = False
    """Ranks work on different rows. They may pass their own batches, and gradients are then averaged."""
    splits_sequence: bool = False
    """Ranks pass one batch, and work on different positions of it."""
    rests_split: bool = False
    """Parameters rest split, usually on dimension 0, and are gathered for use."""
    holds_experts: bool = False
    """Each rank keeps some of a mixture's experts, and tokens travel to them."""
    splits_layers: bool = False
    """Each rank has some stages of a pipeline, and all pass one batch."""
    splits_parameters: bool = False
    """Each parameter has a layout along the axis, which is inferred or pinned, and is used in it."""
    weighs_memory: bool = False
    """Every layout is chosen by time and a price for memory, so a parameter may be gathered for use."""
    usual_depth: int | None = None
    """How far inside the mesh people put it, if it is in the plans that the planner starts from."""

    def __repr__(self) -> str:
        return repr(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return role_named, (self.name,)


FSDP = Role("fsdp", "FSDP", splits_batch=True, rests_split=True, usual_depth=1)
DATA = Role("data", "data parallel", splits_batch=True, usual_depth=0)
TENSOR = Role("tensor", "tensor parallel", splits_parameters=True, usual_depth=2)
SEQUENCE = Role("sequence", "tensor and sequence parallel", splits_parameters=True)
AUTO = Role("auto", "a layout for each op", splits_parameters=True, weighs_memory=True)
CONTEXT = Role("context", "context parallel", splits_sequence=True, rests_split=True)
EXPERT = Role("expert", "expert parallel", splits_batch=True, rests_split=True, holds_experts=True)
PIPELINE = Role("pipeline", "pipeline parallel", splits_layers=True)

# In the order in which the planner tries them.
ROLES = {role.name: role for role in (FSDP, DATA, TENSOR, SEQUENCE, AUTO, CONTEXT, EXPERT, PIPELINE)}


def role_named(name: object) -> Role:
    if not isinstance(name, str) or name not in ROLES:
        raise IRError(f"{name!r} is not the role of an axis.\n  Use one of {', '.join(ROLES)}.")
    return ROLES[name]
