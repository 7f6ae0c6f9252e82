"""Makes sure that the ranks which a program talks to run a program that answers."""

from collections.abc import Callable
from typing import Any

from ...codegen.host import HostProgram
from ...runtime.comm.communicator import Communicator
from ...runtime.step.phase import Phase
from .facts import Facts, digest

PHASES = ("forward", "backward")


def data_traffic(host: HostProgram, phase: str, local_axes: tuple[str, ...]) -> Facts:
    """What ranks with their own batches must have in common, whatever their sizes."""
    facts = {}
    for axes, kind, parameters in sorted(host.collectives[PHASES.index(phase)]):
        if not set(axes).isdisjoint(local_axes):
            for name in parameters or ("a tensor",):
                facts[f"the {kind} of {name!r} in {phase}"] = f"one of {len(parameters) or 1} in its bucket"
    return facts


def phase_of(
    host: HostProgram,
    function: Callable[..., Any],
    rt: Communicator,
    local_axes: tuple[str, ...],
    graph: Facts,
    change: Callable[[], str],
) -> Phase:
    """A forward or backward that first waits until the ranks it talks to have compiled a matching one.

    A recompile for another local size changes no signature, and so waits for nobody.
    """
    name = function.__name__
    shared = {axis for axes, _, _ in host.collectives[PHASES.index(name)] for axis in axes} - set(local_axes)
    signature = digest(graph) if shared else "0"

    def await_agreement() -> None:
        if rt.store is not None and shared:
            rt.store.await_agreement(f"{name}-{signature}", rt.ranks_beside(local_axes), change())
        if rt.store is not None and (traffic := data_traffic(host, name, local_axes)):
            rt.store.await_agreement(digest(traffic), rt.ranks_beside(()), change())

    return Phase(host.source, function, await_agreement, dict.fromkeys(shared, int(signature[:7], 16)))
