"""What NCCL asks of its callers, checked on the backend's own collectives over gloo."""

import threading
from unittest import mock

import torch
import torch.distributed as dist
from ranks import DEVICE, Pool, on_ranks
from reference import Stack, link_of, rank
from torch.distributed import destroy_process_group
from torch.distributed.device_mesh import DeviceMesh

import shardpass
from shardpass.runtime import compat
from shardpass.runtime.consensus import rendezvous
from shardpass.runtime.transport.backends import CollectiveTransport


def new_mesh():
    return DeviceMesh.from_group(dist.new_group(), DEVICE)


def on_the_backend(model, **options):
    with mock.patch.object(rendezvous, "MOST_DIRECT_RANKS", 1):
        return shardpass.shard_compile(model, **options)


@on_ranks(2)
def test_the_backend_waits_as_long_as_the_most_patient_model():
    mesh, limits = new_mesh(), []
    for timeout in (20, 5000, 30):
        link = link_of(on_the_backend(Stack(), mesh=mesh, timeout=timeout))
        limits.append(compat.timeout_of(link.transport._group, link.pool.device))
    assert limits[0] < 5000 <= limits[1] == limits[2]


@on_ranks(2)
def test_all_ranks_start_the_communicator_even_if_no_weight_is_sent():
    with torch.device("meta"):
        model = Stack()
    with mock.patch.object(compat, "all_gather_single", wraps=compat.all_gather_single) as gather:
        on_the_backend(model, mesh=new_mesh())
    assert gather.call_args.kwargs["group"] is link_of(model).transport._group


@on_ranks(2)
def test_complex_gradients_are_reduced_as_real_ones():
    table, total = torch.full((2, 3), 1 + rank() * 2j), torch.empty(3, dtype=torch.complex64)
    stock = compat.reduce_scatter_single
    with mock.patch.object(compat, "reduce_scatter_single", wraps=stock) as reduce:
        CollectiveTransport(dist.group.WORLD).reduce_scatter([table], [total])(30)
    assert total.tolist() == [2 + 2j] * 3
    assert not any(tensor.is_complex() for tensor in reduce.call_args.args)


def end_after_a_loss():
    model = on_the_backend(Stack())
    aborted = []
    with mock.patch.object(dist.ProcessGroup, "abort", lambda group: aborted.append(group)):
        destroy_process_group(dist.new_group())
        assert not aborted
        model._shardpass.engine.group.abandon("a rank is lost")
    assert aborted == [link_of(model).transport._group]
    # As with NCCL, where an abort can wait for the kernel that another one ends.
    together, ended = threading.Barrier(2, timeout=30), []
    with mock.patch.object(dist.ProcessGroup, "abort", lambda _: ended.append(together.wait())):
        destroy_process_group()
        for thread in threading.enumerate():
            if thread.name == "shardpass abort":
                thread.join()
    assert len(ended) == 2 and not dist.is_initialized()


def test_destroy_process_group_aborts_after_a_loss():
    ranks = Pool(2)
    try:
        ranks.run(end_after_a_loss)
    finally:
        ranks.close()
