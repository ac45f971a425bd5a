"""One row of the sweep, on one rank: train a sharded model and an unsharded one, and compare."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.profiler import profile

import shardpass
from shardpass.demo.baseline import fsdp2
from shardpass.execution.model import state_of
from shardpass.passes.ir.recording import GraphCall

from .sweep_models import ARCHITECTURES, Architecture

STEPS = 2
CONTENDERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "shardpass": shardpass.shard_compile,
    "fsdp2": fsdp2,
    "context": partial(shardpass.shard_compile, context_parallel=2),
}

History = dict[str, Tensor | None]


def check(name: str, contender: str) -> dict[str, Any]:
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    architecture = ARCHITECTURES[name]
    seed = dist.get_rank() // 2 if contender == "context" else dist.get_rank()
    reference = _build(architecture)
    expected = _train(reference, architecture, seed, _average_gradients)
    model = CONTENDERS[contender](_build(architecture))
    actual = _train(model, architecture, seed, lambda model: None)
    differences = (_difference(key, actual[key], expected[key]) for key in expected)
    difference = next(filter(None, differences), "")
    outcome = {"result": "differs" if difference else "matches", "message": difference}
    if contender == "context":
        own, whole = (_matmul_flops(each, architecture, seed) for each in (model, reference))
        return {**outcome, "matmuls": own / whole}
    return {**outcome, **_coverage(model)} if contender == "shardpass" else outcome


def _build(architecture: Architecture) -> nn.Module:
    transformers.set_seed(0)
    return architecture.build()


def _train(
    model: nn.Module,
    architecture: Architecture,
    seed: int,
    after_backward: Callable[[nn.Module], None],
) -> History:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    history: History = {}
    for step in range(1, STEPS + 1):
        # Ranks differ in their data, their dropout and the layers that they skip.
        transformers.set_seed(100 * step + seed)
        loss = model(**architecture.batch()).loss
        loss.backward()
        after_backward(model)
        history[f"loss at step {step}"] = loss.detach()
        for name, param in model.named_parameters():
            grad = None if param.grad is None else param.grad.clone()
            history[f"gradient of {name} at step {step}"] = grad
        optimizer.step()
        optimizer.zero_grad()
    return {**history, **model.state_dict()}


def _matmul_flops(model: nn.Module, architecture: Architecture, seed: int) -> int:
    """Of the last step once more, which needs no new trace."""

    def within(event: Any) -> int:
        """In eager code, a matmul on a stand-in has the real one inside."""
        own = event.flops if event.name.endswith("mm") else 0
        return sum(map(within, event.cpu_children)) or own or 0

    transformers.set_seed(100 * STEPS + seed)
    with profile(with_flops=True) as profiler:
        model(**architecture.batch()).loss.backward()
    return sum(within(event) for event in profiler.events() if event.cpu_parent is None)


def _average_gradients(model: nn.Module) -> None:
    """A missing gradient counts as zero, unless all ranks miss it."""
    params = list(model.parameters())
    counts = torch.tensor([int(param.grad is not None) for param in params])
    dist.all_reduce(counts)
    for param, count in zip(params, counts, strict=True):
        if count:
            total = torch.zeros_like(param) if param.grad is None else param.grad.contiguous()
            dist.all_reduce(total)
            param.grad = total / dist.get_world_size()


def _difference(name: str, actual: Tensor | None, expected: Tensor | None) -> str:
    if actual is None or expected is None:
        return "" if actual is expected else f"{name}: only one of the two is None"
    # Each rank checks its own rows: gathering would hang where the ranks hold other gradients.
    if isinstance(actual, DTensor):
        if actual.placements[0].is_shard():
            rows = -(-len(expected) // dist.get_world_size())
            expected = expected[rows * dist.get_rank() :][:rows]
        actual = actual.to_local()
    try:
        torch.testing.assert_close(actual, expected)
    except AssertionError as error:
        return f"{name}: {' '.join(str(error).split())}"
    return ""


def _coverage(model: nn.Module) -> dict[str, Any]:
    """How many forward graphs the last step ran, and how much of its weights only graphs read."""
    call = state_of(model, "the sweep").runner.planner.latest
    graphs = [piece for piece in (call.pieces if call else ()) if isinstance(piece, GraphCall)]
    captured = {name for graph in graphs for name in graph.weights}
    eager = set(call.eager_reads if call else ())
    sizes = {name: param.numel() for name, param in model.named_parameters()}
    share = sum(sizes[n] for n in captured - eager) / sum(sizes[n] for n in captured | eager)
    return {"graphs": len({graph.site for graph in graphs}), "share": share}
