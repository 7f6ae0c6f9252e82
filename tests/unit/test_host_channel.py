"""The hosts' all-gather, in one round and in several."""

import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
from ranks import on_ranks

from shardwright.runtime.comm import host_channel, rank_store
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


def blame(channel, timeout):
    with pytest.raises(AbsenceError) as caught:
        channel.all_equal(b"same", timeout)
    return caught.value.ranks


def blamed_by_the_others(faulty, fault, radix, timeout, store_fault=None):
    """Whom each of six ranks but the `faulty` ones names, at two meetings in a row."""

    def work(mesh):
        channel = HostChannel(tuple(range(6)), TIMEOUT)
        dist.barrier()
        if store_fault:
            rank_store.internals.default_store = lambda: mock.Mock(set=store_fault, check=store_fault)
        if dist.get_rank() in faulty:
            time.sleep(0.2)
            fault()
        # Some are waiting when it goes, and some come after.
        time.sleep(dist.get_rank() % 2 * 0.3)
        return blame(channel, timeout), blame(channel, timeout)

    with mock.patch.object(host_channel, "_RADIX", radix):
        return [blamed for blamed in on_ranks({"all": 6}, work, dying=faulty) if blamed]


def die():
    os._exit(0)


def stall(*_):
    time.sleep(1000)


def refuse(*_):
    raise dist.DistNetworkError("Broken pipe")


@pytest.mark.parametrize(
    ("dead", "radix", "store_fault"),
    [([3], 2, None), ([1, 3], 8, None), ([0], 2, refuse), ([0], 8, refuse), ([3], 8, stall)],
    ids=["two rounds", "two ranks", "two rounds and no store", "no store", "frozen store"],
)
@mock.patch.object(rank_store, "_PATIENCE_SECONDS", 1)
def test_only_the_ranks_that_died_are_named_and_none_waits_for_the_timeout(dead, radix, store_fault):
    blamed = blamed_by_the_others(dead, die, radix, timedelta(days=1), store_fault)
    assert blamed == [(dead, dead)] * (6 - len(dead))


@pytest.mark.parametrize("radix", [2, 8])
@mock.patch.object(rank_store, "_GRACE_SECONDS", 2)
def test_only_the_rank_that_stalled_is_named(radix):
    assert blamed_by_the_others([3], stall, radix, timedelta(seconds=2)) == [([3], [3])] * 5


def test_a_rank_that_gave_up_at_another_meeting_is_not_blamed_and_a_late_one_names_itself():
    def work(mesh):
        rank, channels = dist.get_rank(), {}
        for ranks in [(0, 1), (1, 2)]:
            if rank in ranks:
                channels[ranks] = HostChannel(ranks, TIMEOUT)
        for turn, ranks in [(1, (1, 2)), (0, (0, 1)), (2, (1, 2))]:
            if rank == turn:
                blamed = blame(channels[ranks], timedelta(seconds=0.1))
            dist.barrier()
        return blamed

    assert on_ranks({"all": 3}, work) == [[2]] * 3
