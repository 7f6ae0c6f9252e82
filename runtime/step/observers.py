"""Shows hooks, `retain_grad` and `autograd.grad` the whole gradient of an output that feeds other outputs.

Autograd knows only the part that comes from outside the step, which is one node. So such requests are kept
on that node, and its backward computes the totals.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle

from ... import patches
from ... import torch_internals as internals
from ...errors import BackwardError
from . import second_order

Gradients = Mapping[int, Tensor]


Hook = Callable[[Any], Tensor | None]

# What makes the contexts in which each backward pass runs.
BACKWARD_CONTEXTS: set[Callable[[], AbstractContextManager[None]]] = set()


class Upstream(NamedTuple):
    """What the gradient of one output flows on to: a step's arguments, and outputs by their slots."""

    arguments: Sequence[int]
    slots: Collection[int]


class StepCall(Protocol):
    """One call of a compiled step, for what its backward cannot do alone."""

    @property
    def after_backward(self) -> Callable[[dict[int, Tensor]], None] | None:
        """What replays the effects of backward, given its outputs by slot, if it has any."""

    def upstream(self, slot: int) -> Upstream: ...

    def step_with(self, slots: tuple[int, ...], replaced: Collection[int]) -> Any:
        """The `Executable` for gradients in `slots`, of which those in `replaced` are whole ones."""

    @property
    def bypassed(self) -> Collection[int]:
        """For a derivative, the outputs of the step before it that its own backward goes past."""
        ...

    def totals(self, incoming: Gradients, replaced: Gradients, slots: Sequence[int]) -> list[Tensor | None]:
        """The whole gradients of some outputs."""
        ...

    def derivative(
        self,
        incoming: Gradients,
        replaced: Gradients,
        watched: Mapping[int, Tensor],
        of_slots: Sequence[int],
        of_arguments: Sequence[int],
    ) -> list[Tensor | None]:
        """Those of outputs and then of arguments, with a graph that goes through the `watched` outputs."""
        ...


def gradients_of(
    node: Any, incoming: Gradients, replaced: Gradients, slots: Sequence[int], arguments: Sequence[int] = ()
) -> list[Tensor | None]:
    """The whole gradients of a step's outputs. In grad mode they have a graph, and arguments' may follow."""
    if not torch.is_grad_enabled():
        return node.step_call.totals(incoming, replaced, slots)
    watched = second_order.watched_outputs(node)
    gradients = node.step_call.derivative(incoming, replaced, watched, slots, arguments)
    second_order.note_derivative(node, gradients)
    return gradients


class _Retainer:
    """An output that keeps its gradient. Torch adds only the part from outside, so that is undone."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._before = weakref.ref(tensor), None

    def note_gradient(self, *_: object) -> None:
        if (tensor := self._tensor()) is not None:
            with patches.ignored_warning("The .grad attribute of a Tensor that is not a leaf"):
                self._before = tensor.grad

    def add(self, node: Any, total: Tensor | None) -> None:
        before, self._before = self._before, None
        # A tensor that was written to has moved to another node.
        if (tensor := self._tensor()) is not None and tensor.grad_fn is node:
            tensor.grad = before if total is None else total.clone() if before is None else before + total


class OutputObservers(NamedTuple):
    """What asks for the gradient of one output."""

    hooks: OrderedDict[int, Hook]
    retainers: dict[int, _Retainer]


def _node_of(tensor: Tensor | GradientEdge) -> Any:
    return tensor.grad_fn if isinstance(tensor, Tensor) else tensor.node


def _step_of(tensor: Tensor | GradientEdge) -> Any:
    """The step's node, if `tensor` is one of several outputs and backward is still to come."""
    if "feeds_compiled_outputs" in getattr(tensor, "__dict__", ()):
        raise BackwardError(
            "cannot give the gradient of this output: it feeds other outputs, and shares memory with one "
            "or with an input.\n  Use a clone of it in forward, or register the hook there."
        )
    node = _node_of(tensor)
    return node if getattr(node, "step_call", None) is not None and len(node.step.conflicts) > 1 else None


def _feeds(node: Any, tensor: Tensor | GradientEdge) -> bool:
    return node is not None and tensor.output_nr in node.step.feeding


