"""How the outputs of a call hang together in eager's autograd graph, which one node cannot show."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from .. import torch_internals as internals


class OutputGraph(NamedTuple):
    """Relations among the differentiable outputs, by their slots."""

    # Those from which other outputs are computed, in the order in which backward reaches them.
    feeding: tuple[int, ...]
    # For each, those that can have no backward after its own, since it frees what they saved.
    conflicts: dict[int, frozenset[int]]


@cache
def _saves_tensors(node_type: type) -> bool:
    return any(name.startswith("_raw_saved") for name in dir(node_type))


def edges_behind(tensors: Iterable[torch.Tensor]) -> set[tuple[Any, int]]:
    """The edges along which a backward from these tensors goes on, each as a node and one of its outputs."""
    edges: set[tuple[Any, int]] = set()
    queue: list[Any] = [tensor.grad_fn for tensor in tensors]
    while queue:
        following = set(node.next_functions) - edges if (node := queue.pop()) is not None else set()
        edges |= following
        queue += [node for node, _ in following]
    return edges


def saves_tensors(tensor: torch.Tensor) -> bool:
    """Whether a backward from it frees anything, and so can run only once."""
    queue: list[Any] = [tensor.grad_fn]
    seen = set()
    for node in queue:
        if node is not None and node not in seen:
            if _saves_tensors(type(node)):
                return True
            seen.add(node)
            queue += [following for following, _ in node.next_functions]
    return False


def output_graph(outputs: Mapping[int, torch.Tensor]) -> OutputGraph:
    roots: dict[int, Any] = {slot: x.grad_fn for slot, x in outputs.items() if x.grad_fn is not None}
    edges = edges_behind(outputs.values())
    nodes = {*roots.values(), *(node for node, _ in edges if node is not None)}
    # By node, the outputs whose backward runs it.
    reaching: dict[Any, frozenset[int]] = defaultdict(frozenset)
    for slot, node in roots.items():
        reaching[node] |= {slot}
    for node in sorted(nodes, key=internals.sequence_number, reverse=True):
        for following, _ in node.next_functions:
            reaching[following] |= reaching[node]
    groups = {reaching[node] for node in nodes if _saves_tensors(type(node))}
    conflicts = {slot: frozenset([slot]).union(*(g for g in groups if slot in g)) for slot in outputs}
    feeding = [slot for slot, node in roots.items() if (node, outputs[slot].output_nr) in edges]
    feeding.sort(key=lambda slot: -internals.sequence_number(roots[slot]))
    return OutputGraph(tuple(feeding), conflicts)
