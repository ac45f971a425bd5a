"""Runs one script of `upstream` on one rank, and notes its losses and its gradients' norms."""

from __future__ import annotations

import json
import os
import random
import runpy
import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from huggingface_hub import constants as hub
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

LOG: dict[str, Any] = {"losses": [], "norms": [], "is_sharded": False}
_GROUPS: list[Any] = []


def around(owner: Any, name: str, method: Callable[..., Any]) -> None:
    """`method` is given the function that it replaces, and then the arguments."""
    stock = getattr(owner, name)
    setattr(owner, name, wraps(stock)(lambda *args, **kwargs: method(stock, *args, **kwargs)))


def note_loss(backward: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    if not loss.ndim:
        LOG["losses"].append(loss.item())
    backward(loss, *args, **kwargs)


def note_norm(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    grads = [param.grad for param in params if param.grad is not None]
    unsharded = [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]
    LOG["norms"].append(torch.cat([grad.flatten() for grad in unsharded]).norm().item())
    LOG["is_sharded"] = all(type(param).__name__ == "ShardTensor" for param in params)


def keep_group(destroy: Any, *args: Any) -> None:
    """DDP sometimes hangs if it holds the last reference to a gloo group when it is freed."""
    _GROUPS.append(dist.group.WORLD)
    destroy(*args)


def without_downloaded_metrics() -> None:
    """`evaluate` fetches each metric's code from the Hub. The scripts only print them."""
    metric = SimpleNamespace(
        add_batch=lambda **_: None, compute=lambda **_: {"accuracy": 0, "f1": 0}
    )
    module = sys.modules["evaluate"] = ModuleType("evaluate")
    vars(module).update(load=lambda *_, **__: metric, __spec__=ModuleSpec("evaluate", None))


def with_cpus_for_gpus(moves_by_number: bool) -> None:
    """PyTorch's examples count the GPUs, and name each by its number."""

    def if_counting(answer: Any) -> Callable[..., Any]:
        return lambda stock: answer if _caller() == "verify_min_gpu_count" else stock()

    def to(stock: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        return self if args and type(args[0]) is int else stock(self, *args, **kwargs)

    def to_empty(stock: Any, model: torch.nn.Module, **kwargs: Any) -> None:
        """The example for FSDP2 leaves its blocks without values, and so may train on NaN."""
        for module in stock(model, **kwargs).modules():
            getattr(module, "reset_parameters", lambda: None)()

    def without(name: str) -> Callable[..., Any]:
        return lambda stock, *args, **kwargs: stock(*args, **kwargs | {name: None})

    around(torch.accelerator, "is_available", if_counting(True))
    around(torch.accelerator, "device_count", if_counting(2))
    around(torch.accelerator, "set_device_index", lambda stock, index: None)
    around(dist, "get_default_backend_for_device", lambda stock, device: "gloo")
    around(dist, "init_process_group", without("device_id"))
    around(torch.nn.parallel.DistributedDataParallel, "__init__", without("device_ids"))
    around(torch.nn.Module, "to_empty", to_empty)
    for kind in (torch.nn.Module, torch.Tensor) if moves_by_number else ():
        around(kind, "to", to)


def _caller() -> str:
    return sys._getframe(3).f_code.co_name


def main() -> None:
    script, log = Path(sys.argv[1]), Path(f"rank{os.environ['RANK']}.json").resolve()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    # A launcher may have imported it before the variables were set, and some scripts upload.
    hub.HF_HUB_OFFLINE = hub.HF_HUB_DISABLE_TELEMETRY = True
    without_downloaded_metrics()
    if "verify_min_gpu_count" in (text := script.read_text()):
        with_cpus_for_gpus(moves_by_number=".to(rank)" in text)
    around(torch.Tensor, "backward", note_loss)
    around(dist, "destroy_process_group", keep_group)
    register_optimizer_step_pre_hook(note_norm)
    sys.argv, sys.path[0] = sys.argv[1:], str(script.parent)
    runpy.run_path(str(script), run_name="__main__")
    log.write_text(json.dumps(LOG))


if __name__ == "__main__":
    main()
