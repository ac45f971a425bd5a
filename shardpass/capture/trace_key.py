"""A digest of all that a joint trace depends on. Where that cannot be known, there is none."""

from __future__ import annotations

import hashlib
import inspect
import math
import operator
import os
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor, fx, nn

import shardpass.passes
from shardpass.stand_in import StandIn

from . import compat
from .checkpointing import run_checkpointed
from .labels import module_path
from .trace_format import PLAIN_FUNCTIONS, Encoder, NotCacheable
from .trace_symbols import assumptions

# Other devices come with extensions, whose rules for autograd and shapes the key cannot see.
_DEVICE_TYPES = ("cpu", "meta", "cuda", "xpu")
_INPUT_TYPES = (StandIn, Tensor, nn.Parameter, compat.FakeTensor, torch.SymInt, int, bool)
_PYTHON_NAMESPACES = (torch.functional, nn.functional)
_NATIVE_METHODS = (MethodDescriptorType, WrapperDescriptorType)
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# Operators read switches from variables such as TORCH_LINEAR_FLATTEN_3D.
_VARIABLE_PREFIXES = ("TORCH_", "PYTORCH_")
_IDLE_VARIABLE_PREFIXES = ("TORCH_LOGS", "TORCH_TRACE", "TORCH_NCCL_", "TORCH_HOME")


def _source_digest() -> str:
    """Empty where the package was installed without its source."""
    folders = Path(__file__).parents[1], Path(shardpass.passes.__file__).parent
    digest = hashlib.sha256()
    try:
        for path in (path for folder in folders for path in sorted(folder.rglob("*.py"))):
            digest.update(path.read_bytes())
    except OSError:
        return ""
    return digest.hexdigest() if Path(__file__).is_file() and __file__.endswith(".py") else ""


# Read at import: by the first call, an upgrade may have replaced the files under this process.
_SOURCE_DIGEST = _source_digest()


