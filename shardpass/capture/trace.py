"""Trace forward and backward of one of Dynamo's graphs, down to ATen operators.

The trace is what eager autograd would run, op for op, in-place ops included. AOTAutograd would
run forward twice and functionalize it, and keeps an autograd boundary of its own.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from shardpass.compat import without_autocast
from shardpass.passes.ir.aliasing import dependence, is_random, memory_roots, writers_of, written_by
from shardpass.passes.ir.graphs import reachable, returned_by
from shardpass.passes.ir.partition import partition
from shardpass.passes.ir.recording import Captured
from shardpass.passes.ir.region import Operators
from shardpass.passes.ir.sizes import size_inputs
from shardpass.passes.transforms.positions.rewrite import share_positions
from shardpass.passes.transforms.rounds import route_in_rounds
from shardpass.runtime.shards import padded_shape

from . import compat
from .breaks import gist
from .checkpointing import run_checkpointed, trace_checkpointed
from .deferred import defer, lazy_matmul
from .expert_tracing import Routing, check_custom_backwards
from .kernels import describe_kernels
from .labels import Labels, module_path
from .reach import Reach, Results
from .results import CannotCapture, OutputLayout, lay_out
from .stand_in import StandIn
from .state import mark_what_may_change, small_state

OPERATORS = Operators(defer, lazy_matmul)


@dataclass(frozen=True)
class Trace:
    captured: Captured
    layout: OutputLayout
    result_count: int
    #: The inputs that are symbolic sizes.
    size_inputs: tuple[int, ...]
    #: For each differentiable result, the other ones that it was computed from.
    upstream: dict[int, tuple[int, ...]]
    #: Inputs that forward changes in place, such as running statistics.
    written: tuple[int, ...]
    #: Those, and the small state that other code may change: what a second run needs copies of.
    copied: frozenset[int]
    is_random: bool
    device: torch.device
    #: See `Reach.inexact`.
    inexact: Collection[tuple[Results, Results]]
    #: The weights of which it reads only this rank's experts, each with the number of parts.
    parts: Mapping[int, int]

    def is_exact_without(self, absent: Results) -> bool:
        """Whether the traced backward is eager's if these results get no gradient."""
        return not any(unused <= absent and not others <= absent for unused, others in self.inexact)


def trace(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    is_compiled: bool,
    parts: Mapping[int, int],
    in_rounds: bool = False,
    group: tuple[int, int] = (0, 1),
) -> Trace:
    """`group` has this rank's place among the ranks that share positions, and their number."""
    weights = {i for i, value in enumerate(inputs) if isinstance(value, StandIn)}
    if compat.differentiates_an_input(module):
        raise CannotCapture("it takes a gradient through code that ran before it")
    device = inputs[min(weights)].device
    fakes = [_fake(value, parts.get(at, 1)) for at, value in enumerate(inputs)]
    is_symbolic = bool(parts) or any(isinstance(value, torch.SymInt) for value in fakes)
    root, layout, inexact = _trace_joint(module, fakes, weights, device, is_symbolic)
    graph = root.graph
    describe_kernels(root)
    check_custom_backwards(graph)
    if in_rounds:
        route_in_rounds(graph)

    for index, node in enumerate(graph.find_nodes(op="placeholder")):
        node.meta["input"] = index
        if index in weights:
            node.meta["weight"] = index
    written = _written_inputs(graph, inputs)
    differentiable = [node.meta["tangent"] for node in graph.nodes if "tangent" in node.meta]
    graphs = partition(graph)
    if graphs.backward:
        inexact = {*inexact, *_custom_effects(graphs.backward, frozenset(differentiable))}
    # Scalar results are losses. Where there is one, the others are expected to get no gradient.
    ndims = {position: graphs.results[position].meta["val"].ndim for position in differentiable}
    absent = frozenset(position for position, ndim in ndims.items() if ndim and 0 in ndims.values())
    upstream = _upstream(graphs.forward, differentiable)
    captured = Captured(graphs, root, OPERATORS, is_compiled, absent)
    if group[1] > 1:
        _share(captured, graph, *group)
    graphs = captured.graphs
    mark_what_may_change(graphs, inputs, differentiable)
    return Trace(
        captured,
        layout,
        len(returned_by(graph)[0]),
        tuple(size_inputs(graphs.forward)),
        upstream,
        tuple(sorted(written)),
        frozenset(written | small_state(graphs.forward)),
        any(map(is_random, graphs.forward.nodes)),
        device,
        inexact,
        parts,
    )


