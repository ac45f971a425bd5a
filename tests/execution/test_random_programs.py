"""Random models, outputs, edits, loops and options against the unsharded reference.

SHARDPASS_EXAMPLES sets how many, and SHARDPASS_SEED which. The defaults keep CI quick.
"""

import os
from unittest import mock

import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from ranks import DEVICE, pool
from reference import assert_trains_alike, capture, data, pair, rank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from shardpass.capture import blockwise, payoff

STATE = {"scale": 1.0}


class ReadsState(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * STATE["scale"]


class AddsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, penalty):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones(())


ACTIVATIONS = {
    "tanh": lambda h: h.tanh(),
    "break": lambda h: (h * 0.5 if h.sum() > 0 else h).tanh(),
    "in place": lambda h: h.mul_(2).relu_(),
    "dropout": lambda h: nn.functional.dropout(h, 0.3).sin(),
    "state": lambda h: ReadsState.apply(h).tanh(),
    "balanced": lambda h: AddsGradient.apply(h, h.square().mean()).tanh(),
}
#: What a layer returns beside its result. The loss never uses one whose derivative is infinite.
EXTRAS = {
    "none": lambda layer, h: None,
    "hidden": lambda layer, h: h,
    "half": lambda layer, h: h.chunk(2)[0].cos(),
    "weight": lambda layer, h: layer.up.weight.T,
    "infinite": lambda layer, h: (h - h).sqrt(),
}


def set_row(param):
    param.data[0] = 0.25


def assign(param):
    param.data = param.data.clamp(-0.3, 0.3)


EDITS = {
    "none": lambda param: None,
    "scale": lambda param: param.mul_(0.9),
    "data": lambda param: param.data.add_(0.01),
    "row": set_row,
    "column": lambda param: param[:, :1].zero_(),
    "assign": assign,
    "out": lambda param: torch.tanh(param.detach(), out=param.data),
    "normalize": lambda param: param.div_(1 + param.norm()),
    "init": nn.init.eye_,
    "toggle": lambda param: param.requires_grad_(not param.requires_grad),
}

layers = st.fixed_dictionaries(
    {
        "inner": st.sampled_from([1, 2, 5]),
        "scalar": st.booleans(),
        "frozen": st.sampled_from(["", "", "up", "down", "up down"]),
        "tied_to": st.none() | st.integers(0, 3),
        "skipped_by": st.just(set()) | st.sets(st.integers(0, 2), max_size=3),
        "style": st.sampled_from(["plain", "plain", "twice", "checkpoint", "reentrant", "direct"]),
        "activation": st.sampled_from(list(ACTIVATIONS)),
        "extra": st.sampled_from(list(EXTRAS)),
        "extra_used_by": st.sets(st.integers(0, 2), max_size=3),
        "edit": st.sampled_from(list(EDITS)),
        "is_unit": st.sampled_from(
            [False, True, {"reshard_after_forward": False}, {"prefetch": 2}]
        ),
        "has_inner_unit": st.booleans(),
    }
)
options = st.fixed_dictionaries(
    {
        "reshard_after_forward": st.sampled_from([None, True, False]),
        "prefetch": st.sampled_from([None, 0, 2]),
        "recompute": st.sampled_from([None, True, "cheap"]),
        "memory_budget": st.sampled_from([None, "1GiB"]),
    }
)
LOOPS = ["plain", "accumulate", "two forwards", "evaluate", "penalty", "retain", "decay"]
programs = st.fixed_dictionaries(
    {
        "width": st.sampled_from([1, 3, 4]),
        "layers": st.lists(layers, min_size=1, max_size=4),
        "uses_policy": st.booleans(),
        "options": options,
        "has_replicas": st.sampled_from([False, False, False, True]),
        "mode": st.sampled_from(["graph", "graph", "blockwise", "blockwise", "eager", "rare"]),
        "loop": st.sampled_from(LOOPS),
        "optimizer": st.sampled_from([{}, {"foreach": True}, {"nesterov": True}]),
    }
)


class Layer(nn.Module):
    def __init__(self, width, spec):
        super().__init__()
        self.up, self.down = nn.Linear(width, spec["inner"]), nn.Linear(spec["inner"], width)
        self.gain = nn.Parameter(torch.tensor(0.8)) if spec["scalar"] else 1.0
        self.activation, self.extra = ACTIVATIONS[spec["activation"]], EXTRAS[spec["extra"]]
        for name in spec["frozen"].split():
            getattr(self, name).requires_grad_(False)

    def forward(self, x):
        hidden = self.activation(self.up(x))
        return x + self.down(hidden) * self.gain, self.extra(self, hidden)


