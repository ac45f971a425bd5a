"""Attention with a mask that is only causal runs as `is_causal=True`, which has faster kernels.

Eager models look at their mask and drop it. Under Dynamo they cannot, so they always pass one.
Here the look becomes a guard: it picks between the graph as it is and a copy without the mask.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardpass.options import Settings
from shardpass.passes.compat import storage_id
from shardpass.passes.ir.aliasing import has_effect
from shardpass.passes.ir.graphs import ancestors, copy_of, subgraph
from shardpass.passes.ir.sizes import as_traced
from shardpass.passes.transforms.attention import SHORTEST, tile_squares_around
from shardpass.passes.transforms.following import NotSeparable

from . import compat
from .checkpointing import run_checkpointed
from .dynamo_graphs import called_name, graph_modules, value_of
from .split_weights import Backend
from .stand_in import StandIn

#: From this length on, faster attention is worth a second trace and a look at each call.
MIN_LENGTH_FOR_A_GUARD = 512
# A dry run has no device to compute large masks on.
_MOST_ELEMENTS_IN_A_DRY_RUN = 2**27
_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_WRITES = re.compile(r"(?!and_$|or_$).*[^_]_|.*setitem.*|_get_data_attr")


def masks_allowed() -> AbstractContextManager[Any]:
    """A GPU's flash attention takes no mask, and a script may have turned the other kernels off."""
    cuda = torch.backends.cuda
    if cuda.math_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled():
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])


def drop_causal_masks(
    rest: Backend, module: fx.GraphModule, inputs: Sequence[Any], settings: Settings
) -> Callable[..., Any]:
    weights = [value for value in inputs if isinstance(value, StandIn)]
    if not weights:
        return rest(module, inputs)
    is_dry = any(weight.source and weight.source.is_dry for weight in weights)
    checks = {}
    for mask in module.graph.nodes:
        # A look costs a wait for the device, which a single attention does not repay.
        if _is_mask(mask) and len(list(_attentions(mask))) > 1:
            check = _Check.of(module, mask)
            if check and check.pays(is_dry) and check.passes_safely(inputs):
                checks[mask] = check
    if not checks:
        return rest(module, inputs)
    causal = rest(_without(module, {mask.name for mask in checks}), inputs)
    guards = [check for check in checks.values() if check.positions]
    if not guards:
        return causal
    masked = rest(module, inputs)

    def run(*inputs: Any) -> Any:
        return (causal if all(guard.passes(inputs) for guard in guards) else masked)(*inputs)

    return run


class _Check:
    """Computes one mask from the graph's inputs, ahead of the graph."""

    def __init__(self, module: fx.GraphModule, nodes: list[fx.Node]) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        self.positions = [at for at, node in enumerate(placeholders) if node in nodes]
        self._compute = fx.GraphModule(module, subgraph(nodes, nodes[-1])).forward
        self._shape = torch.Size(map(as_traced, value_of(nodes[-1]).shape))
        self._by_sizes: dict[tuple[int, ...], bool] = {}

    @staticmethod
    def of(module: fx.GraphModule, mask: fx.Node) -> _Check | None:
        """`None` unless the mask would come out the same outside the graph."""
        needed = ancestors([mask])
        if not all(map(_is_exact_and_unchanged, needed)):
            return None
        storages = {storage_id(v) for v in map(value_of, needed) if isinstance(v, Tensor)}
        if any(storage_id(target) in storages for target in _perhaps_written(module)):
            return None
        return _Check(module, sorted(needed))

    def pays(self, is_dry: bool) -> bool:
        if is_dry and self._shape.numel() > _MOST_ELEMENTS_IN_A_DRY_RUN:
            return False
        return not self.positions or self._shape[-1] >= MIN_LENGTH_FOR_A_GUARD

    def passes(self, inputs: Sequence[Any]) -> bool:
        args = tuple(inputs[at] for at in self.positions)
        if not all(type(arg) is int for arg in args):
            return self._is_causal(args)
        if args not in self._by_sizes:
            self._by_sizes[args] = self._is_causal(args)
        return self._by_sizes[args]

    def passes_safely(self, inputs: Sequence[Any]) -> bool:
        """The first look, which stops short of any operator that may not run twice."""
        args = [inputs[at] for at in self.positions]
        try:
            self._differs = self._traced(args)
            return self._is_causal(list(map(as_traced, args)))
        except Exception:  # the graph itself raises whatever is a fault of the model
            return False

    def _traced(self, args: Sequence[Any]) -> Callable[..., Tensor]:
        """For each query, whether its row is not the causal one. No long mask is made whole."""

        def differs(*args: Any) -> Tensor:
            mask = self._compute(*args)
            positions = torch.arange(mask.shape[-1], device=mask.device)
            return (mask != (positions[:, None] >= positions)).any(-1)

        fakes = [compat.fake_like(each) if isinstance(each, Tensor) else each for each in args]
        with compat.fake_mode(), compat.enable_python_dispatcher():
            traced = compat.make_fx(differs, decomposition_table={})(*fakes)
        if any(has_effect(node) for node in traced.graph.nodes if node.op == "call_function"):
            raise RuntimeError("The mask may not be made twice.")
        if self._shape[-1] >= SHORTEST:
            (reduced,) = traced.graph.output_node().all_input_nodes
            with suppress(NotSeparable):
                tile_squares_around(reduced.all_input_nodes[0])
        traced.recompile()
        return traced.forward

    def _is_causal(self, args: Sequence[Any]) -> bool:
        if any(type(arg) not in (int, Tensor) for arg in args):
            return False
        with compat.without_dispatch_modes():
            return not self._differs(*args).any()