def _share(captured: Captured, joint: fx.Graph, rank: int, ranks: int) -> None:
    try:
        with (
            compat.fake_mode(),
            compat.enable_python_dispatcher(),
            without_autocast(),
            torch.no_grad(),
        ):
            shared = share_positions(joint, rank, ranks, captured.likely_absent, OPERATORS)
    except Exception as error:  # the unsplit graph is right on every rank
        captured.unshared = f"{type(error).__name__}: {gist(str(error) or 'no message')}"
        warnings.warn(
            f"context_parallel cannot split a graph, so it runs whole: {captured.unshared}",
            stacklevel=1,
        )
        return
    if shared:
        captured.graphs, captured.ranks = partition(shared), ranks


def _trace_joint(
    module: fx.GraphModule,
    fakes: Sequence[Any],
    weights: Collection[int],
    device: torch.device,
    is_symbolic: bool,
) -> tuple[fx.GraphModule, OutputLayout, Any]:
    found: dict[str, Any] = {}

    def joint(*args: Any) -> tuple[list[Any], list[Tensor | None]]:
        labels = Labels(stack)
        state = _global_state(device)
        outputs = _Tracer(module, labels, device).run(*args)
        if _global_state(device) != state:
            torch.set_grad_enabled(state[0])
            raise CannotCapture("it leaves grad mode or autocast switched")
        found["layout"], results = lay_out(args, weights, outputs)
        gradients, found["inexact"] = trace_backward(args, results, labels)
        labels.switch("")
        return results, gradients

    with ExitStack() as stack:
        stack.enter_context(compat.fake_mode())
        # The user's hooks, or an enclosing checkpoint's, are for real tensors.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t))
        if is_symbolic:
            stack.enter_context(compat.enable_python_dispatcher())
        # Without a table, torch 2.14 turns each detach into an alias, which would be saved twice.
        root = compat.make_fx(joint, decomposition_table=_batch_norm_layouts())(*fakes)
    return root, found["layout"], found["inexact"]


def _batch_norm_layouts() -> dict[Any, Callable[..., Any]]:
    """Decompositions. A fake result keeps any strides of the input, and the CPU's kernel does not.

    A later `reshape` would be traced as a view that cannot be made.
    """

    def laid_out(op: Any, *args: Any, **kwargs: Any) -> Any:
        wide = [each for each in args if isinstance(each, Tensor) and each.ndim > 1]
        layout = compat.suggest_memory_format(wide[-1])
        if not wide[0].is_cpu or all(each.is_contiguous(memory_format=layout) for each in wide):
            return NotImplemented
        dense = (each.contiguous(memory_format=layout) for each in wide)
        return op(*dense, *args[len(wide) :], **kwargs)

    aten = torch.ops.aten
    packets = [aten.native_batch_norm, aten.native_batch_norm_backward]
    packets += [aten._native_batch_norm_legit, aten._native_batch_norm_legit_no_training]
    ops = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    return {op: partial(laid_out, op) for op in ops}


def _fake(value: Any, parts: int) -> Any:
    if isinstance(value, StandIn):
        with compat.fake_mode():
            fake = torch.empty(
                padded_shape(value.shape, 0, parts), dtype=value.dtype, device=value.device
            )
        return fake.requires_grad_(value.requires_grad)
    if not isinstance(value, Tensor):
        if not isinstance(value, (int, torch.SymInt)):
            raise CannotCapture(f"it takes a {type(value).__name__}")
        return value
    if hasattr(value, "__tensor_flatten__") or value.layout != torch.strided:
        raise CannotCapture(f"it takes a {type(value).__name__} that is not dense and plain")
    fake = compat.fake_like(value)
    with compat.fake_mode():
        # A leaf, so that backward stops here even if this is a view of another input.
        return fake.detach().requires_grad_(value.requires_grad)


def _global_state(device: torch.device) -> tuple[bool, bool]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled(device.type)


