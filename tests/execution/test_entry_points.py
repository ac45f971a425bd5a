"""Ways into a model other than one plain call, and edits to it between calls."""

import copy
import inspect
import io

import pytest
import torch
import torch.distributed as dist
from architectures import VOCABULARY, llama, lora, text
from ranks import on_ranks
from reference import (
    WIDTH,
    Block,
    BreakingBlock,
    Stack,
    assert_close,
    assert_same_weights,
    assert_trains_alike,
    average_gradients,
    both_modes,
    capture,
    data,
    pair,
    rank,
    square_loss,
    tokens,
)
from torch import nn
from torch.distributed.tensor import DTensor

import shardpass
from shardpass import ShardpassError
from shardpass.torch_patches.shard_tensor import ShardTensor


class WithMethods(Stack):
    def encode(self, x):
        x = x @ self.blocks[0].down.weight @ self.blocks[0].up.weight
        return self.blocks[1](x) if rank() else self.blocks[2](self.blocks[0](x))

    def training_step(self, batch):
        hidden = self.blocks[rank()](batch["x"])
        return (hidden @ self.head.weight.T).square().mean()

    def update(self, x):
        loss = self(x).square().mean()
        self.zero_grad()
        loss.backward()
        assert all(param.grad is not None for param in self.parameters())
        return loss.detach()

    def kinds(self):
        return {type(param) for param in self.parameters()}


CALLS = {
    "method": lambda m, x: m.encode(x).mean(),
    "method with a batch": lambda m, x: m.training_step({"x": x}),
    "method with backward": lambda m, x: m.update(x) + m.update(x * 2),
    "submodules": lambda m, x: m.head(m.blocks[2](x)).square().mean(),
    "forward": lambda m, x: m.forward(x).square().mean(),
    "unshard": lambda m, x: m(x).mean() + (x @ shardpass.unshard(m.head.weight).T).sin().mean(),
}


@pytest.mark.parametrize("name", CALLS)
@on_ranks(2)
def test_other_entry_points(name):
    model, reference = pair(WithMethods())
    assert_trains_alike(model, reference, lambda m, s: CALLS[name](m, data(4, WIDTH, step=s)), 2)
    if rank() == 0:
        assert model.kinds() == {ShardTensor}


@on_ranks(2)
def test_generate_with_ranks_that_stop_at_other_lengths():
    model, reference = pair(llama(num_hidden_layers=1, eos_token_id=None).eval())
    prompt = tokens(VOCABULARY, 1, 4)
    options = {"max_new_tokens": 5 + 9 * rank(), "do_sample": False}
    assert torch.equal(model.generate(prompt, **options), reference.generate(prompt, **options))
    assert model._shardpass.compiler.captures == 0


@both_modes
@on_ranks(2)
def test_evaluation_without_gradients_between_steps(mode):
    def run(model, step):
        with torch.inference_mode() if step else torch.no_grad():
            scale = model(data(3, WIDTH, step=step)).mean().item()
        return square_loss(model, step) * scale

    with capture(mode):
        assert_trains_alike(*pair(Stack()), run)


