"""The promise as code: whole parameters on every rank, and gradients averaged over ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import shardpass


def rank():
    return dist.get_rank()


def seeded(seed):
    return torch.Generator(torch.empty(0).device).manual_seed(seed)


def data(*shape, step=0):
    """Other values on each rank and at each step, the same for the model and its reference."""
    return torch.randn(shape, generator=seeded(1000 * step + rank()))


def tokens(vocabulary, *shape, step=0):
    return torch.randint(3, vocabulary, shape, generator=seeded(1000 * step + rank()))


def pair(model, **options):
    """The model sharded, and an unsharded copy."""
    reference = copy.deepcopy(model)
    return shardpass.shard_compile(model, **options), reference


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def averaged(tensor, like):
    """The mean over ranks, where `None` counts as zero unless all ranks have it."""
    count = torch.tensor(
        int(tensor is not None), device=(like if tensor is None else tensor).device
    )
    dist.all_reduce(count)
    if not count:
        return None
    total = torch.zeros_like(like) if tensor is None else tensor.detach().to_dense().clone()
    total = total.contiguous()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def average_gradients(reference):
    for param in reference.parameters():
        param.grad = averaged(param.grad, param)


def assert_close(actual, expected, name=""):
    torch.testing.assert_close(  # an offloaded shard is on the host
        whole(actual), expected, check_device=False, msg=lambda text: f"{name}: {text}"
    )


def assert_same_gradients(model, reference):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            assert_close(ours.grad, theirs.grad, name)


def assert_same_weights(model, reference):
    ours, theirs = model.state_dict(), reference.state_dict()
    assert list(ours) == list(theirs)
    for name, value in theirs.items():
        assert_close(ours[name], value, name)


def assert_trains_alike(model, reference, run, steps=3, optimizer=None):
    """Train both. `run(model, step)` returns a loss, or does its own backward and detaches it."""
    optimizer = optimizer or (lambda m: torch.optim.SGD(m.parameters(), lr=0.05, momentum=0.9))
    optimizers = optimizer(model), optimizer(reference)
    for step in range(steps):
        losses = []
        for each in (model, reference):
            torch.manual_seed(100 * step + rank())
            losses.append(run(each, step))
            if losses[-1].requires_grad:
                losses[-1].backward()
        assert_close(losses[0].detach(), losses[1].detach(), f"loss at step {step}")
        average_gradients(reference)
        assert_same_gradients(model, reference)
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same_weights(model, reference)
    assert_no_buffer_is_held(model)


def assert_no_buffer_is_held(model):
    for module in model.modules():
        if hasattr(module, "_shardpass"):
            assert not module._shardpass.engine.weights.roles


def operators(graph):
    """What the regions of a step graph run, in order."""
    regions = (
        graph.get_submodule(node.target) for node in graph.graph.find_nodes(op="call_module")
    )
    return [str(node.target) for region in regions for node in region.graph.nodes]


def link_of(model):
    return model._shardpass.engine.group.link


def square_loss(model, step):
    return model(data(4, WIDTH, step=step)).square().mean()


WIDTH = 7  # divides by neither 2 nor 3


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up, self.down = nn.Linear(width, width + 4), nn.Linear(width + 4, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    def __init__(self, depth=3, width=WIDTH, block=Block):
        super().__init__()
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.head = nn.Linear(width, 2)

    def forward(self, x, skip=()):
        for index, block in enumerate(self.blocks):
            if index not in skip:
                x = block(x)
        return self.head(x)


class BreakingBlock(Block):
    def forward(self, x):
        hidden = self.up(x)
        if hidden.sum() > -1e9:
            hidden = hidden.tanh()
        return x + self.down(hidden)


def capture(mode):
    """A context in which models are captured ("graph"), or Dynamo is switched off ("eager")."""
    return torch.compiler.set_stance("force_eager" if mode == "eager" else "default")


both_modes = pytest.mark.parametrize("mode", ["graph", "eager"])


def bytes_moved(model, action):
    """The bytes that this rank receives for gathers and for reduces while `action` runs."""
    link = link_of(model)
    before = link.bytes_gathered, link.bytes_reduced
    action()
    return link.bytes_gathered - before[0], link.bytes_reduced - before[1]


def rows_of_this_rank(model):
    """Its `state_dict()` as FSDP2 gives it: stock DTensors, which are pickled as they are."""
    return {
        name: DTensor.from_local(
            v.to_local(), v.device_mesh, v.placements, shape=v.shape, stride=v.stride()
        )
        for name, v in model.state_dict().items()
    }
