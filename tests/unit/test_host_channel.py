"""The hosts' all-gather, in one round and in several."""

import os
import time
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


def blamed_when(fault, radix, timeout):
    """Whom each of the other ranks names, at two meetings in a row, after rank 3's `fault`."""

    def work(mesh):
        channel = HostChannel(tuple(range(6)), TIMEOUT)
        dist.barrier()
        if dist.get_rank() == 3:
            time.sleep(0.2)
            fault()
        # Some are waiting when it goes, and some come after.
        time.sleep(dist.get_rank() % 2 * 0.3)
        blamed = []
        for _ in range(2):
            with pytest.raises(AbsenceError) as caught:
                channel.all_equal(b"same", timeout)
            blamed.append(caught.value.ranks)
        return blamed

    with mock.patch.object(host_channel, "_RADIX", radix):
        return [blamed for blamed in on_ranks({"all": 6}, work, dying=[3]) if blamed]


@pytest.mark.parametrize("radix", [2, 8])
def test_only_the_rank_that_died_is_named_and_none_waits_for_the_timeout(radix):
    assert blamed_when(lambda: os._exit(0), radix, timedelta(days=1)) == [[[3], [3]]] * 5


@pytest.mark.parametrize("radix", [2, 8])
def test_only_the_rank_that_stalled_is_named(radix):
    assert blamed_when(lambda: time.sleep(1000), radix, timedelta(seconds=2)) == [[[3], [3]]] * 5
