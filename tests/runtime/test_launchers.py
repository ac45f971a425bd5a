"""Starting under other launchers and on real clusters, and ending after a loss."""

import os
import socket
from functools import partial
from itertools import chain
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from ranks import DEVICE, Pool, on_ranks, pool
from reference import Stack, assert_trains_alike, link_of, pair, rank, square_loss
from saved import assert_same, build, raises, snapshot
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

import shardpass
from shardpass.runtime.consensus import rendezvous
from shardpass.runtime.consensus.control import Channel, peers_of
from shardpass.sharding import launch

SRUN = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_ID": "0"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "8"}
ADDRESS = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


def started_as(variables):
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(dist, "rendezvous", lambda _, *place: iter([(None, *place)])),
        mock.patch.object(launch, "join_process_group") as join,
    ):
        launch.start_process_group()
    return (*join.call_args.args, *join.call_args.kwargs.values())[2:]


@pytest.mark.parametrize(
    "variables",
    [
        SRUN,
        OPEN_MPI,
        {"PMI_RANK": "3", "PMI_SIZE": "8"},
        {"SLURM_PROCID": "3", "SLURM_NTASKS": "8"},
    ],
)
def test_other_launchers_start_a_group_or_say_how(variables):
    assert started_as(variables | ADDRESS) == (3, 8)
    with raises("process 3 of 8.*Export MASTER_ADDR"):
        started_as(variables)


def test_the_innermost_launcher_counts():
    assert started_as(SRUN | ADDRESS | {"RANK": "1", "WORLD_SIZE": "2"}) == (1, 2)
    batch_script = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "ENVIRONMENT": "BATCH"}
    assert started_as(batch_script) == (0, 1)


def new_mesh():
    """On a group of its own, so that the ranks connect anew."""
    return DeviceMesh.from_group(dist.new_group(), DEVICE)


@on_ranks(2)
def test_a_wrong_interface_is_named_on_every_rank():
    mesh, wrong = new_mesh(), {"GLOO_SOCKET_IFNAME": "absent0"} if rank() else {}
    with mock.patch.dict(os.environ, wrong), raises("Rank 1 could not .*GLOO_SOCKET_IFNAME"):
        shardpass.shard_compile(Stack(), mesh=mesh)
    assert_trains_alike(*pair(Stack(), mesh=mesh), square_loss, steps=1)


def test_no_rank_of_4096_has_many_connections():
    for index in range(4096):
        channel = Channel(SimpleNamespace(rank=partial(int, index), size=partial(int, 4096)))
        peers = peers_of(index, 4096)
        assert len(peers) == 23
        assert {*channel._children, *chain(*channel._hops)} == peers
        assert all(child & (child - 1) == index for child in channel._children)


def connections():
    found = psutil.Process().net_connections("tcp")
    return sum(each.status == psutil.CONN_ESTABLISHED for each in found)


@pytest.mark.slow
@on_ranks(4)
def test_the_ways_of_a_large_job(tmp_path):
    mesh = new_mesh()
    with mock.patch.object(rendezvous, "MOST_DIRECT_RANKS", 2):
        assert_trains_alike(*pair(Stack(), mesh=mesh), square_loss, steps=2)
        saved, resumed = build(steps=1, mesh=mesh), build(1, mesh=mesh)
        before = connections()
        shardpass.save(tmp_path, *saved, extra=rank())
        assert connections() - before == 3
        assert shardpass.load(tmp_path, *resumed) == rank()
        assert_same(snapshot(*resumed), snapshot(*saved))
        with raises("on rank 2: extra "):
            shardpass.save(tmp_path, *saved, extra=socket.socket if rank() == 2 else 0)


def lose_a_rank():
    with mock.patch.object(rendezvous, "MOST_DIRECT_RANKS", 1):
        model = shardpass.shard_compile(Stack(), timeout=30)
    square_loss(model, 0).backward()
    dist.barrier()
    if rank():
        os._exit(1)
    group = link_of(model).transport._group = mock.Mock()
    with raises("rank 1 closed its connection"):
        square_loss(model, 1)
    group.abort.assert_called_once()
    with mock.patch.object(c10d, "_abort_process_group") as abort:
        launch._stop_process_group()
    abort.assert_called_once_with()


def test_after_a_loss_the_communicators_are_aborted():
    ranks = Pool(2)
    try:
        ranks.run(lose_a_rank, may_die=[1])
    finally:
        ranks.close()


def average_large_halves(mesh):
    mesh = torch.distributed.init_device_mesh(DEVICE, mesh)
    model = shardpass.shard_compile(torch.nn.Linear(512, 1024, bias=False).half(), mesh=mesh)
    model(torch.full((1, 512), 60000.0).half()).sum().backward()
    assert (model.weight.grad.to_local() == 60000).all()


@pytest.mark.parametrize("mesh", [(4,), (2, 2)])
def test_a_mean_in_fp16_does_not_overflow(mesh):
    pool(4).run(average_large_halves, mesh=mesh)
