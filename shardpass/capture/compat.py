"""Private names of Dynamo and of the tracer. `torch.compile` has no public form of them."""

from __future__ import annotations

import inspect
import logging
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from itertools import product
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config
from torch._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.source import LocalSource, NNModuleSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import ChainedSource, TracingContext
from torch._higher_order_ops import triton_kernel_wrap as triton_wrap
from torch._higher_order_ops.utils import registered_hop_fake_fns
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    get_proxy_mode,
    get_proxy_slot,
    make_fx,
    track_tensor_tree,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils.checkpoint import CheckpointFunction, SelectiveCheckpointContext, noop_context_fn

from shardpass.passes.compat import box_inputs, tree_leaves

__all__ = [
    "FakeTensor",
    "TorchDispatchMode",
    "TorchDynamoException",
    "enable_python_dispatcher",
    "make_fx",
    "suggest_memory_format",
    "tag_activation_checkpoint",
    "without_dispatch_modes",
]

#: Where Dynamo says why it gave up on code; it keeps no complete record elsewhere.
graph_break_log = logging.getLogger("torch._dynamo.symbolic_convert.__graph_breaks")
frame_log = logging.getLogger("torch._dynamo.convert_frame")
#: Advises on Dynamo's settings at each `item()`, which users of shardpass cannot act on.
advice_log = logging.getLogger("torch._dynamo.variables.tensor")

#: How Dynamo's graphs switch grad mode.
set_grad_enabled = torch._C._set_grad_enabled
#: How Dynamo's graphs launch a Triton kernel.
triton_kernel = triton_wrap.triton_kernel_wrapper_mutation
launch_triton_kernel = triton_wrap.triton_kernel_wrapper_mutation_dense

#: How the error begins that `forbid_address` leads to.
NO_ADDRESS = "Cannot access data pointer of Tensor"

# Enough for lengths, batch sizes, train and eval, with and without gradients, and decoding.
RECOMPILE_LIMIT = 24
_FLOAT32_KERNELS = list(product(("cuda", "mkldnn"), ("matmul", "conv")))


def dynamo_settings(fullgraph: bool, blocks: int = 0) -> AbstractContextManager[Any]:
    """Settings for the span of one call, so that the user's other compiled code keeps its own."""
    # Blocks that know their own index, as they do for a cache, are each traced apart.
    limit = max(config.recompile_limit, RECOMPILE_LIMIT + 6 * blocks)
    warn_once = {getattr(logging.Logger, n, None) for n in ("warning_once", "info_once")} - {None}
    settings = {
        # Dynamo skips these guards for speed, and would miss a hook that is added later.
        "skip_nnmodule_hook_guards": False,
        "skip_tensor_guards_with_matching_dict_tags": False,
        # A float that changes would otherwise become a tensor that the graph calls `item` on.
        "specialize_float": True,
        # What fails to trace runs eagerly, where a fault in the model raises as itself.
        "suppress_errors": not fullgraph,
        # transformers' checkpointed blocks have side effects, and log a warning once.
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
        "ignore_logging_functions": config.ignore_logging_functions | warn_once,
        "recompile_limit": limit,
        "accumulated_recompile_limit": config.accumulated_recompile_limit + limit,
        # Otherwise numpy's random numbers would come from torch's generator.
        "use_numpy_random_stream": True,
    }
    return config.patch(settings)


def compile_apart(function: Callable[..., Any], backend: Any, fullgraph: bool) -> Any:
    """`torch.compile`, without counting other models' recompiles where PyTorch allows that."""
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    extra: dict[str, Any] = {"isolate_recompiles": True} if can_isolate else {}
    return torch.compile(function, backend=backend, fullgraph=fullgraph, **extra)


def forget(codes: Iterable[CodeType]) -> None:
    """Drop what Dynamo has compiled for these frames.

    Its guards wait for the death of each class that they check, which keeps them alive for good.
    """
    guards = []
    for code in codes:
        guards += [entry.guard_manager for entry in _debug_get_cache_entry_list(code)]
        reset_code(code)
    for finalizer, waiting in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        owner = getattr(getattr(waiting.func, "func", None), "__self__", None)
        if isinstance(owner, CheckFunctionManager) and vars(owner).get("guard_manager") in guards:
            finalizer.detach()


def fake_mode() -> Any:
    """The mode that a backend traces in. It shares Dynamo's symbolic sizes and their guards."""
    return TracingContext.get().fake_mode


