"""Sharing, odd parameters, stock layers, freezing."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from reference import (
    WIDTH,
    Block,
    BreakingBlock,
    Stack,
    assert_close,
    assert_same_weights,
    assert_trains_alike,
    both_modes,
    bytes_moved,
    capture,
    data,
    pair,
    rank,
    square_loss,
    tokens,
    whole,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

import shardpass


@on_ranks(1, 3)
def test_sequential_is_captured():
    layers = nn.Linear(WIDTH, 300), nn.ReLU(True), nn.Linear(300, 200), nn.LayerNorm(200)
    model, reference = pair(nn.Sequential(*layers, nn.Linear(200, 301)))
    assert_trains_alike(model, reference, square_loss)
    report = shardpass.explain(model)
    assert len(report.graphs) == 2 and not report.eager_regions


class Sharing(Stack):
    def __init__(self, block=Block):
        super().__init__(block=block)
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.kept_in_a_list = [self.blocks[1].up.bias]

    def forward(self, x):
        x = self.blocks[1](x) @ self.blocks[0].up.weight.T + self.kept_in_a_list[0]
        penalty = sum(p.square().sum() for p in self.head.parameters())
        return super().forward(x[:, :WIDTH]) + penalty


@both_modes
@pytest.mark.parametrize("block", [Block, BreakingBlock])
@on_ranks(2)
def test_shared_weights_are_reduced_once(mode, block):
    with capture(mode):
        model, reference = pair(Sharing(block), policy=Block)
        assert_trains_alike(model, reference, square_loss)
        _, reduced = bytes_moved(model, lambda: square_loss(model, 0).backward())
    assert reduced == sum(-(-len(p) // 2) * p[0].numel() * 4 for p in reference.parameters())
    assert "blocks.0.up.weight" in shardpass.explain(model).units[0].params


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.row = nn.Parameter(torch.randn(1, WIDTH))
        self.wide = nn.Parameter(torch.randn(WIDTH, 5, dtype=torch.float64))
        self.transposed = nn.Parameter(torch.randn(4, 5).T)
        self.empty = nn.Parameter(torch.randn(0, 3))
        self.order = nn.Parameter(torch.tensor([2, 0, 1, 3]), requires_grad=False)
        self.listed = nn.ParameterList([torch.randn(4), torch.randn(4)])
        self.named = nn.ParameterDict({"shift": torch.randn(())})
        self.unused = nn.Parameter(torch.randn(3))

    def forward(self, x):
        x = ((x * self.scale + self.row).double() @ self.wide).float().tanh() @ self.transposed
        for factor in self.listed:
            x = x.tanh() * factor
        return x[:, self.order] + self.named["shift"] + self.empty.sum()


@both_modes
@on_ranks(3)
def test_odd_parameters(mode):
    with capture(mode):
        assert_trains_alike(*pair(Odd()), square_loss, optimizer=adamw)


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])


class First(nn.Module):
    def __init__(self, layer, copies=1):
        super().__init__()
        self.layer, self.copies = layer, copies

    def forward(self, x):
        return self.layer(*[x] * self.copies)[0]


def pruned():
    layer = nn.Linear(6, 5)
    return prune.l1_unstructured(layer, "weight", 0.4)


LAYERS = {
    "lstm": lambda: First(nn.LSTM(6, 5, 2, bidirectional=True)),
    "gru": lambda: First(nn.GRU(6, 5)),
    "attention": lambda: First(nn.MultiheadAttention(6, 2, dropout=0.2), 3),
    "encoder": lambda: nn.TransformerEncoderLayer(6, 2, 9, batch_first=True),
    "convolutions": lambda: nn.Sequential(
        nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6), nn.PReLU(6), nn.ConvTranspose1d(6, 4, 2)
    ),
    "norms": lambda: nn.Sequential(
        nn.GroupNorm(2, 4), nn.RMSNorm(6), nn.InstanceNorm1d(4, 1e-3, 0.1, True, True)
    ),
    "bilinear": lambda: First(nn.Bilinear(6, 6, 5), 2),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(6, 5)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(6, 5)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(6, 6)),
    "hooked_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(6, 5)),
    "pruned": pruned,
}


@pytest.mark.parametrize("name", LAYERS)
@on_ranks(2)
def test_stock_layers(name):
    for mode in ("graph", "eager"):
        torch.manual_seed(0)
        reference = LAYERS[name]()
        torch.manual_seed(0)
        model = shardpass.shard_compile(LAYERS[name]())
        with capture(mode):
            run = lambda m, step: m(data(3, 4, 6, step=step)).sin().mean()  # noqa: E731
            assert_trains_alike(model, reference, run, steps=2)


@on_ranks(2)
def test_sparse_and_bag_embeddings():
    for layer in (nn.Embedding(9, 4, sparse=True), nn.EmbeddingBag(9, 4)):
        assert_trains_alike(*pair(layer), lambda m, s: m(tokens(9, 2, 3, step=s)).square().sum())


@both_modes
@on_ranks(2)
def test_a_write_in_forward_reaches_the_shards(mode):
    model, reference = pair(nn.Embedding(9, 4, max_norm=0.5))
    rows = [torch.tensor([0, 8]), torch.tensor([1, 7, 8])]
    with capture(mode):
        output = model(rows[rank()])
        output.sum().backward()
    expected = [reference(each) for each in rows]
    assert_close(output, expected[rank()])
    assert_same_weights(model, reference)


@both_modes
@on_ranks(2)
def test_freezing_between_steps(mode):
    def run(model, step):
        for index, block in enumerate(model.blocks):
            block.requires_grad_(index != step)
        return square_loss(model, step)

    with capture(mode):
        model, reference = pair(Stack())
        assert_trains_alike(model, reference, run, optimizer=adamw)
        model.blocks.requires_grad_(False)
        _, reduced = bytes_moved(model, lambda: square_loss(model, 0).backward())
    assert reduced == (WIDTH + 1) * 4  # half of the head


@on_ranks(2)
def test_all_start_from_the_first_rank_but_for_ignored_parameters():
    def build(seed):
        torch.manual_seed(seed)
        model = Stack()
        model.register_buffer("table", torch.randn(3))
        return model

    model, first, own = build(rank()), build(0), build(rank())
    shardpass.shard_compile(model, ignore=[model.head])
    first.head = own.head
    assert_same_weights(model, first)
    square_loss(model, 0).backward()
    square_loss(first, 0).backward()
    assert_close(model.head.weight.grad, first.head.weight.grad)
    assert model.blocks[0].up.weight.to_local().numel() < whole(model.blocks[0].up.weight).numel()
    dist.barrier()


def project(x, weight):
    torch._dynamo.graph_break()
    return (x @ weight.T).tanh()


class PassesWeightsOn(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = project(project(x, block.up.weight), block.down.weight)
        return project(x, self.head.weight)


@on_ranks(2)
def test_one_function_that_is_given_weights_of_several_shapes():
    assert_trains_alike(*pair(PassesWeightsOn()), square_loss, steps=2)


class Shrinking(Block):
    def forward(self, x):
        self.up.weight.data = self.up.weight.data * 0.9
        self.down.weight.data.clamp_(-0.2, 0.2)
        hidden = self.up(x)
        torch._dynamo.graph_break()
        return self.down(hidden.relu_())


@both_modes
@on_ranks(2)
def test_edits_through_data_in_forward(mode):
    with capture(mode):
        assert_trains_alike(*pair(Stack(2, block=Shrinking)), square_loss, steps=2)
