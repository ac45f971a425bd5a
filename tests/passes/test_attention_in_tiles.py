"""Masks and written-out attention cost no tensor of queries by keys, and change no number."""

import copy
from unittest import mock

import pytest
import small_graphs
import torch
from lone_passes import Rewritten
from ranks import slow
from torch import nn
from torch.nn.functional import dropout, scaled_dot_product_attention

from shardpass.passes.estimates.hardware import Hardware
from shardpass.passes.ir.sizes import as_traced, tensors_of
from shardpass.passes.ir.tiles import Result, Tiling, looping
from shardpass.passes.planning.savings import in_line
from shardpass.passes.transforms import attention
from shardpass.passes.transforms.prune import prune_backward
from shardpass.passes.transforms.recompute import recompute

PASSES = [attention.remake_attention_scores, recompute, attention.tile_attention, prune_backward]
LENGTH = 37


def fused(q, k, v, mask):
    return scaled_dot_product_attention(q, k[:, :1], v[:, :1], mask, scale=0.3, enable_gqa=True)


def written_out(q, k, v, mask):
    return (q @ k.mT / 2 + torch.where(mask, 0.0, -1e9)).softmax(-1) @ v


def in_place(q, k, v, mask):
    scores = q @ k.mT
    scores.masked_fill_(~mask, -1e9)
    return scores.tanh().softmax(-1) @ v


def dropping(q, k, v, mask):
    return dropout((q @ k.mT).masked_fill(~mask, -1e9).softmax(-1), 0.3) @ v


def changing_its_mask(q, k, v, mask):
    output = scaled_dot_product_attention(q, k, v, mask)
    mask[..., 0] = True
    return output


def with_a_learned_bias(q, k, v, mask):
    bias = torch.where(mask, q[..., :1] * k[..., :1].mT, -1e9)
    return scaled_dot_product_attention(q, k, v, bias)


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.projection = attend, nn.Linear(8, 24)

    def forward(self, x, mask):
        q, k, v = self.projection(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return x + self.attend(q, k, v, mask).transpose(1, 2).flatten(2)


class Documents(nn.Module):
    """Packed documents, under a sliding window."""

    def __init__(self, attend):
        super().__init__()
        self.blocks = nn.ModuleList(Block(attend) for _ in range(2))

    def forward(self, x, documents):
        back = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        mask = (back >= 0) & (back < 9) & (documents[:, None, :, None] == documents[:, None, None])
        for block in self.blocks:
            x = block(x, mask)
        return (x.square().mean(),)


def nodes_that_ran(attend, option, lengths=(LENGTH,)):
    torch.manual_seed(0)
    model = Documents(attend)
    reference, options = copy.deepcopy(model), (("blocks.0", option), ("blocks.1", option))
    context = {"remakes_scores": True, "tiles_attention": True}
    rewritten = Rewritten(model, PASSES, **context, recompute=options * bool(option))
    for length in lengths:
        x, documents = torch.randn(2, length, 8), (torch.rand(2, length) < 0.1).cumsum(1)
        if len(lengths) > 1:
            torch._dynamo.mark_dynamic(x, 1)
            torch._dynamo.mark_dynamic(documents, 1)
        losses = []
        for each in (rewritten, reference):
            torch.manual_seed(length)
            with mock.patch.object(attention, "SHORTEST", 16):
                losses += each(x, documents)
                losses[-1].backward()
        torch.testing.assert_close(*losses)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    return rewritten.nodes


def squares(nodes):
    shapes = ((node, t.shape[-2:]) for node in nodes for t in tensors_of(node))
    return [node for node, shape in shapes if list(map(as_traced, shape)) == [LENGTH, LENGTH]]


@pytest.mark.parametrize("option", [None, slow(True), slow("cheap")])
@pytest.mark.parametrize("attend", [fused, written_out, slow(in_place)])
def test_no_square_is_made_whole(attend, option):
    assert not squares(nodes_that_ran(attend, option))


@pytest.mark.slow
@pytest.mark.parametrize("attend", [fused, written_out])
def test_one_graph_serves_all_lengths(attend):
    assert not squares(nodes_that_ran(attend, None, lengths=(LENGTH, 5, 50)))


def test_with_dropout_the_scores_are_whole_but_not_saved():
    whole = squares(nodes_that_ran(dropping, None))
    assert whole and not any("saved" in node.meta for node in whole)


@pytest.mark.slow
@pytest.mark.parametrize("option", [None, True])
@pytest.mark.parametrize("attend", [changing_its_mask, with_a_learned_bias])
def test_other_masks_keep_their_meaning(attend, option):
    assert nodes_that_ran(attend, option)


@pytest.mark.parametrize(("device", "tiles"), [("cpu", 4), ("meta", 1)])
def test_a_dry_run_takes_one_tile_for_all(device, tiles):
    body, result = mock.Mock(), Result(torch.float32, torch.device(device), (0,), is_sum=False)
    (made,) = looping(body, [result], Tiling(4))(8, [[8]])
    assert made.shape == (8,) and body.call_count == tiles


@pytest.mark.parametrize(("budget", "is_early"), [(32 * 15, True), (32 * 16, False)])
def test_tiles_come_before_recomputed_blocks_only_if_a_square_is_large(budget, is_early):
    def attending(x, *weights):  # with 16 bytes of scores
        y = small_graphs.layers(x, *weights)[0][None]
        return [(y @ y.mT).softmax(-1) @ y]

    with mock.patch.object(attention, "SHORTEST", 2):
        recording = small_graphs.recording_of(attending)
        savings = in_line(recording, small_graphs.plan_of(), Hardware(), budget)
    place = [saving.option for saving in savings].index
    assert place("remakes_scores") < place("defers_above")
    assert (place("tiles_attention") < place("defers_above")) == is_early