def _observers_of(node: Any, slot: int) -> OutputObservers:
    node.observers = node.observers or {}
    return node.observers.setdefault(slot, OutputObservers(OrderedDict(), {}))


def wanted_arguments(node: Any) -> list[int]:
    """The arguments of a step whose gradients the running backward goes on with."""
    nodes = enumerate(node.next_functions)
    return [index for index, (following, _) in nodes if internals.is_gradient_wanted(following)]


def _is_on_the_way(node: Any, call: StepCall, slot: int, arguments: Collection[int]) -> bool:
    """Whether eager's backward would pass an output, to get to these arguments or to the outputs it names."""
    named, upstream = vars(node).get("named", ()), call.upstream(slot)
    reaches_output = any(other == slot or other in upstream.slots for other in named)
    return reaches_output or any(index in arguments for index in upstream.arguments)


def _hook_if_reached(reference: "weakref.ref[Any]", slot: int, hook: Hook, gradient: Tensor | None) -> Any:
    """Stands for a hook on an output that feeds no other. Autograd calls those of all outputs together."""
    call = getattr(node := reference(), "step_call", None)
    if call is not None and not internals.is_whole_backward():
        gradient = gradient if _is_on_the_way(node, call, slot, {*wanted_arguments(node)}) else None
    return hook(gradient) if gradient is not None or internals.is_counting_hook(hook) else None


def _register_hook(register: Callable[..., RemovableHandle], tensor: Tensor, hook: Hook) -> RemovableHandle:
    if isinstance(getattr(hook, "__self__", None), _Retainer):
        return register(tensor, hook)
    second_order.note_watch(tensor, handle := _add_hook(register, tensor, hook))
    return handle


def _add_hook(register: Callable[..., RemovableHandle], tensor: Tensor, hook: Hook) -> RemovableHandle:
    if (node := _step_of(tensor)) is None:
        return register(tensor, hook)
    if internals.is_counting_hook(hook):
        internals.skip_if_all_absent(hook)
        node.has_counting_hooks = True
    if not _feeds(node, tensor):
        return register(tensor, partial(_hook_if_reached, weakref.ref(node), tensor.output_nr, hook))
    hooks = _observers_of(node, tensor.output_nr).hooks
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def _retain_grad(tensor: Tensor) -> None:
    second_order.note_watch(tensor, None)
    if _feeds(node := _step_of(tensor), tensor):
        retainers = _observers_of(node, tensor.output_nr).retainers
        if id(tensor) not in retainers:
            retainers[id(tensor)] = _Retainer(tensor)
            tensor.register_hook(retainers[id(tensor)].note_gradient)


def observe(node: Any, call: StepCall, incoming: Gradients, arguments: Sequence[int]) -> dict[int, Tensor]:
    """Run the hooks of a backward that goes on to these arguments, and return the gradients they replaced.

    The totals that `autograd.grad` has asked for, by the keys of `node.wanted`, are put in there.
    """
    wanted, reached = vars(node).pop("wanted", {}), set(arguments)
    observers: Mapping[int, OutputObservers] = node.observers or {}
    observed = [slot for slot in node.step.feeding if slot in wanted or any(observers.get(slot, ()))]
    slots = [slot for slot in observed if _is_on_the_way(node, call, slot, reached)]
    replaced, totals, is_stale = {}, dict.fromkeys(observed), True
    for slot in observed:
        if is_stale and slot in slots:
            rest, is_stale = slots[slots.index(slot) :], False
            totals.update(zip(rest, gradients_of(node, incoming, replaced, rest)))
        if slot in observers and (total := _run_hooks(observers[slot], totals[slot])) is not None:
            replaced[slot], totals[slot], is_stale = total, total, True
        for retainer in observers[slot].retainers.values() if slot in observers else ():
            retainer.add(node, totals[slot])
    wanted.update({slot: totals[slot] for slot in wanted})
    return replaced


