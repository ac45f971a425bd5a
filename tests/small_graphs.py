"""Four small layers as a trace and as a step, with no process group."""

from contextlib import ExitStack

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from shardpass.capture.labels import Labels
from shardpass.capture.trace import OPERATORS, trace_backward
from shardpass.passes import ops
from shardpass.passes.ir.partition import partition
from shardpass.passes.ir.plan import Plan, Unit, UnitOptions, Weight
from shardpass.passes.ir.recording import Captured, Conditions, GraphCall, Outside, Recording, Site
from shardpass.passes.pipeline import run_step_passes
from shardpass.passes.step import build_step, likely_backward

aten = torch.ops.aten
COMMUNICATION = (*ops.GATHERS, *ops.RELEASES, ops.wait, ops.reduce_scatter, ops.all_reduce)
UNITS = "abcd"
NAMES = {1 + i: f"{UNITS[i // 2]}.{('weight', 'bias')[i % 2]}" for i in range(8)}


def layers(x, *weights):
    for weight, bias in zip(weights[::2], weights[1::2], strict=True):
        x = torch.nn.functional.linear(x, weight, bias).tanh()
    return [x]


def halves_of(function=layers, frozen=()):
    """A function of one input and four layers' weights, traced and partitioned."""

    def joint(*args):
        with ExitStack() as undo:
            results = function(*args)
            return results, trace_backward(args, results, Labels(undo))[0]

    weights = [
        torch.zeros((3, 3) if "weight" in name else 3, requires_grad=name[0] not in frozen)
        for name in NAMES.values()
    ]
    graph = make_fx(joint, tracing_mode="fake")(torch.zeros(2, 3), *weights).graph
    for index, node in enumerate(graph.find_nodes(op="placeholder")):
        node.meta.update(input=index, **({"weight": index} if index else {}))
    return partition(graph)


def plan_of(may_regroup=False, replicas=1, **options):
    def unit(name):
        shapes = {"weight": (3, 3), "bias": (3,)}
        weights = (Weight(f"{name}.{key}", shape, torch.float32) for key, shape in shapes.items())
        return Unit(name, tuple(weights), UnitOptions(**options))

    return Plan(tuple(map(unit, UNITS)), 2, replicas, may_regroup=may_regroup)


def recording_of(function=layers, frozen=(), absent=()):
    """A call that is one graph."""
    captured = Captured(halves_of(function, frozen), None, OPERATORS, False, frozenset(absent))
    trainable = frozenset(name for name in NAMES.values() if name[0] not in frozen)
    pieces = [GraphCall(Site(captured, NAMES))]
    return Recording(
        Conditions(trainable), is_training=True, pieces=pieces, outside=Outside([0, 0])
    )


def step_of(recording, plan, passes=(), backward=None):
    def schedule(graph, context):
        run_step_passes(graph, context, passes)

    return build_step(recording, backward or likely_backward(recording, plan), plan, schedule)


def schedule(graph, *targets):
    return " ".join(
        f"{node.target.__name__}:{ops.unit_of(node)}" for node in ops.find(graph, *targets)
    )