def _is_mask(node: fx.Node) -> bool:
    """One that arrives as an input comes from eager code, which has had its look."""
    value = value_of(node)
    is_boolean = isinstance(value, Tensor) and value.dtype == torch.bool
    # Masks of other shapes get the plain kernel, which alone has a second derivative.
    return is_boolean and value.ndim in (2, 4) and node.op != "placeholder"


def _is_exact_and_unchanged(node: fx.Node) -> bool:
    """No floats, which autocast could round, and so no weights either."""
    value = value_of(node)
    if node.op not in ("placeholder", "call_function", "call_method"):
        return False
    if type(value) is not compat.FakeTensor:
        return isinstance(value, (int, torch.SymInt, torch.Size))
    return not (value.is_floating_point() or value.is_complex() or compat.was_written(value))


def _perhaps_written(module: fx.GraphModule) -> Iterator[Tensor]:
    """Versions miss `.data`, lists, custom operators, and an `x[i] = y` that Dynamo never ran."""
    for node in (node for inner in graph_modules(module) for node in inner.graph.nodes):
        targets: list[fx.Node] = []
        if compat.is_operator(node.target):
            targets = node.all_input_nodes
        elif _WRITES.fullmatch(called_name(node)):
            fx.map_arg(node.args[:1], targets.append)
        yield from (v for v in map(value_of, targets) if type(v) is compat.FakeTensor)


def _attentions(mask: fx.Node) -> Iterator[fx.Node]:
    """The calls in which this mask covers all queries and keys, under checkpoints too."""
    for user in mask.users:
        if user.target is _ATTENTION:
            given: dict[str, Any] = dict(zip(_ARGUMENTS, user.args, strict=False)) | user.kwargs
            if given.get("attn_mask") is mask and given.get("is_causal", False) is False:
                rows, columns = value_of(mask).shape[-2:]
                lengths = [columns, *(value_of(given[name]).shape[-2] for name in ("query", "key"))]
                if all(statically_known_true(length == rows) for length in lengths):
                    yield user
        for _, inner in _passed_into_checkpoint(user, mask):
            yield from _attentions(inner)


def _passed_into_checkpoint(call: fx.Node, mask: fx.Node) -> list[tuple[int, fx.Node]]:
    """Where the mask is among a checkpoint's arguments, and what its body calls it."""
    body: Any = call.args[0] if call.target is run_checkpointed else None
    if body is None or len(body.users) > 1:
        return []
    inputs = getattr(call.graph.owning_module, body.target).graph.find_nodes(op="placeholder")
    return [(at, inputs[at - 1]) for at, arg in enumerate(call.args) if arg is mask]


def _without(module: fx.GraphModule, masks: set[str]) -> fx.GraphModule:
    module = _copy_of(module)
    for mask in [node for node in module.graph.nodes if node.name in masks]:
        for call in list(_attentions(mask)):
            given = {**dict(zip(_ARGUMENTS[3:], call.args[3:], strict=False)), **call.kwargs}
            call.args, call.kwargs = call.args[:3], {**given, "attn_mask": None, "is_causal": True}
        _stop_passing(mask)
        for node in sorted(ancestors([mask]), reverse=True):
            if not node.users and node.op != "placeholder":
                module.graph.erase_node(node)
    for inner in graph_modules(module):
        inner.recompile()
    return module


def _stop_passing(mask: fx.Node) -> None:
    for call in list(mask.users):
        for at, inner in _passed_into_checkpoint(call, mask):
            _stop_passing(inner)
            if not inner.users:
                call.update_arg(at, None)


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """With graphs of its own, but the same constants."""
    copy = fx.GraphModule(module, copy_of(module.graph))
    copy.meta.update(module.meta)
    for name, child in list(copy.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(copy, name, _copy_of(child))
    return copy
