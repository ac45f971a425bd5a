"""Runs a model through capture and some region passes, in one process and with no collective."""

import logging
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor, fx, nn

from shardpass.capture.checkpointing import rewrite_checkpoints
from shardpass.capture.compat import compile_apart, dynamo_settings
from shardpass.capture.stand_in import StandIn
from shardpass.capture.trace import OPERATORS, trace
from shardpass.passes.ir.region import Chunking, RegionContext
from shardpass.torch_patches.dynamo import mended


def stand_ins(model, inputs):
    """Dynamo's inputs as shardpass's capture gets them, with a stand-in for each parameter."""
    names = {param: name for name, param in model.named_parameters()}

    def stand_in(param):
        source = SimpleNamespace(shard=SimpleNamespace(name=names[param], holders=()))
        made = StandIn.make(param, param.new_empty(0), None).requires_grad_(param.requires_grad)
        vars(made)["source"] = source
        return made

    return [stand_in(each) if isinstance(each, nn.Parameter) else each for each in inputs]


def captured(model, backend):
    """A function that calls `model` as one graph, which `backend` gets."""
    torch.compiler.reset()
    compiled = compile_apart(lambda *args: model(*args), backend, fullgraph=True)

    def call(*args):
        # With pytest's handler on this log, Dynamo would describe all that it does.
        unlogged = mock.patch.object(logging.getLogger("torch.__trace"), "handlers", [])
        with dynamo_settings(fullgraph=True), mended(), unlogged:
            return compiled(*args)

    return call


class Rewritten:
    """Calls like the model, but runs the graphs that `passes` leave."""

    def __init__(self, model, passes, defers_above=None, **context):
        self._model, self._passes, self._context = model, passes, context
        self._defers_above, self._call = defers_above, captured(model, self._backend)
        #: All that have run.
        self.nodes = []

    def __call__(self, *args):
        return self._call(*args)

    def _backend(self, module, inputs):
        rewrite_checkpoints(module)
        traced = trace(module, stand_ins(self._model, inputs), False, {})
        likely = traced.captured.likely_absent

        @cache
        def graphs_without(absent):
            graphs = traced.captured.graphs.copy()
            chunking = Chunking(likely, self._defers_above)
            context = RegionContext((), (), absent, frozenset(), OPERATORS, False, chunking)
            for run in self._passes:
                run(graphs, context._replace(**self._context))
            self.nodes += [*graphs.forward.nodes, *graphs.backward.nodes]
            return graphs

        def run(*inputs):
            return traced.layout.assemble(inputs, RunGraphs.apply(traced, graphs_without, *inputs))

        return run


def run_graph(traced, graph, value_of, interpreter=fx.Interpreter):
    graph.lint()
    values = {node: value_of(node.meta) for node in graph.find_nodes(op="placeholder")}
    return interpreter(traced.captured.constants, graph=graph).run(initial_env=values)


class RunGraphs(torch.autograd.Function):
    """As in a real step, backward is made for the results that turn out to have a gradient."""

    @staticmethod
    def forward(ctx, traced, graphs_without, *inputs):
        graphs = graphs_without(traced.captured.likely_absent)
        values = run_graph(traced, graphs.forward, lambda meta: inputs[meta["input"]])
        results, saved = values[: traced.result_count], values[traced.result_count :]
        results = [each.detach() if isinstance(each, Tensor) else each for each in results]
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in saved))
        ctx.numbers = [None if isinstance(each, Tensor) else each for each in saved]
        ctx.traced, ctx.graphs_without, ctx.inputs = traced, graphs_without, inputs
        ctx.likes = {at: (results[at].shape, results[at].dtype) for at in traced.upstream}
        plain = (each for at, each in enumerate(results) if at not in traced.upstream)
        ctx.mark_non_differentiable(*(each for each in plain if isinstance(each, Tensor)))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx, *tangents):
        absent, tensors = (
            frozenset(at for at in ctx.likes if tangents[at] is None),
            ctx.saved_tensors,
        )

        def value_of(meta):
            if "saved" in meta:
                tensor = tensors[meta["saved"]]
                return ctx.numbers[meta["saved"]] if tensor is None else tensor
            if "tangent" not in meta:
                return ctx.inputs[meta["input"]]
            (shape, dtype), tangent = ctx.likes[meta["tangent"]], tangents[meta["tangent"]]
            return torch.zeros(shape, dtype=dtype) if tangent is None else tangent.contiguous()

        return None, None, *run_graph(ctx.traced, ctx.graphs_without(absent).backward, value_of)
