"""A backend that, like NCCL, takes only the device's tensors and works on the current stream.

gloo moves the bytes. Unlike NCCL's, a collective returns only when all ranks have issued it.
"""

from functools import partial

import torch
import torch.distributed as dist

from .device import device
from .kernels import NAME, Kernel, operators_of, register

#: With "nccl" in its name, shardpass coalesces collectives as it does on a GPU.
BACKEND = "simnccl"


def _for_the_host(boxed):
    """A group that gives the host's tensors to the same backend."""
    group = dist.ProcessGroup.unbox(boxed)
    twin = dist.ProcessGroup(group.rank(), group.size())
    backend = group._get_backend(torch.device(NAME))
    twin._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
    return twin.boxed()


def _run(name, op, *args, **kwargs):
    pairs = zip(op._schema.arguments, args, strict=False)
    results = op(
        *(_for_the_host(v) if a.name == "process_group" else v for a, v in pairs), **kwargs
    )
    work = results[-1] if isinstance(results, tuple) else results
    if name not in ("send", "recv_") and work is not None:
        dist.Work.unbox(work).wait()
    if name == "barrier":
        device.host_waits(name)
    return results


def install(library):
    def create(store, rank, size, timeout):
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    dist.Backend.register_backend(BACKEND, create, devices=[NAME])
    dist.Backend.default_device_backend_map[NAME] = BACKEND
    dist.Backend.backend_capability.get("fake", []).append(NAME)
    for name, op in operators_of("c10d"):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "PrivateUse1"):
            continue
        written = [] if name == "send" else [op._schema.arguments[0].name]
        register(library, op, Kernel(op, partial(_run, name, op), written))
