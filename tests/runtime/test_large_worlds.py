"""The way in which many ranks agree, by relaying."""

import os
import time
from unittest import mock

import pytest
import torch.distributed as dist
from ranks import DEVICE, Pool, on_ranks
from reference import WIDTH, Stack, assert_trains_alike, capture, data, pair, rank, square_loss
from torch.distributed.device_mesh import DeviceMesh

from shardpass import ShardpassError
from shardpass.runtime.consensus.control import Envelope
from shardpass.runtime.session import Session
from shardpass.runtime.transport.backends import Messages


def relaying(**options):
    """A model and its reference, on a group of their own so that the ranks connect anew."""
    return pair(Stack(), mesh=DeviceMesh.from_group(dist.new_group(), DEVICE), **options)


@on_ranks(3, 4)
def test_ranks_that_differ_train_alike():
    def run(model, step):
        skip = [(), (0, 2), (1,), ()][(rank() + step) % 4] if step else ()
        return model(data(2, WIDTH, step=step), skip).square().mean()

    model, reference = relaying()
    with capture("eager"):
        assert_trains_alike(model, reference, run)
        loss = square_loss(model, 0)
        with pytest.raises(ShardpassError, match=r"out of step: rank \d is at .* unit"):
            square_loss(model, 1) if rank() == 2 else loss.backward()


@on_ranks(3, 4)
def test_a_round_takes_two_messages_and_notices_any_one_rank():
    channel = relaying()[0]._shardpass.engine.group._channel
    with mock.patch.object(Messages, "send", autospec=True, side_effect=Messages.send) as send:
        assert channel.exchange("same", 60) is None
    assert send.call_count == 2
    for odd in range(dist.get_world_size()):
        heard = channel.exchange("odd" if rank() == odd else "same", 60)
        assert heard == {odd: "odd", int(odd == 0): "same"}
    answer = channel.ask_first(rank(), lambda all: Envelope(all, [-each for each in all]), 60)
    assert answer.for_all == list(range(dist.get_world_size())) and answer.by_rank[0] == -rank()


@pytest.mark.slow
@on_ranks(4)
def test_a_silent_rank_is_named_though_another_came_late():
    model, _ = relaying(timeout=60)
    group = model._shardpass.engine.group
    # Rank 0 hears of rank 1 only through rank 2, which is still waiting when rank 0 gives up.
    group.timeout = 1 if rank() == 0 else 3
    if rank() != 1:
        with pytest.raises(ShardpassError, match=r"^rank 1 did not answer"):
            Session(group).meet("a test")
    dist.barrier()
    if rank() == 1:
        with pytest.raises(ShardpassError, match=r"^rank 1 did not answer"):
            Session(group).meet("a test")


def die_between_steps():
    model, _ = relaying(timeout=100)
    with capture("eager"):
        square_loss(model, 0).backward()
        dist.barrier()
        if rank() == 1:
            os._exit(1)
        start = time.monotonic()
        with pytest.raises(ShardpassError, match=r"^rank 1 closed its connection"):
            square_loss(model, 1)
    return time.monotonic() - start


@pytest.mark.slow
def test_a_dead_rank_is_named_without_waiting_for_the_timeout():
    ranks = Pool(4)
    try:
        first, _, *others = ranks.run(die_between_steps, may_die=[1])
        assert max(first, *others) < 100
    finally:
        ranks.close()


def die_and_leave(folder):
    group = pair(Stack(), timeout=20)[0]._shardpass.engine.group
    dist.barrier()
    if rank() == 3:  # dies after the first hop, so some ranks finish the round and others do not
        del group._channel._hops[1:]
        Session(group).meet("a test")
        os._exit(1)
    with pytest.raises(ShardpassError) as error:
        Session(group).meet("a test")
        Session(group).meet("a test")
    (folder / str(rank())).write_text(str(error.value))
    os._exit(0)


def test_a_survivor_that_has_left_is_not_blamed(tmp_path):
    ranks = Pool(4)
    try:
        ranks.run(die_and_leave, may_die=range(4), folder=tmp_path)
    finally:
        ranks.close()
    for survivor in "012":
        assert (tmp_path / survivor).read_text().startswith("rank 3 closed its connection")


@on_ranks(3)
def test_without_a_store_the_error_says_that_it_is_unsure():
    model, _ = relaying()
    group = model._shardpass.engine.group
    group._roll_call._store = mock.Mock(**{"append.side_effect": dist.DistNetworkError("gone")})
    group._roll_call._store.check.return_value = False
    group.timeout = 0.3
    if rank() != 1:
        with pytest.raises(ShardpassError, match="may only have lost another rank"):
            Session(group).meet("a test")
    dist.barrier()
