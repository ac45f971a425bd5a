"""A transport from outside the package, on a backend that the package has never heard of."""

import runpy
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from reference import Stack, assert_trains_alike, capture, link_of, pair, rank, square_loss
from torch.distributed.device_mesh import DeviceMesh

import shardpass
from shardpass import PeerLost, ShardpassError, register_transport
from shardpass.runtime.transport import vendors
from shardpass.runtime.transport.streams import Streams

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "transport.py")
METHODS = ("all_gather", "reduce_scatter", "all_reduce", "broadcast")


@cache
def register_backend():
    dist.Backend.register_backend("acme", dist.ProcessGroupGloo, devices=["cpu"])


def acme_mesh():
    register_backend()
    dist.new_group([0])  # ranks that are in unequally many groups must still meet
    return DeviceMesh.from_group(dist.new_group(backend="acme"), "cpu")


@contextmanager
def vendor():
    """Yields the example's class, as registered in a process that has not used the backend."""
    with mock.patch.dict(vendors._factories), mock.patch.dict(vendors._connected, clear=True):
        yield runpy.run_path(EXAMPLE)["AcmeTransport"]


@on_ranks(3)
def test_training_goes_through_the_vendors_transport():
    with vendor() as transport:
        made = []
        register_transport("ACME", lambda g: made.append(mock.Mock(wraps=transport(g))) or made[0])
        model, reference = pair(Stack(depth=2), mesh=acme_mesh())
        # Not every device has streams.
        link_of(model).streams = Streams(SimpleNamespace(), torch.device("cpu"))
        assert_trains_alike(model, reference, square_loss)
        assert {call[0] for call in made[0].method_calls} == set(METHODS) - {"all_reduce"}
        with pytest.raises(ShardpassError, match="before the first shard_compile"):
            register_transport("acme", transport)


@on_ranks(4)
def test_a_hybrid_mesh_gets_a_transport_for_each_dimension():
    register_backend()
    layout = torch.arange(4).view(2, 2)
    groups = [
        dist.new_subgroups_by_enumeration(ranks.tolist(), backend="acme")[0]
        for ranks in (layout.T, layout)
    ]
    mesh = DeviceMesh.from_group(groups, "cpu", layout, mesh_dim_names=("across", "within"))
    with vendor() as transport, mock.patch.dict("shardpass.api._sessions", clear=True):
        factory = mock.Mock(side_effect=transport)
        register_transport("acme", factory)
        with capture("eager"):
            assert_trains_alike(*pair(Stack(depth=2), mesh=mesh), square_loss, steps=2)
    given = [dist.get_process_group_ranks(call.args[0]) for call in factory.call_args_list]
    assert given == [dist.get_process_group_ranks(group) for group in reversed(groups)]


@pytest.mark.parametrize(
    ("backend", "factory", "message"),
    [
        ("", dict, "name of one backend"),
        ("cpu:gloo", dict, "without a device"),
        (dict, "acme", "name of one backend"),
        ("acme", None, "NoneType as the factory"),
    ],
)
def test_bad_arguments(backend, factory, message):
    with pytest.raises(ShardpassError, match=message):
        register_transport(backend, factory)


@on_ranks(2)
def test_a_bad_factory_on_one_rank_is_an_error_on_all():
    model, mesh = Stack(), acme_mesh()
    bad = {
        "Rank 1 could not .*ZeroDivisionError": lambda group: 1 / 0,
        "lacks reduce_scatter, all_reduce, broadcast": lambda g: SimpleNamespace(all_gather=id),
    }
    for message, factory in bad.items():
        with vendor() as transport, pytest.raises(ShardpassError, match=message):
            register_transport("acme", factory if rank() else transport)
            shardpass.shard_compile(model, mesh=mesh)
    with vendor(), pytest.raises(ShardpassError, match=r"rank 0 has registered .* rank 1 has not"):
        if rank():
            del vendors._factories["acme"]
        shardpass.shard_compile(model, mesh=mesh)
    assert all(type(param) is torch.nn.Parameter for param in model.parameters())


@on_ranks(2)
def test_a_transports_faults_name_the_unit_and_end_the_model():
    faults = {
        f"rank {1 - rank()} did not answer": mock.Mock(side_effect=PeerLost(1 - rank(), True)),
        "all_gather raised OSError: link down": mock.Mock(side_effect=OSError("link down")),
        "all_gather returned NoneType": None,
    }
    for message, finish in faults.items():
        with vendor() as transport, capture("eager"):
            model = shardpass.shard_compile(Stack(), mesh=acme_mesh())
            transport.all_gather = mock.Mock(return_value=finish)
            with pytest.raises(ShardpassError, match=message) as error:
                square_loss(model, 0)
            assert "unit 'blocks.0'" in str(error.value)
            with pytest.raises(ShardpassError, match="refuses further calls"):
                square_loss(model, 0)
