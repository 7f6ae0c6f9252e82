"""A strict transport: the NCCL path's calls over gloo, with no tags, and none that the ranks differ in.

Before each call its group compares the kind and the size, and blocks. So ranks that start calls on two groups
in different orders wait for each other until the timeout, as NCCL's would.
"""

import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from shardwright.errors import CommunicationError
from shardwright.runtime.comm import communicator, native_collectives
from shardwright.runtime.comm.collectives import STAGES_TAG
from shardwright.runtime.comm.launches import CollectiveLauncher
from shardwright.runtime.comm.native_collectives import NativeCollectives
from shardwright.runtime.comm.torch_transport import BatchedTransport


def _of_all_ranks(own, group):
    calls = [None] * dist.get_world_size(group)
    try:
        # Tests that count a step's traffic must not see this.
        with _disable_current_modes():
            dist.all_gather_object(calls, own, group=group)
    except RuntimeError as error:
        raise CommunicationError.of("a collective", error) from error
    return calls


def _require_same(call, group):
    calls = _of_all_ranks(call, group)
    assert all(other == call for other in calls), f"the ranks start different calls: {calls}"


def _size(tensor):
    return tensor.numel(), tensor.dtype


class StrictTransport(BatchedTransport):
    def transfer(self, sends, receives, tag):
        if tag == STAGES_TAG:
            return super().transfer(sends, receives, 0)
        messages = [[(peer, tensor.nbytes) for peer, tensor in side] for side in (sends, receives)]
        calls = _of_all_ranks(("transfer", *messages), self.group)
        assert all(call[0] == "transfer" for call in calls), f"the ranks start different calls: {calls}"
        for peer, (_, theirs, _) in enumerate(calls):
            sent = [size for to, size in theirs if to == self.index]
            assert sent == [size for source, size in messages[1] if source == peer], (
                f"messages differ: {calls}"
            )
        return super().transfer(sends, receives, 0)

    def broadcast(self, tensor):
        _require_same(("broadcast", tensor.nbytes), self.group)
        return super().broadcast(tensor)


class StrictLauncher(CollectiveLauncher):
    def _require_same(self, kind, sent, op=None):
        _require_same((kind, [*map(_size, sent)], str(op)), self.group)

    def all_gather(self, pairs):
        self._require_same("all_gather", [sent for _, sent in pairs])
        return super().all_gather(pairs)

    def reduce_scatter(self, pairs, op):
        self._require_same("reduce_scatter", [sent for _, sent in pairs], op)
        return super().reduce_scatter(pairs, op)

    def all_reduce(self, tensors, op):
        self._require_same("all_reduce", tensors, op)
        return super().all_reduce(tensors, op)

    def all_to_all(self, pairs):
        self._require_same("all_to_all", [sent for _, sent in pairs])
        return super().all_to_all(pairs)

    def exchange_rows(self, pairs, sent, arriving):
        calls = _of_all_ranks(("rows", [(x.shape[1:], x.dtype) for x, _ in pairs], sent), self.group)
        assert all(call[:2] == calls[0][:2] for call in calls), f"the ranks start different calls: {calls}"
        assert [call[2][self.group.rank()] for call in calls] == list(arriving), f"rows differ: {calls}"
        return super().exchange_rows(pairs, sent, arriving)


def use_strict_transport():
    """From now on, in this process. Call it on a rank, before anything is compiled."""
    native_collectives.CollectiveLauncher = StrictLauncher
    communicator.BatchedTransport = StrictTransport
    communicator._collectives = lambda group, device: NativeCollectives(StrictTransport(group, device))
