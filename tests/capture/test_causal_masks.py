"""A mask that is only causal gives way to `is_causal=True`, and no other mask does."""

from unittest import mock

import pytest
import torch
from architectures import llama, text
from ranks import on_ranks
from reference import assert_trains_alike, data, operators, pair, rank
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import shardpass
from shardpass.capture import causal_masks


def builds_a_mask(report):
    """Attention turns a boolean mask into a bias with `where`."""
    return "aten.where.self" in operators(report.graphs[0])


@pytest.mark.slow
@pytest.mark.parametrize("is_checkpointed", [False, True])
@on_ranks(2)
def test_a_mask_made_of_positions_is_dropped_in_one_trace(is_checkpointed):
    model = llama(use_cache=False)
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    model, reference = pair(model)
    assert_trains_alike(model, reference, lambda m, step: m(**text(step)).loss, steps=2)
    assert not builds_a_mask(shardpass.explain(model))
    assert model._shardpass.compiler.captures == 1


class Attending(nn.Module):
    def __init__(self, make_mask):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.make_mask = make_mask

    def forward(self, x, keep):
        positions = torch.arange(x.shape[-2])
        mask = self.make_mask(positions[:, None] - positions, keep)
        for layer in self.layers:
            x = scaled_dot_product_attention(layer(x), x, x, mask)
        return x.square().mean()


def trained(make_mask, lengths, padded_steps=(), **options):
    """Whether each step ran with a mask."""
    model, reference = pair(Attending(make_mask), **options)
    masked = []

    def run(each, step):
        keep = torch.ones(lengths[step], dtype=torch.bool)
        keep[1] = step not in padded_steps
        loss = each(data(2, 2, lengths[step], 8, step=step), keep)
        if each is model:
            masked.append(builds_a_mask(shardpass.explain(model)))
        return loss

    with mock.patch.object(causal_masks, "MIN_LENGTH_FOR_A_GUARD", 0):
        assert_trains_alike(model, reference, run, steps=len(lengths))
    return masked


@on_ranks(2)
def test_each_call_and_rank_takes_the_graph_that_its_padding_needs():
    masked = trained(lambda back, keep: (back >= 0) & keep, [5, 5, 5], padded_steps=[1 + rank()])
    assert masked == [step == 1 + rank() for step in range(3)]


@on_ranks(1)
def test_a_mask_of_ones_is_dropped_under_a_budget_too():
    masked = trained(lambda back, keep: (back >= 0) & keep, [5, 5], [1], memory_budget="1GiB")
    assert masked == [False, True]


@on_ranks(1)
def test_a_window_is_causal_only_for_short_sequences():
    masked = trained(lambda back, keep: (back >= 0) & (back < 6), [4, 5, 9, 6])
    assert masked == [False, False, True, False]


def assigned_to(back, keep):
    mask = back >= 0
    mask[-1][0] = False
    return mask


def written_through_a_view(back, keep):
    mask = back >= 0
    mask[-1, :1].fill_(False)
    return mask


def written_through_data(back, keep):
    mask = back >= 0
    mask.data[-1, :1].fill_(False)
    return mask


def written_in_a_list(back, keep):
    mask = back >= 0
    torch._foreach_copy_([mask], [back == 0])
    return mask


def seldom_random(back, keep):
    return (back >= 0) & (torch.randint(0, 10**6, back.shape) > 0)


def broadcast(back, keep):
    return back[:1, :1] >= 0


def in_three_dimensions(back, keep):
    return (back >= 0)[None]


WRITTEN = [assigned_to, written_through_a_view, written_through_data, written_in_a_list]


@pytest.mark.parametrize("make", [*WRITTEN, seldom_random, broadcast, in_three_dimensions])
@on_ranks(1)
def test_a_mask_that_only_looks_causal_stays(make):
    # A GPU would pick its kernel by the mask's strides, and not every kernel needs a bias.
    with sdpa_kernel(SDPBackend.MATH):
        assert trained(make, [5]) == [True]


@on_ranks(1)
def test_explain_shows_the_graph_that_a_real_call_takes():
    model = shardpass.shard_compile(Attending(lambda back, keep: back >= 0))
    assert not builds_a_mask(shardpass.explain(model, args=(data(2, 2, 5, 8), None)))