def fake_like(tensor: Tensor) -> Tensor:
    """An input of Dynamo's graph as a fake tensor, with the sizes that Dynamo made symbolic."""
    context = TracingContext.get().tensor_to_context.get(tensor)
    source = getattr(context, "tensor_source", None)
    return fake_mode().from_tensor(tensor, symbolic_context=context, source=source)


def is_argument(tensor: Tensor) -> bool:
    """Whether Dynamo found an input in a local variable, and not on a module or in a global."""
    source = getattr(TracingContext.get().tensor_to_context.get(tensor), "tensor_source", None)
    while isinstance(source, ChainedSource) and not isinstance(source, NNModuleSource):
        source = source.base
    return isinstance(source, LocalSource)


def float32_precisions() -> tuple[str, ...]:
    """What `set_float32_matmul_precision` was given, if it holds, and each backend's own."""
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # a backend has been set apart
        overall = ""
    return overall, *(torch._C._get_fp32_precision_getter(*key) for key in _FLOAT32_KERNELS)


def set_float32_precisions(precisions: Sequence[str]) -> None:
    if precisions[0]:
        torch.set_float32_matmul_precision(precisions[0])
    for key, precision in zip(_FLOAT32_KERNELS, precisions[1:], strict=True):
        if torch._C._get_fp32_precision_getter(*key) != precision:
            torch._C._set_fp32_precision_setter(*key, precision)


def forbid_address(wrapper: Tensor) -> None:
    """Native code that asks a tensor without memory for its address would get a null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(wrapper)


def forbid_addresses(mode: FakeTensorMode) -> None:
    """The same for all tensors of a fake mode."""
    mode._allow_unsafe_data_ptr_access = False


def take_memory_of(wrapper: Tensor, plain: Tensor) -> None:
    """With its layout and dtype. The wrapper keeps its class, and its place in autograd."""
    with torch._C._DisableTorchDispatch():
        Tensor.data.__set__(wrapper, plain)  # type: ignore[attr-defined]


def was_written(example: Tensor) -> bool:
    return example.is_inference() or example._version > 0


def newest_node() -> fx.Node:
    """Of the graph being traced."""
    mode: Any = get_proxy_mode()
    return next(iter(reversed(mode.tracer.graph.nodes)))


def traced_call(
    target: Callable[..., Any], args: Sequence[Any], make: Callable[[], Any], notes: dict[str, Any]
) -> Any:
    """Add a call of any function to the graph being traced. `make` gives its fake results."""
    tracer = get_proxy_mode().tracer  # type: ignore[union-attr]

    def proxy_of(value: Any) -> Any:
        if isinstance(value, Tensor):
            return get_proxy_slot(value, tracer).proxy
        return get_proxy_slot(value, tracer).force() if isinstance(value, torch.SymInt) else value

    proxy = tracer.create_proxy("call_function", target, tuple(map(proxy_of, args)), {})
    proxy.node.meta.update(notes)
    with disable_proxy_modes_tracing():
        results = make()
    return track_tensor_tree(results, proxy, constant=None, tracer=tracer)


def unknown_size(least: int) -> torch.SymInt:
    """A symbol for a size that depends on data, which no guard can look at."""
    sizes = fake_mode().shape_env
    with disable_proxy_modes_tracing(), sizes.ignore_fresh_unbacked_symbols():
        size = sizes.create_unbacked_symint()
        sizes._constrain_range_for_size(size.node.expr, min=least)
    return size


def boxed_module(attributes: Any, graph: fx.Graph, name: str) -> fx.GraphModule:
    box_inputs(graph)
    module = fx.GraphModule(attributes, graph, name)
    vars(module)["_is_impure"] = True  # so that `eliminate_dead_code` leaves its calls alone
    return module


def without_python_frame(target: Any) -> Any:
    """For one of ATen's operators, the native function that it calls, under a name for FX."""
    is_aten = type(target) is torch._ops.OpOverload and target.namespace == "aten"
    return _native_function(target) if is_aten else target


@cache  # of operators only, since any other target may hold on to a model's graphs
def _native_function(target: Any) -> Any:
    native = partial(target._op)
    vars(native).update(__name__=target.__name__.replace(".", "_"), __module__=__name__)
    return native