@on_ranks(2)
def test_two_models_and_one_inside_another():
    def build(shard):
        torch.manual_seed(0)
        first, second, inner = Stack(), Stack(width=2), shard(Block())
        first.blocks.append(inner)
        return nn.ModuleList([shard(first, ignore=[inner]), shard(second)])

    def run(models, step):
        hidden = models[0](data(4, WIDTH, step=step), skip=(rank(),))
        return models[1](hidden, skip=(1 - rank(),)).square().mean()

    assert_trains_alike(build(shardpass.shard_compile), build(lambda m, **_: m), run, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after", "blocks before", "blocks after", "in place"])
@on_ranks(2)
def test_the_users_own_torch_compile(when):
    model = Stack(depth=2, block=BreakingBlock if "blocks" in when else Block)
    reference = copy.deepcopy(model)
    if when == "blocks before":
        model.blocks[0].compile()
        model.blocks[1] = torch.compile(model.blocks[1])
    model = shardpass.shard_compile(torch.compile(model) if when == "before" else model)
    if when == "blocks after":
        model.blocks[0].compile()
        model.blocks[1] = torch.compile(model.blocks[1])
    if when == "in place":
        model.compile()
    model = torch.compile(model) if when == "after" else model
    square_loss(model, 0).backward()
    square_loss(reference, 0).backward()
    average_gradients(reference)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


class Stateful(Block):
    def __init__(self):
        super().__init__()
        self.drop, self.gain, self.calls, self.log = nn.Dropout(0.5), 1.0, 0, []

    def forward(self, x):
        self.log.append(x.shape)
        return self.drop(super().forward(x)) * self.gain


@on_ranks(2)
def test_python_state_is_seen_on_the_next_call():
    def run(model, step):
        model.log.clear()
        model.train(step != 1)
        model.gain = 0.5 if step >= 2 else 1.0
        if step == 3:
            model.up.register_forward_hook(lambda module, args, output: output * 3)
        loss = square_loss(model, step)
        assert model.log == [(4, WIDTH)]
        return loss

    assert_trains_alike(*pair(Stateful()), run, steps=4)


@pytest.mark.slow
@on_ranks(2)
def test_adapters_switched_off_and_merged():
    model, reference = pair(lora())
    with torch.no_grad():
        assert_close(model(**text(0)).loss, reference(**text(0)).loss)
        with model.disable_adapter(), reference.disable_adapter():
            assert_close(model(**text(0)).loss, reference(**text(0)).loss)
        with shardpass.gathered(model, writeback=True):
            merged = model.merge_and_unload()
        assert_same_weights(merged, reference.merge_and_unload())
        assert_close(merged(**text(0)).loss, reference(**text(0)).loss)


@on_ranks(2)
def test_gathered():
    model, reference = pair(Stack(), reshard_after_forward=False)
    square_loss(model, 0)
    with shardpass.gathered(model):
        if rank() == 0:
            assert {type(param) for param in model.parameters()} == {nn.Parameter}
            assert_close(square_loss(model, 0), square_loss(reference, 0))
            torch.save(model.state_dict(), io.BytesIO())
        model.head.weight.data.zero_()
    assert_same_weights(model, reference)

    with shardpass.gathered(model.head, writeback=True):
        assert isinstance(model.blocks[0].up.weight, DTensor)
        if rank() == 1:
            model.head.weight.data.mul_(3)
    reference.head.weight.data.mul_(3)
    with pytest.raises(KeyError), shardpass.gathered(model, writeback=True):
        model.head.bias.data.zero_()
        raise KeyError
    assert_trains_alike(model, reference, square_loss, steps=1)


@on_ranks(2)
def test_a_deep_copy_is_a_sharded_model_of_its_own():
    model, reference = pair(Stack(), reshard_after_forward=False)
    square_loss(model, 0)
    copies = copy.deepcopy(model), copy.deepcopy(reference)
    assert_trains_alike(model, reference, square_loss, steps=1)
    for average, source in zip(copies, (model, reference), strict=True):
        square_loss(average, 0)
        for ours, theirs in zip(average.parameters(), source.parameters(), strict=True):
            ours.data.lerp_(theirs.data, 0.3)
    assert_trains_alike(*copies, square_loss, steps=1)
    for assign in (False, True):
        model.load_state_dict(copy.deepcopy(copies[0].state_dict()), assign=assign)
        reference.load_state_dict(copies[1].state_dict())
        assert_trains_alike(model, reference, square_loss, steps=1)


@on_ranks(2)
def test_a_change_of_dtype():
    model, reference = pair(Stack())
    square_loss(model, 0)
    run = lambda m, step: m(data(4, WIDTH, step=step).double()).square().mean()  # noqa: E731
    assert_trains_alike(model.double(), reference.double(), run, steps=2)


@on_ranks(2)
def test_identity_is_kept():
    model = llama()
    model.note = model.lm_head.weight.note = "mine"
    reference = copy.deepcopy(model)
    assert shardpass.shard_compile(model) is model
    assert [type(m) for m in model.modules()] == [type(m) for m in reference.modules()]
    assert inspect.signature(model.forward) == inspect.signature(reference.forward)
    assert list(dict(model.named_parameters())) == list(dict(reference.named_parameters()))
    assert model.note == model.lm_head.weight.note == "mine"
    assert model.num_parameters() == reference.num_parameters()
    assert_same_weights(model, reference)


@on_ranks(2)
def test_what_cannot_work_says_so():
    model = shardpass.shard_compile(Stack())
    with pytest.raises(ShardpassError, match="cannot be pickled"):
        torch.save(model, io.BytesIO())
    model.head = nn.Linear(WIDTH, 5)
    with pytest.raises(ShardpassError, match=r"'head\.weight' was added or replaced"):
        square_loss(model, 0)
    dist.barrier()