def _run_hooks(observers: OutputObservers, total: Tensor | None) -> Tensor | None:
    """The gradient that the hooks of an output leave, if they have changed it."""
    hooks = list(observers.hooks.values())
    if total is None:
        for hook in filter(internals.is_counting_hook, hooks):
            hook(None)
        return None
    gradient, version = total, internals.version_of(total)
    for hook in hooks:
        if (result := hook(gradient)) is not None:
            if (result.shape, result.dtype) != (total.shape, total.dtype):
                raise BackwardError(
                    f"a hook has changed the size or the type of a gradient, from {total.dtype}"
                    f"{[*total.shape]} to {result.dtype}{[*result.shape]}.\n  Return one like its argument."
                )
            gradient = result
    return gradient if gradient is not total or internals.version_of(total) != version else None


def _run_backward(run: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Stands in for torch's entry to its engine."""
    if not BACKWARD_CONTEXTS:
        # The usual `loss.backward()` needs nothing of what follows.
        is_usual = len(arguments) == 5 and not arguments[4] and len(arguments[0]) == 1
        node = getattr(arguments[0][0], "grad_fn", None) if is_usual else None
        if node is not None and not hasattr(node, "has_counting_hooks") and not second_order.has_bypasses():
            return run(*arguments, **options)
        return _run_with_inputs(run, arguments, options)
    with ExitStack() as stack:
        for context in BACKWARD_CONTEXTS:
            stack.enter_context(context())
        return _run_with_inputs(run, arguments, options)


def _run_with_inputs(run: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Run a backward pass, in which the steps know which of their outputs its `inputs` name."""
    inputs = arguments[4] if len(arguments) > 4 else ()
    if second_order.has_bypasses() and arguments:
        second_order.require_no_bypass(
            map(_node_of, arguments[0]), {(_node_of(x), x.output_nr) for x in inputs}
        )
    if (
        len(arguments) > 1
        and len(arguments[0]) == 1
        and hasattr(_node_of(arguments[0][0]), "has_counting_hooks")
    ):
        # Torch does not count a backward's only root among the nodes that run, so it gets a second.
        spare = torch.zeros((), device="cpu", requires_grad=True)
        arguments = (*arguments[0], spare), (*arguments[1], spare.detach()), *arguments[2:]
    nodes = [*map(_step_of, inputs)]
    if not any(nodes):
        return run(*arguments, **options)
    try:
        for node, edge in zip(nodes, inputs):
            if node is not None:
                vars(node).setdefault("named", set()).add(edge.output_nr)
        if not options.get("accumulate_grad"):
            fed = [node if _feeds(node, edge) else None for node, edge in zip(nodes, inputs)]
            return _with_totals(run, fed, arguments, options) if any(fed) else run(*arguments, **options)
        for edge in inputs:
            if isinstance(edge, Tensor):
                _retain_grad(edge)
        return run(*arguments, **options)
    finally:
        for node in filter(None, nodes):
            vars(node).pop("named", None)
            vars(node).pop("wanted", None)


def _with_totals(run: Callable[..., Any], nodes: list[Any], arguments: Any, options: Any) -> tuple[Any, ...]:
    """What `autograd.grad` returns. `nodes` has the step of each input that feeds other outputs."""
    creates_graph, inputs, allows_unused = arguments[3:6]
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
            _require_no_counting_hooks(node)
            with torch.set_grad_enabled(creates_graph):
                observe(node, call, incoming, ())
    for index, node in enumerate(nodes):
        if node is not None:
            results[index] = totals[node][inputs[index].output_nr]
    if not allows_unused and any(result is None for result in results[: len(inputs)]):
        raise BackwardError(
            "one of the differentiated tensors appears to not have been used in the graph.\n"
            "  Set allow_unused=True if this is the desired behavior."
        )
    return tuple(results[: len(inputs)])


def _require_no_counting_hooks(node: Any) -> None:
    """Refuse the hooks that torch runs only while a backward does, which has ended."""
    for observers in (node.observers or {}).values():
        if any(map(internals.is_counting_hook, observers.hooks.values())):
            raise BackwardError(
                "register_multi_grad_hook cannot see an output that feeds others when autograd.grad stops "
                "at the outputs.\n  Use backward(inputs=...), or register_hook."
            )


@cache
def watch_gradient_requests() -> None:
    """Patch torch, when the first step that has a backward is made."""
    patches.intercept_gradient_requests(_register_hook, _retain_grad, _run_backward)