def untracked() -> AbstractContextManager[Any]:
    """Views made in here do not know their base, nor share its count of writes."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def ending_of(module: fx.GraphModule) -> tuple[CodeType, Any]:
    """In a backend: the code that Dynamo started on, and the graph break that it met, if any."""
    reason: Any = module.compile_subgraph_reason
    return TracingContext.get().traced_code[0], reason if reason.graph_break else None


def checkpoint_region() -> tuple[Any, bool]:
    """The non-reentrant checkpoint that takes saved tensors now, and whether it is recomputing.

    Only the closure of its hook leads to the object that forward and recompute share.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    pack = inspect.unwrap(hooks[0]) if hooks else None
    if not inspect.isfunction(pack) or pack.__module__ != "torch.utils.checkpoint":
        return None, False
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return cells["frame"].cell_contents, False


def context_fn_of(body: Any) -> Any:
    """The `context_fn` of a checkpoint, which Dynamo notes on the graph of its body."""
    return body.meta.get("_checkpoint_context_fn", noop_context_fn)


def selective_context(result: Any) -> Any:
    """What a selective checkpoint's policy is given. It has had the result since 2.13."""
    context = SelectiveCheckpointContext(is_recompute=False)
    context.op_output = result
    return context


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_custom_function(target: object) -> bool:
    """Whether this is how Dynamo's graph applies a user's `autograd.Function`."""
    return target is torch.ops.higher_order.autograd_function_apply


def differentiates_an_input(module: fx.GraphModule) -> bool:
    """As on 2.11, for the function that `vjp` returned before a graph break."""
    takes_gradients = (torch._functorch.eager_transforms._autograd_grad, torch.autograd.grad)
    calls = (node for node in module.graph.nodes if node.target in takes_gradients)
    targets = (each for call in calls for each in tree_leaves(call.args[1:2]))
    return any(isinstance(each, fx.Node) and each.op == "placeholder" for each in targets)


def higher_order_name(target: object) -> str:
    """For an operator that takes graphs or kernels, and so has no schema."""
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else ""


def fake_rule(op: Any) -> Any:
    """A higher-order operator's own, which PyTorch finds only for the plain fake mode."""
    is_apart = higher_order_name(op) and op not in registered_hop_fake_fns
    return op.python_key_table.get(FakeTensorMode) if is_apart else None


def triton_kernel_of(launch: Any) -> tuple[Any, dict[str, Any]]:
    """From the keywords of a `triton_kernel` node: the kernel, and its constant arguments."""
    table = triton_wrap.kernel_side_table
    constants = table.get_constant_args(launch["constant_args_idx"])
    return table.get_kernel(launch["kernel_idx"]), constants


def triton_ir(kernel: Any, arguments: dict[str, Any], descriptors: Any) -> str:
    return str(triton_wrap.generate_ttir(kernel, arguments, descriptors)[0])


def triton_writes(launch: Any, arguments: dict[str, Any]) -> list[str]:
    """The names of the arguments that a kernel may write to."""
    indices = launch["kernel_idx"], launch["constant_args_idx"]
    return triton_wrap.get_mutated_tensors(*indices, arguments, launch["tma_descriptor_metadata"])


def assert_on_device(condition: Tensor, message: str) -> None:
    """The host does not wait for the answer."""
    torch._assert_async(condition, message)


def current_autograd_node() -> Any:
    return torch._C._current_autograd_node()


def is_operator(target: object) -> bool:
    """Whether this is one of `torch.ops`, with or without its overload named."""
    return isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


@contextmanager
def around_compiles(begin: Callable[[Any], None], end: Callable[[Any], None]) -> Iterator[None]:
    """Dynamo calls these around each frame that it traces. Only this object can remove them."""
    handler = torch._dynamo.callback_handler
    handler.register_start_callback(begin)
    handler.register_end_callback(end)
    try:
        yield
    finally:
        handler.start_callbacks[:] = [each for each in handler.start_callbacks if each is not begin]
        handler.end_callbacks[:] = [each for each in handler.end_callbacks if each is not end]


def may_run_again() -> bool:
    """Whether the innermost custom Function is a reentrant checkpoint, or calls modules as one."""
    calls_modules = False
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is torch.autograd.Function.apply.__code__:
            return calls_modules or frame.f_locals["cls"] is CheckpointFunction
        calls_modules |= frame.f_code is torch.nn.Module._call_impl.__code__
    return False


@torch.compiler.assume_constant_result
def is_attribute(local: str, name: str) -> bool:
    """While Dynamo traces the caller: whether its variable was read from an attribute of this name.

    To look at the value would tie the trace to it.
    """
    variable = InstructionTranslator.current_tx().output.current_tx.symbolic_locals.get(local)
    return getattr(getattr(variable, "source", None), "member", None) == name


def call_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