class Model(nn.Module):
    def __init__(self, width, specs):
        super().__init__()
        self.layers = nn.ModuleList(Layer(width, spec) for spec in specs)
        self.styles = [spec["style"] for spec in specs]
        for layer, spec in zip(self.layers, specs, strict=True):
            if spec["tied_to"] is not None:
                layer.down.bias = self.layers[spec["tied_to"] % len(specs)].down.bias

    def forward(self, x, skips):
        extras = []
        for layer, style, skip in zip(self.layers, self.styles, skips, strict=True):
            extra = None
            if skip:
                pass
            elif style == "direct":
                x = x + (x @ layer.up.weight.T).sum(-1, keepdim=True).tanh()
            elif style == "checkpoint":
                x, extra = checkpoint(layer, x, use_reentrant=False)
            elif style == "reentrant":
                x = checkpoint(lambda x, layer=layer: layer(x)[0], x, use_reentrant=True)
            else:
                x, extra = layer(layer(x)[0] if style == "twice" else x)
            extras.append(extra)
        return x * 0.5, extras


def check(program):
    specs, loop = program["layers"], program["loop"]
    # PyTorch refuses a second derivative of the first, and shardpass one of the second.
    refuses = any(s["style"] == "reentrant" or s["activation"] == "balanced" for s in specs)
    loop = "plain" if loop == "penalty" and refuses else loop
    answers = {f"layers.{i}": spec["is_unit"] for i, spec in enumerate(specs)}
    answers |= {f"layers.{i}.up": spec["has_inner_unit"] for i, spec in enumerate(specs)}
    shape = (torch.distributed.get_world_size(), 1)
    model, reference = pair(
        Model(program["width"], specs),
        policy=(lambda name, _: answers.get(name)) if program["uses_policy"] else None,
        mesh=init_device_mesh(DEVICE, shape) if program["has_replicas"] else None,
        timeout=30,
        **program["options"],
    )

    def loss(model, step, turn=0):
        x = data(4, program["width"], step=2 * step + turn).requires_grad_()
        STATE["scale"] = 1.0
        output, extras = model(x, [(rank() + turn) % 3 in spec["skipped_by"] for spec in specs])
        STATE["scale"] = 0.5
        if loop == "penalty":
            output = output + torch.autograd.grad(output.sum(), x, create_graph=True)[0]
        used = (
            extra.square().mean()
            for extra, spec in zip(extras, specs, strict=True)
            if extra is not None and spec["extra"] != "infinite" and rank() in spec["extra_used_by"]
        )
        return sum(used, output.sin().mean())

    def run(model, step):
        with torch.no_grad():
            for layer, spec in zip(model.layers, specs, strict=True) if step else ():
                EDITS[spec["edit"]](layer.up.weight)
        if loop == "accumulate":
            with getattr(model, "no_sync", torch.enable_grad)():
                loss(model, step, turn=1).backward()
        if loop == "evaluate":
            with torch.no_grad():
                loss(model, step)
        total = loss(model, step) * (loss(model, step, turn=1) if loop == "two forwards" else 1)
        if loop == "retain":
            total.backward(retain_graph=True)
        if loop == "decay":
            total = (total + model.layers[0].up.weight.square().sum()).exp().log1p()
        return total

    def optimizer(model):
        return torch.optim.SGD(model.parameters(), 0.05, 0.9, 0, 0.01, **program["optimizer"])

    torch.compiler.reset()  # or earlier examples would use up these classes' recompiles
    most = 0 if program["mode"] == "blockwise" else blockwise.MAX_BLOCKS_IN_ONE_GRAPH
    with (
        capture(program["mode"]),
        mock.patch.object(blockwise, "MAX_BLOCKS_IN_ONE_GRAPH", most),
        mock.patch.object(payoff, "CALLS_BEFORE_A_TRACE", int(program["mode"] == "rare")),
    ):
        assert_trains_alike(model, reference, run, steps=3, optimizer=optimizer)


@seed(int(os.environ.get("SHARDPASS_SEED", 7)))
@settings(
    max_examples=int(os.environ.get("SHARDPASS_EXAMPLES", 12)),
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
    phases=["generate"],
)
@given(program=programs, world_size=st.sampled_from([2, 2, 3]))
def test_random_programs_match_the_reference(program, world_size):
    pool(world_size).run(check, program=program)
