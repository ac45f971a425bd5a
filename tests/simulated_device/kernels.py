"""The device's operators: each runs the CPU's kernel on the same bytes, and notes its accesses."""

from contextlib import contextmanager, nullcontext
from functools import cache, partial
from numbers import Number

import torch
from torch._C import DispatchKey, DispatchKeySet

from .device import bytes_of, device

NAME = "sim"
aten = torch.ops.aten
_CPU = DispatchKeySet(DispatchKey.CPU)
#: These only change what a tensor points at, for which the CPU's kernels serve any device.
_METADATA = {"set_", "resize_", "is_set_to"}
#: CUDA has kernels for these, where the generic ones would fail or synchronize.
_ALSO = {"convolution", "convolution_backward", "_grouped_mm"}
_INDEXING = {"index", "_index_put_impl_"}
#: The driver stages a copy from pageable memory of up to this size without waiting.
_STAGED_BYTES = 2**16


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def each(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)(each(function, item) for item in value)
    return function(value)


@cache
def default_generator():
    return torch.Generator(NAME)


def on_host(tensor):
    memory = device.memory_of(tensor) if is_on_device(tensor) else None
    if memory is None:
        return tensor if tensor.is_cpu else torch.empty(tensor.shape, dtype=tensor.dtype)
    return torch.empty(0, dtype=tensor.dtype).set_(memory.storage, *_geometry(tensor))


def _geometry(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _place(tensor, like, work):
    """Give a tensor new memory, with the layout of one on the host, and its values after `work`."""
    storage = torch.UntypedStorage(like.untyped_storage().nbytes(), device=NAME)
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *_geometry(like))
    if work and like.numel():
        bytes_of(device.memory_of(tensor).storage).copy_(bytes_of(like.untyped_storage()))
        device.access(work, tensor, writes=True)
    return tensor


@contextmanager
def _drawing_from(generator):
    """The CPU's kernels draw the device's numbers, and the CPU's own generator stays as it was."""
    if generator.device.type != NAME:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(generator.get_state())
        yield
        generator.set_state(torch.get_rng_state())


class Kernel:
    def __init__(self, op, compute=None, written=()):
        self.op, self.compute, self.name = op, compute or op, op.overloadpacket.__name__
        if self.name == "remainder":  # a number arrives unwrapped, and only other overloads take it
            self.compute = op.overloadpacket
        arguments = op._schema.arguments
        self.names = [argument.name for argument in arguments]
        self.written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        self.written.update(written)
        self.tags = set(op.tags)
        # A number that stands for a tensor arrives as a number, which few operators take back.
        self.needs_tensor = {a.name for a in arguments if str(a.type) == "Tensor"}
        if torch._C._should_allow_numbers_as_tensors(self.name):
            self.needs_tensor.clear()

    def __call__(self, *args, **kwargs):
        work, views = device.issue(self.name), []

        def lower(name, value):
            if name in self.needs_tensor and isinstance(value, Number):
                return torch.tensor(value, dtype=torch.result_type(*args[:2]))
            if isinstance(value, torch.device):
                return torch.device("cpu")
            if isinstance(value, torch.Generator):
                generators.append(value)
                return None
            if is_on_device(value):
                device.access(work, value, name in self.written)
                views.append((value, on_host(value), name in self.written))
                return views[-1][1]
            if isinstance(value, torch.Tensor) and value.ndim and name != "indices":
                raise RuntimeError(f"Expected all tensors to be on the same device, in {self.op}")
            return value

        def lift(result):
            if not isinstance(result, torch.Tensor):
                return result
            for tensor, view, _ in views:
                if view is result:
                    return tensor
            made = torch._C._acc.create_empty_tensor((0,), result.dtype)
            return _place(made, result, None if self.name.startswith("empty") else work)

        generators = [default_generator()]
        lowered = [each(partial(lower, n), v) for n, v in zip(self.names, args, strict=False)]
        named = {name: each(partial(lower, name), value) for name, value in kwargs.items()}
        if self._synchronizes(args) and not kwargs.get("output_size"):
            device.host_waits(self.name, device.order.record(work.stream))
        is_random = torch.Tag.nondeterministic_seeded in self.tags
        with _drawing_from(generators[-1]) if is_random else nullcontext():
            results = self.compute(*lowered, **named)
        for tensor, view, is_written in views:
            if is_written and view.shape != tensor.shape:  # an `out` that was resized
                _place(tensor, view, work)
        return each(lift, results)

    def _synchronizes(self, args):
        if self.name in _INDEXING:
            indices = [index for index in args[1] if index is not None]
            return any(index.dtype == torch.bool or index.is_cpu for index in indices)
        return bool(self.tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})


def _copy(target, source, non_blocking=False):
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    if not target.numel():
        return target
    work = device.issue("copy_")
    for tensor, writes in ((source, False), (target, True)):
        if is_on_device(tensor):
            device.access(work, tensor, writes)
    copy = partial(on_host(target).copy_, on_host(source))
    host = next((tensor for tensor in (target, source) if tensor.is_cpu), None)
    if host is None:
        copy()
        return target
    # Any other layout goes through a temporary in pageable memory.
    is_dense = host.is_contiguous() or (
        host.stride() == (source if host is target else target).stride()
        and torch._prims_common.is_non_overlapping_and_dense_or_false(host)
    )
    is_pinned, cause = bool(device.memory_of(host)), f"a copy to {target.device.type}"
    if is_pinned and is_dense:
        device.transfer(work, host, host is target, copy)
    if not non_blocking or (host is target and not (is_pinned and is_dense)):
        device.host_waits(cause, device.order.record(work.stream))
    elif not (is_pinned and is_dense) and host.nbytes > _STAGED_BYTES:
        device.count_synchronization(f"{cause} from pageable memory")  # but nothing is promised
    if not (is_pinned and is_dense):
        copy()
    return target


def _histogram(values, *args):
    """CUDA's takes integers too."""
    return values.double().histc(*args).to(values.dtype)


def _record_stream(tensor, stream):
    device.answer("record_stream", tensor.untyped_storage().data_ptr(), stream.stream_id)


def _can_share_an_object(tensor, other):
    """As `host_tensor.data = device_tensor` does, which PyTorch allows only for its own devices."""
    return all(t.layout == torch.strided and not t.is_meta for t in (tensor, other))


@torch.compiler.disable
def _unseen(kernel, *args, **kwargs):
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        return kernel(*args, **kwargs)


def register(library, op, kernel, key="PrivateUse1"):
    """As a kernel in C++, it is hidden from Dynamo and from function modes."""
    library.impl(op, partial(_unseen, kernel), key, allow_override=True)


def operators_of(namespace):
    for full_name in torch._C._dispatch_get_all_op_names():
        if full_name.startswith(f"{namespace}::"):
            name, _, overload = full_name.partition("::")[2].partition(".")
            has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
            if (has_kernel("CPU") or name in _ALSO) and not has_kernel("CompositeImplicitAutograd"):
                packet = getattr(getattr(torch.ops, namespace), name)
                yield name, getattr(packet, overload or "default")


def install(library):
    for name, op in operators_of("aten"):
        is_free = op.is_view or name in _METADATA
        register(library, op, partial(op.redispatch, _CPU) if is_free else Kernel(op))
    register(library, "copy_", _copy)
    register(library, "histc", Kernel(aten.histc.default, _histogram))
    register(library, "record_stream", _record_stream)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        register(library, "_has_compatible_shallow_copy_type", _can_share_an_object, key)
