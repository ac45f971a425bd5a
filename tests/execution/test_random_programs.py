"""Random models, policies and loops against the unsharded reference.

SHARDPASS_EXAMPLES sets how many; the default keeps CI quick.
"""

import os

import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from ranks import pool
from reference import assert_trains_alike, capture, data, pair, rank
from torch import nn
from torch.utils.checkpoint import checkpoint

layers = st.fixed_dictionaries(
    {
        "inner": st.sampled_from([1, 2, 5]),
        "scalar": st.booleans(),
        "frozen": st.sampled_from(["", "", "up", "down", "up down"]),
        "tied_to": st.none() | st.integers(0, 3),
        "skipped_by": st.sets(st.integers(0, 2), max_size=3),
        "style": st.sampled_from(["plain", "plain", "twice", "break", "checkpoint", "direct"]),
        "is_unit": st.sampled_from(
            [False, True, {"reshard_after_forward": False}, {"prefetch": 2}]
        ),
        "has_inner_unit": st.booleans(),
    }
)
programs = st.fixed_dictionaries(
    {
        "width": st.sampled_from([1, 3, 4]),
        "layers": st.lists(layers, min_size=1, max_size=4),
        "uses_policy": st.booleans(),
        "reshard_after_forward": st.sampled_from([None, True, False]),
        "prefetch": st.sampled_from([None, 0, 2]),
        "mode": st.sampled_from(["graph", "graph", "eager"]),
        "loop": st.sampled_from(["plain", "accumulate", "two forwards", "evaluate", "penalty"]),
    }
)


class Layer(nn.Module):
    def __init__(self, width, spec):
        super().__init__()
        self.up, self.down = nn.Linear(width, spec["inner"]), nn.Linear(spec["inner"], width)
        self.gain = nn.Parameter(torch.tensor(0.8)) if spec["scalar"] else 1.0
        self.breaks = spec["style"] == "break"
        for name in spec["frozen"].split():
            getattr(self, name).requires_grad_(False)

    def forward(self, x):
        hidden = self.up(x)
        if self.breaks and hidden.sum() > 0:
            hidden = hidden * 0.5
        return x + self.down(hidden.tanh()) * self.gain


class Model(nn.Module):
    def __init__(self, width, specs):
        super().__init__()
        self.layers = nn.ModuleList(Layer(width, spec) for spec in specs)
        self.styles = [spec["style"] for spec in specs]
        for layer, spec in zip(self.layers, specs, strict=True):
            if spec["tied_to"] is not None:
                layer.down.bias = self.layers[spec["tied_to"] % len(specs)].down.bias

    def forward(self, x, skips):
        for layer, style, skip in zip(self.layers, self.styles, skips, strict=True):
            if skip:
                continue
            if style == "direct":
                x = x + (x @ layer.up.weight.T).sum(-1, keepdim=True).tanh()
            elif style == "checkpoint":
                x = checkpoint(layer, x, use_reentrant=False)
            else:
                x = layer(layer(x) if style == "twice" else x)
        return x * 0.5


def check(program):
    specs, loop = program["layers"], program["loop"]
    answers = {f"layers.{i}": spec["is_unit"] for i, spec in enumerate(specs)}
    answers |= {f"layers.{i}.up": spec["has_inner_unit"] for i, spec in enumerate(specs)}
    model, reference = pair(
        Model(program["width"], specs),
        policy=(lambda name, _: answers.get(name)) if program["uses_policy"] else None,
        reshard_after_forward=program["reshard_after_forward"],
        prefetch=program["prefetch"],
    )

    def loss(model, step, turn=0):
        x = data(3, program["width"], step=2 * step + turn).requires_grad_()
        output = model(x, [(rank() + turn) % 3 in spec["skipped_by"] for spec in specs])
        if loop == "penalty":
            output = output + torch.autograd.grad(output.sum(), x, create_graph=True)[0]
        return output.sin().mean()

    def run(model, step):
        if loop == "accumulate":
            with getattr(model, "no_sync", torch.enable_grad)():
                loss(model, step, turn=1).backward()
        if loop == "evaluate":
            with torch.no_grad():
                loss(model, step)
        return loss(model, step) * (loss(model, step, turn=1) if loop == "two forwards" else 1)

    torch.compiler.reset()  # or earlier examples would use up these classes' recompiles
    with capture(program["mode"]):
        assert_trains_alike(model, reference, run, steps=2)


@seed(7)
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
