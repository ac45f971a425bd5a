import pytest
import torch
from ranks import on_ranks
from reference import WIDTH, Stack, assert_trains_alike, data, operators, pair
from small_graphs import COMMUNICATION
from torch.fx.experimental.proxy_tensor import make_fx

import shardpass
from shardpass.passes import ops
from shardpass.passes.transforms.fuse import find_groups


def communication(report):
    return [[node.name for node in ops.find(g.graph, *COMMUNICATION)] for g in report.graphs]


@pytest.mark.slow
@on_ranks(2)
def test_matches_the_reference_on_changing_lengths_and_keeps_the_schedule():
    model, reference = pair(Stack(), backend="inductor")
    assert_trains_alike(model, reference, lambda m, step: m(data(3 + step, WIDTH)).sum(), steps=3)
    report = shardpass.explain(model)
    eager = shardpass.shard_compile(Stack())
    assert communication(report) == communication(shardpass.explain(eager, (data(3, WIDTH),)))
    forward, backward = report.graphs
    assert not any("aten.tanh" in name for name in operators(forward) + operators(backward))
    called = [name for name in operators(forward) if name.startswith("inductor")]
    assert len(called) >= 3 > len(set(called))  # like blocks share their code


def groups_of(function):
    graph = make_fx(function, tracing_mode="fake")(torch.ones(4, 4)).graph
    return [[node.name for node in nodes] for nodes in find_groups(graph)]


def test_random_operators_stay_outside():
    found = groups_of(lambda x: (torch.rand_like(x.sin().cos()) + 1).tanh())
    assert found == [["sin", "cos"], ["add", "tanh"]]


def test_a_write_to_a_groups_own_memory_stays_inside():
    assert groups_of(lambda x: x.sin().relu_().cos()) == [["sin", "relu_", "cos"]]


def test_memory_that_is_written_across_groups_stays_outside_with_its_views():
    def function(x):
        base = x.sin().cos().exp()
        view = base.t()
        base.add_(torch.rand_like(x))
        x.mul_(2)
        return view.tanh().neg()

    assert groups_of(function) == [["sin", "cos"], ["tanh", "neg"]]
