"""Collectives along one mesh axis, as messages between pairs of ranks on any transport.

On gloo these beat its own collectives. Large tensors travel on their own, from where they lie and
into where they belong, and small ones share a message.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..allocation import empty
from .cuts import Cut, geometry, recut_route
from .transport import Transport

# A collective that has started. Calling it waits, and gives the results.
Finish: TypeAlias = Callable[[], list[Tensor]]

# Below this, copying into a shared message is cheaper than a message of one's own.
OWN_MESSAGE_BYTES = 256 << 10

# The messages between a pipeline's stages, which only two ranks take part in. No collective has it.
STAGES_TAG = 0x8000

COMBINE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def term_scale(ranks: int) -> float:
    """What the terms of an average are multiplied by, so that their sum cannot overflow.

    It is a power of two, which rounds nothing.
    """
    return 0.5 ** (ranks - 1).bit_length()


def average_of(total: Tensor, ranks: int) -> Tensor:
    """The average, from the sum of the scaled terms."""
    rest = ranks * term_scale(ranks)
    return total if rest == 1 else total.div_(rest)


def combined(reduction: str, terms: Sequence[Tensor], out: Tensor | None) -> Tensor:
    """Reduce the terms in their order. `out` may be one of the first two."""
    first, second, *rest = terms
    if reduction != "avg":
        total = COMBINE[reduction](first, second, out=out)
        for term in rest:
            COMBINE[reduction](total, term, out=total)
        return total
    first, second = (second, first) if out is second else (first, second)
    scale = term_scale(len(terms))
    total = torch.mul(first, scale, out=out)
    for term in (second, *rest):
        if term.dtype == torch.float16:
            # Scaling does round the smallest of these, so each term must be treated alike on all ranks.
            total.add_(term * scale)
        else:
            total.add_(term, alpha=scale)
    return average_of(total, len(terms))


class Incoming(NamedTuple):
    """A tensor to receive: its shape, a tensor of its type, and perhaps the place where it belongs."""

    shape: Sequence[int]
    like: Tensor
    place: Tensor | None = None


def message_plan(
    sizes: Sequence[tuple[int, torch.dtype]], limit: int, keys: Sequence[object] = ()
) -> list[list[int]]:
    """Which tensors, given by their element counts and types, travel together. Both sides get the same."""
    messages: dict[object, list[int]] = defaultdict(list)
    for index, (count, dtype) in enumerate(sizes):
        messages[index if count * dtype.itemsize >= limit else (dtype, keys and keys[index])].append(index)
    return list(messages.values())


def could_drop_nan(tensors: Sequence[Tensor], reductions: Sequence[str]) -> bool:
    """Whether a backend's own reduction could lose a NaN.

    Gloo's and NCCL's maximum and minimum pass over one, and eager's keep it.
    """
    return any(kind in ("max", "min") and x.is_floating_point() for x, kind in zip(tensors, reductions))


def packed(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0].resolve_conj().resolve_neg().contiguous()
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def unpacked(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    if len(shapes) == 1:
        return [flat.view(shapes[0])]
    pieces = flat.split_with_sizes([torch.Size(shape).numel() for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes)]


class Collectives:
    """The collectives among the ranks of a transport. A subclass may use a backend's own for some."""

    def __init__(self, transport: Transport) -> None:
        self.transport, self.size, self.index = transport, transport.size, transport.index
        self.peers = [peer for peer in range(self.size) if peer != self.index]

    def exchange(
        self, outgoing: Mapping[int, Sequence[Tensor]], incoming: Mapping[int, Sequence[Incoming]], tag: int
    ) -> Callable[[], dict[int, list[Tensor]]]:
        """Start trading lists of tensors with peers. The result waits, and gives what each peer sent."""
        sends, receives, messages = [], [], {}
        for peer, tensors in outgoing.items():
            if id(tensors) not in messages:
                plan = message_plan([(tensor.numel(), tensor.dtype) for tensor in tensors], OWN_MESSAGE_BYTES)
                messages[id(tensors)] = [packed([tensors[index] for index in members]) for members in plan]
            sends += [(peer, message) for message in messages[id(tensors)] if message.numel()]
        arrived: dict[int, list[Any]] = {}
        for peer, expected in incoming.items():
            arrived[peer] = [None] * len(expected)
            sizes = [(torch.Size(entry.shape).numel(), entry.like.dtype) for entry in expected]
            for members in message_plan(sizes, OWN_MESSAGE_BYTES):
                first = expected[members[0]]
                if len(members) == 1 and first.place is not None and first.place.is_contiguous():
                    message = arrived[peer][members[0]] = first.place
                else:
                    message = empty(sum(sizes[index][0] for index in members), first.like)
                    for index, view in zip(members, unpacked(message, [expected[i].shape for i in members])):
                        arrived[peer][index] = view
                if message.numel():
                    receives.append((peer, message))
        wait = self.transport.transfer(sends, receives, tag)

        def finish() -> dict[int, list[Tensor]]:
            wait()
            return arrived

        return finish

    def _assemble(
        self, outgoing: Mapping[int, Sequence[Tensor]], own: Sequence[Tensor], cuts: Sequence[Cut], tag: int
    ) -> Finish:
        """Join a piece from each rank into a new tensor, for each of `own`."""
        shapes = [geometry(cut, self.size) for cut in cuts]
        wholes = [empty(shape.shape(piece), piece) for piece, shape in zip(own, shapes)]
        incoming = {
            peer: [
                Incoming(s.shape(whole, peer), whole, s.view(whole, peer)) for whole, s in zip(wholes, shapes)
            ]
            for peer in self.peers
        }
        receive = self.exchange(outgoing, incoming, tag)
        for whole, shape, piece in zip(wholes, shapes, own):
            shape.put(whole, self.index, piece)

        def finish() -> list[Tensor]:
            for peer, pieces in receive().items():
                for whole, shape, piece, entry in zip(wholes, shapes, pieces, incoming[peer]):
                    if piece is not entry.place:
                        shape.put(whole, peer, piece)
            return wholes

        return finish

    def _split_by_rank(self, tensors: Sequence[Tensor], cuts: Sequence[Cut]) -> dict[int, list[Tensor]]:
        shapes = [geometry(cut, self.size) for cut in cuts]
        return {
            rank: [s.take(tensor, rank) for tensor, s in zip(tensors, shapes)] for rank in range(self.size)
        }

    def _reduce(self, pieces: dict[int, Any], reductions: Sequence[str], tag: int) -> Finish:
        """Send each rank its pieces, and combine this rank's with those that arrive."""
        own = pieces.pop(self.index)
        expected = [Incoming(piece.shape, piece) for piece in own]
        receive = self.exchange(pieces, dict.fromkeys(self.peers, expected), tag)

        def finish() -> list[Tensor]:
            terms = receive() | {self.index: own}
            # In the order of the ranks, so that all who reduce the same values round alike.
            return [
                combined(reduction, row, out=row[0] if self.index else row[1])
                for reduction, *row in zip(reductions, *(terms[rank] for rank in range(self.size)))
            ]

        return finish

    def all_gather(self, tensors: Sequence[Tensor], cuts: Sequence[Cut], tag: int) -> Finish:
        return self._assemble(dict.fromkeys(self.peers, tensors), tensors, cuts, tag)

    def all_to_all(self, tensors: Sequence[Tensor], cuts: Sequence[tuple[Cut, Cut]], tag: int) -> Finish:
        if any(before[0] == after[0] for before, after in cuts):
            return self._recut(tensors, cuts, tag)
        pieces = self._split_by_rank(tensors, [after for _, after in cuts])
        return self._assemble(pieces, pieces.pop(self.index), [before for before, _ in cuts], tag)

    def _recut(self, tensors: Sequence[Tensor], cuts: Sequence[tuple[Cut, Cut]], tag: int) -> Finish:
        """Change from one cut of a dimension to another: each rank sends the items that a peer is to have."""
        if len(tensors) > 1:
            started = [self.all_to_all([tensor], [pair], tag) for tensor, pair in zip(tensors, cuts)]
            return lambda: [finish()[0] for finish in started]
        (tensor,), dim = tensors, cuts[0][0][0]
        route = recut_route(*cuts[0], self.size, self.index, tensor.device)
        pieces = {rank: [tensor.index_select(dim, places)] for rank, places in enumerate(route.sent)}

        def shape(length: int) -> list[int]:
            return [*tensor.shape[:dim], length, *tensor.shape[dim + 1 :]]

        own = {self.index: pieces.pop(self.index)}
        receive = self.exchange(
            pieces, {p: [Incoming(shape(route.arriving[p]), tensor)] for p in self.peers}, tag
        )

        def finish() -> list[Tensor]:
            arrived = receive() | own
            joined = torch.cat([arrived[rank][0] for rank in range(self.size)], dim)
            return [joined.index_select(dim, route.order)]

        return finish

    def exchange_rows(
        self, tensors: Sequence[Tensor], sent: Sequence[int] | None, arriving: Sequence[int], tag: int
    ) -> Finish:
        """Send each rank as many rows in turn as `sent` says, or all of them, and join those that arrive."""
        wholes = [empty((sum(arriving), *tensor.shape[1:]), tensor) for tensor in tensors]
        places = [*zip(*(whole.split_with_sizes(arriving) for whole in wholes))]
        pieces = (
            [tensors] * self.size if sent is None else [*zip(*(x.split_with_sizes(sent) for x in tensors))]
        )
        incoming = {peer: [Incoming(x.shape, x, x) for x in places[peer]] for peer in self.peers}
        receive = self.exchange({peer: pieces[peer] for peer in self.peers}, incoming, tag)
        for place, piece in zip(places[self.index], pieces[self.index]):
            place.copy_(piece)

        def finish() -> list[Tensor]:
            for peer, arrived in receive().items():
                for place, piece in zip(places[peer], arrived):
                    if piece is not place:
                        place.copy_(piece)
            return wholes

        return finish

    def reduce_scatter(
        self, tensors: Sequence[Tensor], details: Sequence[tuple[str, Cut]], tag: int
    ) -> Finish:
        return self._reduce(
            self._split_by_rank(tensors, [cut for _, cut in details]), [kind for kind, _ in details], tag
        )

    def all_reduce(
        self, tensors: Sequence[Tensor], reductions: Sequence[str], tag: int, spent: Sequence[int]
    ) -> Finish:
        """Start reducing each tensor over all ranks. Those at the indices in `spent` may be overwritten."""
        return self._reduce(dict.fromkeys(range(self.size), tensors), reductions, tag)
