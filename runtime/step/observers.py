"""Shows hooks, `retain_grad` and `autograd.grad` the whole gradient of an output that feeds other outputs.

Autograd knows only the part that comes from outside the step, which is one node. So such requests are kept
on that node, and its backward computes the totals.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle

from ... import patches
from ... import torch_internals as internals
from ...errors import BackwardError

Gradients = Mapping[int, Tensor]


class StepCall(Protocol):
    """One call of a compiled step, for what its backward cannot do alone."""

    @property
    def after_backward(self) -> Callable[[dict[int, Tensor]], None] | None:
        """What replays the effects of backward, given its outputs by slot, if it has any."""

    def gradients(
        self, incoming: Gradients, replaced: Gradients, of_slots: Sequence[int], of_arguments: Sequence[int]
    ) -> list[Tensor | None]:
        """The total gradients of some outputs, and then of some arguments, with a graph in grad mode."""
        ...


class OutputObservers(NamedTuple):
    """What asks for the gradient of one output."""

    hooks: OrderedDict[int, Callable[[Tensor], Tensor | None]]
    retainers: "weakref.WeakValueDictionary[int, Tensor]"


def _step_fed_by(tensor: Tensor | GradientEdge) -> Any:
    """The step's node, if `tensor` is an output that feeds its others and backward is still to come."""
    if "feeds_compiled_outputs" in getattr(tensor, "__dict__", ()):
        raise BackwardError(
            "cannot give the gradient of this output: it feeds other outputs, and shares memory with one "
            "or with an input.\n  Use a clone of it in forward, or register the hook there."
        )
    node: Any = tensor.grad_fn if isinstance(tensor, Tensor) else tensor.node
    is_live = getattr(node, "step_call", None) is not None
    return node if is_live and tensor.output_nr in node.step.feeding else None


def _observers_of(tensor: Tensor) -> OutputObservers | None:
    if (node := _step_fed_by(tensor)) is None:
        return None
    node.observers = node.observers or {}
    return node.observers.setdefault(
        tensor.output_nr, OutputObservers(OrderedDict(), weakref.WeakValueDictionary())
    )


def _register_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle | None:
    if (observers := _observers_of(tensor)) is None:
        return None
    handle = RemovableHandle(observers.hooks)
    observers.hooks[handle.id] = hook
    return handle


def _retain_grad(tensor: Tensor) -> None:
    if (observers := _observers_of(tensor)) is not None:
        observers.retainers[id(tensor)] = tensor


def observe(node: Any, call: StepCall, incoming: Gradients) -> dict[int, Tensor]:
    """Run a step's hooks, and return the gradients that they replaced.

    The totals that `autograd.grad` has asked for, by the keys of `node.wanted`, are put in there.
    """
    wanted = vars(node).pop("wanted", {})
    observers: Mapping[int, OutputObservers] = node.observers or {}
    slots = [slot for slot in node.step.feeding if slot in wanted or any(observers.get(slot, ()))]
    replaced, totals, is_stale = {}, {}, True
    for position, slot in enumerate(slots):
        if is_stale:
            totals.update(zip(slots[position:], call.gradients(incoming, replaced, slots[position:], ())))
        total, is_stale = totals[slot], False
        if total is None or slot not in observers:
            continue
        version = internals.version_of(total)
        for hook in list(observers[slot].hooks.values()):
            total = total if (result := hook(total)) is None else result
        if total is not totals[slot] or internals.version_of(total) != version:
            replaced[slot], totals[slot], is_stale = total, total, True
        # Torch has added the part from outside. A tensor that was written to has moved to another node.
        for tensor in observers[slot].retainers.values():
            if tensor.grad_fn is node:
                with patches.ignored_warning("The .grad attribute of a Tensor that is not a leaf"):
                    before = tensor.grad
                inside = total - incoming.get(slot, 0)
                tensor.grad = inside if before is None else before + inside
    wanted.update({slot: totals[slot] for slot in wanted})
    return replaced


def _run_backward(run: Callable[..., Any], *positional: Any, **options: Any) -> Any:
    """Stands in for torch's entry to its engine."""
    arguments = list(positional)
    inputs = arguments[4] if len(arguments) > 4 else ()
    nodes = [*map(_step_fed_by, inputs)]
    if not any(nodes):
        return run(*arguments, **options)
    if options.get("accumulate_grad"):
        raise BackwardError(
            "backward(inputs=...) names an output of a compiled module that feeds its other outputs.\n"
            "  Use torch.autograd.grad, or retain_grad() and a plain backward()."
        )
    creates_graph, allows_unused = arguments[3], arguments[5]
    calls = {node: node.step_call for node in nodes if node is not None}
    edges = [GradientEdge(node, slot) for node in calls for slot in node.step.conflicts]
    totals: dict[Any, dict[int, Tensor | None]] = {node: {} for node in calls}
    for node, edge in zip(nodes, inputs):
        if node is not None:
            totals[node][edge.output_nr], node.wanted = None, totals[node]
    results = list(run(*arguments[:4], (*inputs, *edges), True, **options))
    for node, call in calls.items():
        arrived = zip(edges, results[len(inputs) :])
        incoming = {edge.output_nr: x for edge, x in arrived if edge.node is node and x is not None}
        # The node's own backward has seen to it, if that ran hooks.
        if incoming and "wanted" in vars(node):
            with torch.set_grad_enabled(creates_graph):
                observe(node, call, incoming)
        vars(node).pop("wanted", None)
    for index, node in enumerate(nodes):
        if node is not None:
            results[index] = totals[node][inputs[index].output_nr]
    if not allows_unused and any(result is None for result in results[: len(inputs)]):
        raise BackwardError(
            "one of the differentiated tensors appears to not have been used in the graph.\n"
            "  Set allow_unused=True if this is the desired behavior."
        )
    return tuple(results[: len(inputs)])


@cache
def watch_gradient_requests() -> None:
    """Patch torch, when the first step that has a backward is made."""
    patches.intercept_gradient_requests(_register_hook, _retain_grad, _run_backward)
