"""Of a large embedding, only the rows that a batch names travel."""

from contextlib import nullcontext

import pytest
import torch
from meshes import hybrid_mesh
from ranks import on_ranks, on_simulated_device
from reference import (
    assert_close,
    assert_same_gradients,
    assert_trains_alike,
    average_gradients,
    bytes_moved,
    pair,
    rank,
    tokens,
    whole,
)
from tensor_memory import measure_training
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardpass

ROWS, WIDTH = 8195, 32


class Lookup(nn.Module):
    def __init__(self, is_tied=False, **options):
        super().__init__()
        self.table = nn.Embedding(ROWS, WIDTH, **options)
        self.head = nn.Linear(WIDTH, ROWS if is_tied else 3, bias=False)
        if is_tied:
            self.head.weight = self.table.weight

    def forward(self, ids, skips=False):
        hidden = self.head.weight.new_ones(2, WIDTH) if skips else self.table(ids)
        return self.head(hidden.tanh()).square().mean()


def batch(step):
    """Of another length on each rank, with repeats, the padding and both ends of the table."""
    ids = tokens(ROWS, 2, 5 + rank(), step=step)
    ids[0, :4] = torch.tensor([0, 7, 7, ROWS - 1])
    return ids


def loss(model, step=0):
    return model(batch(step))


def kinds(model):
    return {str(node.target) for g in shardpass.explain(model).graphs for node in g.graph.nodes}


@on_ranks(3)
def test_rows_travel_instead_of_the_table():
    model, reference = pair(Lookup(padding_idx=7))
    assert_trains_alike(model, reference, loss)
    assert {"fetch_rows", "send_rows"} <= kinds(model)
    ids = tokens(ROWS, 2, 5)
    moved = bytes_moved(model, lambda: model(ids).backward())
    assert sum(moved) < ROWS * WIDTH / 8
    assert sum(moved) == sum(shardpass.explain(model).timeline.bytes_moved.values())
    model.zero_grad()
    peak = measure_training(model, lambda each: each(ids))
    assert shardpass.explain(model).peak_bytes == pytest.approx(peak, rel=0.02)


@pytest.mark.parametrize("options", [{"is_tied": True}, {"scale_grad_by_freq": True}])
@on_ranks(2)
def test_what_needs_the_whole_gradient(options):
    model, reference = pair(Lookup(**options))
    assert_trains_alike(model, reference, loss, steps=1)
    assert "send_rows" not in kinds(model)


@on_ranks(2)
def test_a_rank_that_skips_the_lookup_reads_alone_or_has_a_bad_index():
    model, reference = pair(Lookup(), timeout=20)

    def skipping(each, step):
        return each(batch(step), skips=(step, rank()) == (1, 1) or step == 2)

    assert_trains_alike(model, reference, skipping, steps=4)
    with pytest.raises(shardpass.ShardpassError if rank() else IndexError):
        model(batch(0) + ROWS * (1 - rank()))
    if rank():
        with torch.no_grad():
            assert_close(loss(model), loss(reference), "a loss on one rank")
    torch.distributed.barrier()


@pytest.mark.slow
@on_ranks(4)
def test_microbatches_and_hooks_on_a_hybrid_mesh():
    model, reference = pair(Lookup(), mesh=hybrid_mesh(), memory_budget="1GiB")
    for step in range(3):
        with model.no_sync() if step < 2 else nullcontext():
            loss(model, step).backward()
        loss(reference, step).backward()
    average_gradients(reference)
    assert_same_gradients(model, reference)
    seen = []
    model.table.weight.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad))
    loss(model).backward()
    assert len(seen) == 1 and "send_rows" in kinds(model)


@pytest.mark.slow
@on_simulated_device(2)
def test_in_bfloat16_on_a_device_as_with_a_gather():
    precision, found = MixedPrecisionPolicy(torch.bfloat16, torch.float32), []
    for disable in (None, "look_up_rows"):
        torch.manual_seed(0)
        model = shardpass.shard_compile(
            Lookup().to("sim"), mixed_precision=precision, disable=disable
        )
        total = model(batch(0).to("sim"))
        total.backward()
        found.append([total.cpu(), whole(model.table.weight.grad).cpu()])
        assert ("send_rows" in kinds(model)) == (disable is None)
    torch.testing.assert_close(*found, rtol=2**-7, atol=1e-4)


@on_ranks(2)
def test_a_table_is_gathered_once_the_indices_have_outgrown_it():
    model, reference = pair(Lookup())

    def growing(each, step):
        return each(tokens(ROWS, 2, (5, 9, 3000, 9)[step], step=step))

    assert_trains_alike(model, reference, growing, steps=4)
    assert "fetch_rows" not in kinds(model)