def trace_backward(
    inputs: Sequence[Any], results: list[Any], labels: Labels
) -> tuple[list[Tensor | None], Any]:
    def needs_grad(values: Sequence[Any]) -> dict[int, Tensor]:
        return {i: v for i, v in enumerate(values) if isinstance(v, Tensor) and v.requires_grad}

    sources, targets = needs_grad(inputs), needs_grad(results)
    if any(target.grad_fn is None for target in targets.values()):
        raise CannotCapture("it creates a tensor that needs a gradient")
    if not targets:
        return [None] * len(inputs), ()
    labels.switch("")
    tangents, reach = [], Reach(targets, labels.undo)
    for position, target in targets.items():
        tangents.append(torch.empty_like(target, memory_format=torch.contiguous_format))
        compat.newest_node().meta["tangent"] = position
    with without_autocast(), torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(
            list(targets.values()), list(sources.values()), tangents, allow_unused=True
        )
    if any(gradient is not None and gradient.is_sparse for gradient in gradients):
        raise CannotCapture("it has a sparse gradient")
    found = dict(zip(sources, map(reach.of_input, sources.values(), gradients), strict=True))
    return [found.get(position) for position in range(len(inputs))], reach.inexact()


def _written_inputs(joint: fx.Graph, inputs: Sequence[Any]) -> set[int]:
    """Refuses the uses of inputs' memory that only eager code gets right."""
    roots = memory_roots(joint)
    written = {
        root.meta["input"] for root in writers_of(joint.nodes, roots) if "input" in root.meta
    }
    if any(isinstance(inputs[index], StandIn) for index in written):
        raise CannotCapture("it writes to a weight")
    if any(inputs[index].requires_grad for index in written):
        raise CannotCapture("it writes to an input that needs a gradient")
    # Such an offset counts from the start of the storage, which for a weight is a pool's.
    views = joint.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default)
    if any("weight" in roots[view].meta for view in views if len(view.args) > 3):
        raise CannotCapture("it gives as_strided an offset into a weight's storage")
    return written


def _custom_effects(backward: fx.Graph, results: Results) -> set[tuple[Results, Results]]:
    """As `Reach.inexact`, for Functions that write to what they saved: pruning keeps writes."""
    roots = memory_roots(backward)
    custom = (node for node in backward.nodes if node.meta.get("is_custom"))
    writers = [n for n in custom if any("saved" in roots[each].meta for each in written_by(n))]
    if not writers or len(results) == 1:
        return set()
    sources, reaching = dependence(backward), dict[fx.Node, Results]()
    for node in backward.nodes:
        own = frozenset([node.meta["tangent"]] if "tangent" in node.meta else [])
        reaching[node] = own.union(*map(reaching.__getitem__, sources[node]))
    # A write that reads no gradient may belong to any result.
    alone = [frozenset([each]) for each in results]
    return {(each, results) for n in writers for each in ([reaching[n]] if reaching[n] else alone)}


def _upstream(forward: fx.Graph, differentiable: list[int]) -> dict[int, tuple[int, ...]]:
    results = returned_by(forward)
    sources = dependence(forward) if len(differentiable) > 1 else {}
    upstream: dict[int, tuple[int, ...]] = {}
    for position in sorted(differentiable, key=results.__getitem__):
        ancestors = reachable(sources.get(results[position], []), sources.__getitem__)
        upstream[position] = tuple(p for p in upstream if results[p] in ancestors)
    return upstream


class _Tracer(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, labels: Labels, device: torch.device) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._labels, self._device = labels, device

    def run_node(self, n: fx.Node) -> Any:
        if n.op in ("placeholder", "get_attr", "output"):
            return super().run_node(n)
        module, marks = module_path(n), n.meta.keys() & {"is_compiled"}
        self._labels.switch(module, marks)
        result = super().run_node(n)
        self._labels.follow_into_backward(
            result.arrived if isinstance(result, Routing) else result, module, marks
        )
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not run_checkpointed:
            return super().call_function(target, args, kwargs)

        def body(*inner: Any) -> Any:
            return _Tracer(args[0], self._labels, self._device).run(*inner)

        return trace_checkpointed(body, args[1:], self._device, compat.context_fn_of(args[0]))
