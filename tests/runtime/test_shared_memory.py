"""Rings between two ranks of one host. Threads stand for the ranks."""

import os
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from shardpass.runtime.transport.shared_memory import with_shared_memory

LONG = timedelta(seconds=60)
RING = 2**16


def connected():
    said, barrier = defaultdict(dict), threading.Barrier(2)

    def connect(rank):
        def exchange(topic, ours):
            said[topic][rank] = ours
            barrier.wait(60)
            return said[topic]

        gloo = SimpleNamespace(rank=lambda: rank, size=lambda: 2)
        return with_shared_memory(gloo, [0, 1], [1 - rank], RING, exchange)

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(connect, range(2)))


def message(count):
    return torch.randint(256, (count,), dtype=torch.uint8, device="cpu")


def test_messages_of_any_size_arrive_in_order_though_the_sender_never_waits():
    groups = connected()
    sent = [message(count) for count in (1, RING - 1, 5 * RING + 3, 17, RING)]
    received = [torch.empty_like(each) for each in sent]
    for each in sent:
        groups[0].send([each], 1, 0)
    for work in reversed([groups[1].recv([each], 0, 0) for each in received]):
        work.wait(LONG)
    assert all(map(torch.equal, sent, received))


def test_a_peer_that_has_gone_is_noticed_after_its_last_message():
    first, second = connected()
    first.send([sent := message(9)], 1, 0).wait(LONG)
    first.close()
    second.recv([received := message(9)], 0, 0).wait(LONG)
    assert torch.equal(sent, received)
    for post in (second.recv, second.send):
        with pytest.raises(RuntimeError, match="closed"):
            post([message(1)], 0, 0).wait(LONG)


def test_a_message_that_comes_after_its_timeout_overwrites_nothing():
    first, second = connected()
    target = torch.zeros(4, dtype=torch.uint8, device="cpu")
    with pytest.raises(RuntimeError, match="Timed out"):
        second.recv([target], 0, 0).wait(timedelta(milliseconds=10))
    with pytest.raises(RuntimeError, match="closed"):
        first.send([target + 1], 1, 0).wait(LONG)
    assert not target.any()


def test_it_needs_no_file():
    before = set(os.listdir("/dev/shm"))
    groups = connected()
    assert all(hasattr(group, "send") for group in groups)
    assert set(os.listdir("/dev/shm")) <= before


def test_it_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("SHARDPASS_SHARED_MEMORY", "0")
    assert [type(group) for group in connected()] == [SimpleNamespace] * 2