def key_of(module: fx.GraphModule, inputs: Sequence[Any], fakes: Sequence[Any]) -> str:
    if not _SOURCE_DIGEST:
        raise NotCacheable("shardpass's source cannot be read")
    if compat.is_dispatch_customized():
        raise NotCacheable("a mode, a transform or a kernel changes what operators do")
    _check_torch_is_unpatched()
    parts = [_versions(), _inputs(inputs, fakes), assumptions(), _graph(module), settings(fakes)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def check_devices(graph: fx.Graph, fakes: Sequence[Any]) -> None:
    """The key knows only the devices that the inputs are on."""
    if not set(_devices([node.meta.get("val") for node in graph.nodes])) <= set(_devices(fakes)):
        raise NotCacheable("it moves data to a device that none of its inputs is on")


def _devices(values: Sequence[Any]) -> list[torch.device]:
    devices = {value.device for value in values if isinstance(value, Tensor)}
    return sorted(devices | {torch.device("cpu")}, key=str)


def _versions() -> list[Any]:
    version = torch.version
    builds = (torch.__version__, version.git_version, version.cuda, version.hip)
    return [_SOURCE_DIGEST, sys.version, torch.__config__.show(), *builds]


def _inputs(inputs: Sequence[Any], fakes: Sequence[Any]) -> list[Any]:
    encoder = Encoder()
    described = []
    for value, fake in zip(inputs, fakes, strict=True):
        if type(value) not in _INPUT_TYPES:
            raise NotCacheable(f"it takes a {type(value).__name__}")
        flags = (fake.requires_grad, fake.is_inference()) if isinstance(fake, Tensor) else ()
        described.append((isinstance(value, StandIn), encoder.value(fake), flags))
    return described


def _graph(module: fx.GraphModule) -> list[Any]:
    encoder = Encoder()
    return [
        (node.op, _target(module, node), encoder.call(node), module_path(node))
        for node in module.graph.nodes
    ]


def _target(module: fx.GraphModule, node: fx.Node) -> Any:
    target: Any = node.target
    if node.op in ("placeholder", "output"):
        return None
    if node.op == "call_function":
        return _function_name(target)
    if node.op == "call_method" and hasattr(Tensor, target):
        return target
    # A tensor that the graph holds is the user's own object, whose values may yet change.
    if node.op == "get_attr" and isinstance(inner := getattr(module, target), fx.GraphModule):
        return _graph(inner)
    raise NotCacheable(f"it uses {target}")


def _function_name(function: Any) -> str:
    if compat.is_operator(function) and str(function).startswith(("aten.", "prims.")):
        return str(function)
    if id(function) in _known_functions():
        return _known_functions()[id(function)][0]
    if inspect.isfunction(function) and _is_torchs(function):
        name = function.__name__
        for namespace in _PYTHON_NAMESPACES:
            if getattr(namespace, name, None) is function:
                return f"{namespace.__name__}.{name}"
    raise NotCacheable(f"it calls {getattr(function, '__name__', function)}")


@cache
def _known_functions() -> dict[int, tuple[str, Any]]:
    """Functions that a name and the versions define, by identity."""
    named = {"getattr": getattr, "Size": torch.Size, "checkpoint": run_checkpointed}
    named |= compat.bookkeeping_functions() | PLAIN_FUNCTIONS
    namespaces = compat.builtin_namespaces() | {"operator": operator, "math": math}
    for prefix, namespace in namespaces.items():
        members = inspect.getmembers(namespace, inspect.isbuiltin)
        named |= {f"{prefix}.{name}": member for name, member in members}
    return {id(function): (name, function) for name, function in named.items()}


def _check_torch_is_unpatched() -> None:
    """PyTorch's functions call each other by name, so a patch reaches beyond what a graph names."""
    builtins = compat.builtin_namespaces().values()
    members = [(name, vars(torch).get(name)) for namespace in builtins for name in dir(namespace)]
    for namespace in (*_PYTHON_NAMESPACES, Tensor, *builtins):
        members += getattr(namespace, "__dict__", {}).items()
    for name, member in members:
        if callable(member) and not _is_torchs(member):
            raise NotCacheable(f"PyTorch's {name} has been replaced")


def _is_torchs(member: Any) -> bool:
    if inspect.isfunction(member):  # unlike its module's name, `wraps` does not copy its file's
        return member.__code__.co_filename.startswith(_TORCH_FOLDER)
    is_native = inspect.isbuiltin(member) or compat.is_operator(member)
    is_annotation = inspect.isclass(member) or type(member).__module__ in ("typing", "types")
    return is_native or is_annotation or isinstance(member, _NATIVE_METHODS)


def settings(fakes: Sequence[Any]) -> str:
    """The global state that tracing reads."""
    devices = _devices(fakes)
    kinds = sorted({device.type for device in devices} - {"meta"})
    einsum = torch.backends.opt_einsum
    variables = [
        (name, value)
        for name, value in sorted(os.environ.items())
        if name.startswith(_VARIABLE_PREFIXES) and not name.startswith(_IDLE_VARIABLE_PREFIXES)
    ]
    state = [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds],
        torch.is_autocast_cache_enabled(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_num_threads(),  # picks the kind of a convolution, and so its result's strides
        torch.backends.mha.get_fastpath_enabled(),
        getattr(einsum.get_opt_einsum(), "__version__", None),
        (einsum.enabled, einsum.strategy),
        compat.private_settings(),
        variables,
        list(map(_device, devices)),
    ]
    return repr(state)


def _device(device: torch.device) -> Any:
    """Which attention kernel an accelerator gets depends on its model."""
    if device.type not in _DEVICE_TYPES:
        raise NotCacheable(f"it runs on {device.type}")
    if device.type in ("cpu", "meta"):
        return None
    vendor = torch.get_device_module(device)
    model = vendor.get_device_name(device), vendor.get_device_capability(device)
    return model, vendor.current_device(), torch.backends.cudnn.version()
