import pytest
import torch
from architectures import ARCHITECTURES
from ranks import pool, slow
from reference import assert_trains_alike, pair

import shardpass
from shardpass.passes import ops


@pytest.mark.parametrize("name", [n if n == "llama" else slow(n) for n in ARCHITECTURES])
def test_matches_the_reference_with_all_weights_in_graphs(name):
    # Graphs do not depend on the ranks, so one model is enough for three uneven shards.
    pool(3 if name == "llama" else 2).run(train_in_graphs, name=name)


def train_in_graphs(name):
    build, batch, policy = ARCHITECTURES[name]
    model, reference = pair(build(), policy=policy)
    assert_trains_alike(model, reference, lambda m, step: m(**batch(step)).loss)

    report = shardpass.explain(model)
    units = [unit.name for unit in report.units if unit.name]
    assert any(inner.startswith(f"{outer}.") for inner in units for outer in units)
    if name == "t5" and torch.__version__ < "2.13":  # whose Dynamo cannot trace this
        assert "deepcopy" in report.eager_regions[0].reason
        return
    assert report.eager_regions == []
    forward, _ = report.graphs
    gathered = {n for node in ops.find(forward.graph, ops.all_gather) for n in ops.weights_of(node)}
    assert gathered == set(dict(model.named_parameters()))
