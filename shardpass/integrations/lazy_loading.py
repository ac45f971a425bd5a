"""Under the switch, transformers' `from_pretrained` leaves weights in their files for now.

It would give every rank a copy of each weight that it casts, fuses, quantizes or moves. These are
its private names, as of 5.27. Without them, it loads as it always does.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from shardpass.libraries.bitsandbytes import is_four_bit
from shardpass.sharding.unread import defer

#: The conversions that depend on their inputs alone, so that they can run later.
_PURE = ("Chunk", "Concatenate", "MergeModulelist", "SplitModulelist", "Transpose")


@dataclass
class _Job:
    """Loads one tensor of a file, which is mapped and so takes no memory."""

    mapped: Tensor
    device: torch.device
    dtype: torch.dtype

    def __call__(self) -> Tensor:
        return self.mapped.to(self.device, self.dtype)

    def hollow(self) -> Tensor:
        return torch.empty(self.mapped.shape, dtype=self.dtype, device="meta")

    @property
    def copies(self) -> bool:
        return (self.device, self.dtype) != (self.mapped.device, self.mapped.dtype)


def load_lazily(loading: Any, is_on: Callable[[], bool]) -> None:
    """`loading` is the module `transformers.core_model_loading`."""
    names = ("spawn_materialize", "WeightRenaming", "WeightConverter")
    if not all(hasattr(loading, name) for name in names):
        return
    stock = loading.spawn_materialize

    @wraps(stock)
    def spawn(pool: Any, tensor: Any, device: Any = None, dtype: Any = None, **more: Any) -> Any:
        is_in_a_file = hasattr(tensor, "get_shape")
        if not (is_on() and is_in_a_file) or more.get("sharding_op") is not None:
            return stock(pool, tensor, device, dtype, **more)
        mapped = tensor[...]
        return _Job(
            mapped, torch.empty(0, device=device or mapped.device).device, dtype or mapped.dtype
        )

    loading.spawn_materialize = spawn
    for kind in (loading.WeightRenaming, loading.WeightConverter):
        kind.convert = _deferring(kind.convert)


def _deferring(stock: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    @wraps(stock)
    def convert(mapping: Any, name: str, **context: Any) -> dict[str, Any]:
        by_pattern = {key: list(jobs) for key, jobs in mapping.collected_tensors.items()}
        jobs = [job for each in by_pattern.values() for job in each]
        if not jobs or not all(isinstance(job, _Job) for job in jobs):
            return stock(mapping, name, **context)

        def run(load: Callable[[_Job], Tensor] = _Job.__call__) -> dict[str, Any]:
            for key, each in by_pattern.items():
                mapping.collected_tensors[key] = [partial(load, job) for job in each]
            results = stock(mapping, name, **context)
            return {
                key: each[0] if isinstance(each, list) else each for key, each in results.items()
            }

        if not _can_wait(mapping, jobs, context):
            return {key: _without_codes(value, jobs) for key, value in run().items()}
        hollow, uncast = run(_Job.hollow), attrgetter("mapped")
        if not all(_is_matrix_parameter(context["model"], key, hollow[key]) for key in hollow):
            return run()
        return {
            key: defer(
                nn.Parameter(value, value.is_floating_point()),
                partial(lambda key: run(uncast if len(jobs) == 1 else _Job.__call__)[key], key),
                value.dtype,
                jobs[0].device,
            )
            for key, value in hollow.items()
        }

    return convert


def _can_wait(mapping: Any, jobs: list[_Job], context: dict[str, Any]) -> bool:
    """Other libraries' quantizers hand weights to kernels, whose use of them nobody would see."""
    operations, quantizer = getattr(mapping, "operations", ()), context.get("hf_quantizer")
    is_known = quantizer is None or type(quantizer).__name__.startswith("Bnb")
    is_pure = all(type(each).__name__ in _PURE for each in operations)
    is_plain = is_known and is_pure and mapping.quantization_operation is None
    return is_plain and (bool(operations) or jobs[0].copies)


def _is_matrix_parameter(model: nn.Module, name: str, value: Tensor) -> bool:
    try:
        return model.get_parameter(name) is not None and value.ndim > 1
    except AttributeError:
        return False


def _without_codes(value: Any, jobs: list[_Job]) -> Any:
    """A 4-bit weight keeps its scales, which every rank needs."""
    if not is_four_bit(value):
        return value
    stored = [job for job in jobs if (job.mapped.shape, job.dtype) == (value.shape, value.dtype)]
    # transformers transposes the weights of other layers first.
    is_linear = getattr(value.module, "source_cls", None) is nn.Linear
    if len(stored) == 1 and len(jobs) > 1:
        return defer(value, stored[0], value.dtype, value.device)
    if len(jobs) == 1 and is_linear:
        names = ("blocksize", "compress_statistics", "quant_type", "quant_storage")
        settings = {name: getattr(value, name) for name in names}
        quantize = partial(sys.modules["bitsandbytes"].functional.quantize_4bit, **settings)
        return defer(value, lambda: quantize(jobs[0]().contiguous())[0], value.dtype, value.device)
    return value
