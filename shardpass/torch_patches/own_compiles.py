"""Keeps compiled what a model compiles itself. Private names, like compat.

Dynamo would inline such a function into shardpass's graph, which runs operator by operator.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import exc, lookup_backend
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.functions import UserFunctionVariable, WrapperUserFunctionVariable
from torch._dynamo.variables.higher_order_ops import FlexAttentionHigherOrderVariable
from torch.nn.attention import flex_attention

from .compat import to_replace

#: The name of the function that Dynamo hands shardpass's graphs to.
BACKEND = "shardpass"


def _is_ours(output: Any) -> bool:
    return getattr(output.compiler_fn, "__name__", "") == BACKEND


def _may_break(tx: Any) -> bool:
    """The model's own compile runs within the call too, and is left alone."""
    return _is_ours(tx.output) and not tx.output.root_tx.one_graph


def _call_compiled(stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Inductor's part stays in the graph, marked, so that its block is still recomputed."""
    if (config_of := getattr(self.wrapper_obj, "get_compiler_config", None)) is None:
        return stock(self, tx, args, kwargs)
    is_inductors = config_of() is not None
    if not is_inductors and _may_break(tx) and not self.self_args():
        exc.unimplemented(
            gb_type="a function that the model compiles itself",
            context="",
            explanation="",
            hints=[],
        )
    graph = tx.output.graph
    before = set(graph.nodes)
    result = stock(self, tx, args, kwargs)
    for node in graph.nodes:
        if is_inductors and node not in before:
            node.meta["is_compiled"] = True
    return result


def _call_function(stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """A caller that asks whether it is being compiled, as transformers' does, must learn "no"."""
    if self.fn is flex_attention.flex_attention and _may_break(tx):
        _leave_flex(skip_frame=any("compiling" in name for name in tx.f_code.co_names))
    return stock(self, tx, args, kwargs)


def _call_flex(stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """After that break, Dynamo begins anew at `flex_attention` itself."""
    if _may_break(tx):
        _leave_flex(skip_frame=True)
    return stock(self, tx, args, kwargs)


def _leave_flex(skip_frame: bool) -> None:
    """Only Inductor has a kernel for it, and only by way of `torch.compile`."""
    name = "flex attention, which is compiled by itself"
    exc.unimplemented(gb_type=name, context="", explanation="", hints=[], skip_frame=skip_frame)


@contextmanager
def _flex_backend(stock: Any) -> Iterator[Callable[..., Any]]:
    """A model that calls it plainly counts on a `torch.compile` around it, which we bypass."""
    with stock() as backend:
        yield _fusing if backend is lookup_backend("eager") else backend


def _fusing(module: fx.GraphModule, inputs: list[Any]) -> Any:
    tensors = (each for each in inputs if isinstance(each, Tensor))
    return lookup_backend("inductor" if any(map(_has_a_kernel, tensors)) else "eager")(
        module, inputs
    )


def _has_a_kernel(tensor: Tensor) -> bool:
    return tensor.device.type in ("cuda", "xpu")


MENDS: list[tuple[Any, str, Any]] = [
    (WrapperUserFunctionVariable, "call_function", _call_compiled),
    (UserFunctionVariable, "call_function", _call_function),
    (FlexAttentionHigherOrderVariable, "_call_function", _call_flex),
    (flex_attention, "setup_compilation_env", _flex_backend),
]
MENDS = [(owner, name, mend) for owner, name, mend in MENDS if name in vars(owner)]


def copy_for_other_backends(kind: type[Tensor]) -> None:
    """Tensors of this class have no memory, and only shardpass's own backend would fetch it."""
    stock = to_replace(OutputGraph, "call_user_compiler")

    def call_user_compiler(self: Any, module: fx.GraphModule, inputs: list[Any]) -> Any:
        places = [at for at, each in enumerate(inputs) if isinstance(each, kind)]
        if not places or _is_ours(self):
            return stock(self, module, inputs)
        inputs, nodes = list(inputs), module.graph.find_nodes(op="placeholder")
        for at in places:
            like = nodes[at].meta["example_value"]  # which has the symbolic sizes
            with self.tracing_context.fake_mode:
                plain = torch.empty_strided(
                    like.shape, like.stride(), dtype=like.dtype, device=like.device
                )
                inputs[at] = plain.clone().requires_grad_(like.requires_grad)
        compiled = stock(self, module, inputs)

        def run(*given: Any) -> Any:
            with torch.inference_mode(False), torch.enable_grad():
                copies = {at: given[at].clone() for at in places}
            results = compiled(*(copies.get(at, each) for at, each in enumerate(given)))
            for at, copy in copies.items():
                if copy._version:
                    given[at].detach().copy_(copy.detach())
            return results

        return run

    OutputGraph.call_user_compiler = call_user_compiler  # type: ignore[method-assign,assignment]
