"""The code that runs on accelerators, as far as a CPU can check it, and on GPUs where there are."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from meshes import hybrid_mesh
from ranks import Pool, on_ranks
from reference import Stack, assert_trains_alike, data, link_of, pair, rank, square_loss

import shardpass
from shardpass.runtime.transport.backends import CollectiveTransport, LocalTransport
from shardpass.runtime.transport.streams import Streams
from shardpass.sharding.launch import start_process_group


@on_ranks(2, 3)
def test_the_backends_own_collectives_give_the_same_numbers():
    model, reference = pair(Stack(depth=2, width=201))
    with mock.patch.object(link_of(model), "transport", CollectiveTransport(dist.new_group())):
        assert_trains_alike(model, reference, lambda m, s: m(data(2, 201, step=s)).sin().mean())


def test_collectives_get_a_stream_of_high_priority():
    device = mock.Mock()
    Streams(device, torch.device("cpu"))
    device.Stream.assert_called_once_with(priority=-1)


@on_ranks(4)
def test_calibration_measures_narrow_products_and_the_replica_link():
    model = shardpass.shard_compile(Stack(), mesh=hybrid_mesh(), memory_budget="1GiB")
    rates, everyones = model._shardpass.runner.planner.hardware, [None] * 4
    dist.all_gather_object(everyones, rates)
    assert everyones == [rates] * 4
    assert rates.narrow_speedup != 1 and rates.replica_bytes_per_second and rates.replica_latency


def test_more_processes_than_devices_are_refused(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    with pytest.raises(shardpass.ShardpassError, match=r"has 2 cuda.*--nproc-per-node 2"):
        start_process_group()
    assert not dist.is_initialized()


def fail_for_good():
    model = shardpass.shard_compile(Stack())
    square_loss(model, 0)
    errors = [RuntimeError("device-side assert"), RuntimeError("any later call")]
    with mock.patch.object(LocalTransport, "all_gather", side_effect=errors):
        with pytest.raises(RuntimeError, match="device-side assert"):
            square_loss(model, 1)
        with pytest.raises(shardpass.ShardpassError, match=r"earlier failure.*any later call"):
            square_loss(model, 2)


def test_the_error_that_broke_the_device_is_the_one_raised():
    rank = Pool(1)  # it is of no use afterwards
    try:
        rank.run(fail_for_good)
    finally:
        rank.close()


def train_on_gpus():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.manual_seed(0)
    model, reference = pair(Stack(width=512).cuda())

    def run(model, step):
        return model(data(8, 512, step=step).cuda(), skip=(rank(),) * step).sin().mean()

    assert_trains_alike(model, reference, run)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_training_over_nccl():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=gpu"]
    subprocess.run([*launch, __file__], check=True, timeout=600)


if __name__ == "__main__":
    train_on_gpus()
