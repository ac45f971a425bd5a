"""torchrun keeps its store when it restarts ranks. scripts/check_hosts.py has it do so."""

import os
import time
from unittest import mock

import pytest
import torch.distributed as dist
from ranks import DEVICE, Pool, on_ranks
from reference import Stack, assert_trains_alike, capture, pair, rank, square_loss
from torch.distributed.device_mesh import DeviceMesh

import shardpass


def start_afresh_and_save(port, folder, late):
    os.environ.update(
        RANK=str(rank()),
        WORLD_SIZE="2",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    delay = 0.3 * (rank() == late)  # the other rank finds only what the last run left
    dist.destroy_process_group()
    time.sleep(delay)
    model, reference = pair(Stack(depth=1), timeout=30)
    with capture("eager"):
        assert_trains_alike(model, reference, square_loss, steps=1)
    shardpass.save(folder, model)


def test_runs_that_share_a_store_do_not_read_each_others_keys(tmp_path):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ranks = Pool(2)
    try:
        for late in (None, 0, 1):
            ranks.run(start_afresh_and_save, port=store.port, folder=tmp_path, late=late)
    finally:
        ranks.close()


@on_ranks(2)
def test_a_meeting_ignores_an_earlier_one_under_the_same_keys():
    mesh = DeviceMesh.from_group(dist.new_group(), DEVICE)
    for depth in (1, 2):
        with mock.patch.dict(
            "shardpass.runtime.consensus.rendezvous._rendezvous_counts", clear=True
        ):
            time.sleep(0.2 * rank())
            model = shardpass.shard_compile(Stack(depth), mesh=mesh)
        assert len(shardpass.explain(model).units) >= depth


@pytest.mark.parametrize("absent", [0, 2])
@on_ranks(3)
def test_a_rank_that_never_comes_is_named(absent):
    mesh = DeviceMesh.from_group(dist.new_group(), DEVICE)
    if rank() != absent:
        with pytest.raises(shardpass.ShardpassError, match=f"^rank {absent} did not call"):
            shardpass.shard_compile(Stack(), mesh=mesh, timeout=1)
    dist.barrier()
