"""The hosts' all-gather, in one round and in several."""

from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
from ranks import on_ranks

from shardwright.runtime.comm import host_channel
from shardwright.runtime.comm.host_channel import AbsenceError, HostChannel

TIMEOUT = timedelta(seconds=60)


@pytest.mark.parametrize("radix", [2, 3, 8])
def test_messages_of_any_length_arrive_in_the_order_of_the_ranks(radix):
    def work(mesh):
        rank = dist.get_rank()
        channel = HostChannel(tuple(range(5)), TIMEOUT)
        for step in (0, 1, 700):
            messages = [bytes([other]) * (other * step) + b" " for other in range(5)]
            assert channel.all_gather(messages[rank], TIMEOUT) == messages
        assert channel.all_equal(b"same", TIMEOUT)
        for odd in range(5):
            assert not channel.all_equal(b"else" if rank == odd else b"same", TIMEOUT)

    with mock.patch.object(host_channel, "_RADIX", radix):
        on_ranks({"all": 5}, work)


def test_a_rank_that_never_comes_is_named():
    def work(mesh):
        if dist.get_rank() == 0:
            with pytest.raises(AbsenceError) as caught:
                HostChannel((0, 1), timedelta(seconds=1))
            assert caught.value.ranks == [1]

    on_ranks({"all": 2}, work)
