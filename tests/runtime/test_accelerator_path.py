"""The code that runs on accelerators, as far as a CPU can check it, and on GPUs where there are."""

import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from meshes import hybrid_mesh
from ranks import Pool, on_ranks
from reference import Stack, assert_trains_alike, data, link_of, pair, rank, square_loss
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import shardpass
from shardpass.capture.checkpointing import get_rng_state, set_rng_state
from shardpass.runtime.collectives.gather_reduce import Gather
from shardpass.runtime.collectives.link import Link
from shardpass.runtime.collectives.packed import PackedGather
from shardpass.runtime.shards import Shard
from shardpass.runtime.transport.backends import CollectiveTransport, LocalTransport
from shardpass.runtime.transport.buffers import BufferPool
from shardpass.runtime.transport.streams import Streams
from shardpass.sharding.launch import start_process_group


@on_ranks(2, 3)
def test_the_backends_own_collectives_give_the_same_numbers():
    model, reference = pair(Stack(depth=2, width=201))
    with mock.patch.object(link_of(model), "transport", CollectiveTransport(dist.new_group())):
        assert_trains_alike(model, reference, lambda m, s: m(data(2, 201, step=s)).sin().mean())


class Device:
    """Stands in for `torch.cuda`: it records which work each stream is known to come after."""

    def __init__(self):
        self.compute = self.current = self.Stream()
        self.clock = 0

    class Stream:
        def __init__(self):
            self.after = set()

        def wait_stream(self, other):
            self.after |= other.after

    class Event:
        def record(self, stream):
            self.after = set(stream.after)

        def wait(self, stream):
            stream.after |= self.after

    def current_stream(self, device):
        return self.current

    def set_stream(self, stream):
        self.current = stream

    def launch(self):
        """Issue work on the current stream. Returns its id, and what is sure to precede it."""
        self.clock += 1
        before = set(self.current.after)
        self.current.after.add(self.clock)
        return self.clock, before


class Races(torch.utils._python_dispatch.TorchDispatchMode):
    """Finds accesses to one storage, at least one a write, that no event or stream orders."""

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __init__(self, device, transport):
        super().__init__()
        self.device, self.transport = device, transport
        self.accesses, self.found, self.side_launches = {}, [], 0

    def touch(self, name, reads, writes):
        work, before = self.device.launch()
        for tensor, is_write in [(t, False) for t in reads] + [(t, True) for t in writes]:
            if type(tensor) is torch.Tensor and tensor.numel():
                storage = tensor.untyped_storage()
                _, earlier = self.accesses.setdefault(storage.data_ptr(), (storage, []))
                self.found += [
                    (other_name, name)
                    for other, other_name, wrote in earlier
                    if (wrote or is_write) and other != work and other not in before
                ]
                earlier.append((work, name, is_write))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            leaves = torch.utils._pytree.tree_leaves
            written = args[0] if op._schema.name.endswith("_") else result
            self.touch(str(op), leaves(args), leaves(written))
        return result

    def all_gather(self, tables):
        self.side_launches += self.device.current is not self.device.compute
        self.touch("all_gather", [], tables)
        return self.transport.all_gather(tables)

    def reduce_scatter(self, tables, sums):
        self.touch("reduce_scatter", tables, sums)
        return self.transport.reduce_scatter(tables, sums)


def races_in_two_steps(change=lambda streams: None):
    model = shardpass.shard_compile(Stack(depth=4), reshard_after_forward=True)
    square_loss(model, 0).backward()
    device, link = Device(), link_of(model)
    races, streams = Races(device, link.transport), Streams(device, link.pool.device)
    change(streams)
    recording = replace(link, transport=races, streams=streams, pool=BufferPool(link.pool.device))
    with mock.patch.object(model._shardpass.engine.group, "link", recording), races:
        for step in range(2):
            square_loss(model, step).backward()
    assert races.side_launches >= 16 and shardpass.explain(model).graphs
    return races.found


@on_ranks(1)
def test_events_order_every_use_of_a_buffer():
    assert races_in_two_steps() == []


@on_ranks(1)
def test_the_recorder_notices_a_missing_event():
    def no_wait_for_readers(streams):
        streams._side.wait_stream = lambda other: None

    def no_wait_for_the_collective(streams):
        streams.compute_after = lambda event: None

    assert races_in_two_steps(no_wait_for_readers)
    assert races_in_two_steps(no_wait_for_the_collective)


def test_the_host_waits_for_the_copy_of_an_offloaded_shard():
    """Or it could write to the shard, as an optimizer does, while the device still reads it."""
    streams = mock.MagicMock()
    link = Link(0, 1, LocalTransport(), BufferPool(torch.device("meta")), streams)
    param = torch.ones(4)
    param._local_tensor = torch.ones(4)
    gather = Gather(link, "unit", [Shard("weight", "unit", param, 1)])
    gather.wait(1.0)
    streams.host_after.assert_not_called()
    gather.release()
    streams.host_after.assert_called_once_with(streams.communicating().__enter__())


def test_a_recompute_for_a_device_also_repeats_what_it_drew_on_the_host():
    own, module = torch.Generator(), mock.Mock()
    module.get_rng_state = lambda device: own.get_state()
    module.set_rng_state = lambda state, device: own.set_state(state)

    def draw():
        return torch.rand(2, device="cpu").tolist(), torch.rand(2, generator=own).tolist()

    with mock.patch.object(torch, "get_device_module", return_value=module):
        state, first = get_rng_state(torch.device("cuda")), draw()
        set_rng_state(state, torch.device("cuda"))
    assert draw() == first


def test_collectives_get_a_stream_of_high_priority():
    device = mock.Mock()
    Streams(device, torch.device("cpu"))
    device.Stream.assert_called_once_with(priority=-1)


@on_ranks(1)
def test_compute_does_not_wait_for_float8_scales():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16, bias=False))
    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    engine = shardpass.shard_compile(
        convert_to_float8_training(model, config=config)
    )._shardpass.engine
    device, link = Device(), link_of(model)
    races = Races(device, link.transport)
    link = replace(link, transport=races, streams=Streams(device, link.pool.device))
    with races:
        gather = PackedGather(link, "0", list(engine.shards.values()), None, 1.0)
        assert not device.compute.after & {
            w for _, seen in races.accesses.values() for w, name, _ in seen if name == "all_gather"
        }
        gather.wait(1.0)
    assert races.side_launches == 2 and races.found == []
    gather.release()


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
