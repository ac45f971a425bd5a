"""The strategy as `Fabric` uses it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakValueDictionary

import torch
from lightning.fabric.strategies import ParallelStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from shardpass.checkpoint.folder import as_path
from shardpass.checkpoint.loading import load
from shardpass.checkpoint.names import listed
from shardpass.checkpoint.optimizers import with_dtypes
from shardpass.errors import ShardpassError
from shardpass.execution.entries import CALLS
from shardpass.execution.model import sharded_models_in
from shardpass.integrations import states
from shardpass.integrations.splitting import accepting_unsharded_tensors, load_optimizer
from shardpass.torch_patches.clip import clip_grad_norm_

from . import compat
from .ranks import Ranks, clip_by_value
from .steps import Spans
from .trainer import check_checkpoint_io

Filters = Mapping[str, Callable[[str, Any], bool]]


class Wrapper(nn.Module):
    """Fabric applies its precision to steps and marked methods only if a strategy wraps."""

    def __init__(self, module: nn.Module, spans: Spans) -> None:
        super().__init__()
        self.module, self._spans = module, spans
        self._models = sharded_models_in(module)

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Fabric redirects by swapping `forward` for one call, which is nothing to capture.
        if compat.is_redirection(self.module.forward):
            with self._spans.step(self._models):
                return self.module.forward(*args, **kwargs)
        return self.module(*args, **kwargs)


class ForFabric(Ranks, ParallelStrategy):
    _modules: WeakValueDictionary[int, nn.Module]

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[None]:
        return self._building(self.precision.module_init_context(), empty_init)

    def module_to_device(self, module: nn.Module) -> None:
        """Fabric asks for this before sharding, when the model need not fit on a device."""

    def setup_module(self, module: nn.Module) -> nn.Module:
        return self.setup_module_and_optimizers(module, [])[0]

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> tuple[nn.Module, list[Optimizer], Any]:
        check_checkpoint_io(self.checkpoint_io)
        self._shard(module, optimizers)
        self._materialize(module)
        self._modules[id(module)] = module
        for model in sharded_models_in(module):
            for entry in model.entries:
                if entry.module is module and entry.name not in CALLS:
                    compat.pass_for_method(entry)
        return Wrapper(module, self._spans), optimizers, scheduler

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        self.precision.unscale_gradients(optimizer)
        norm = clip_grad_norm_(self.precision.main_params(optimizer), max_norm, norm_type)
        if error_if_nonfinite and not norm.isfinite():
            raise ShardpassError(
                f"The gradients' norm is non-finite ({float(norm)}), so they cannot be clipped. "
                "Pass error_if_nonfinite=False to go on regardless."
            )
        return norm

    def clip_gradients_value(
        self, module: nn.Module, optimizer: Optimizer, clip_val: float
    ) -> None:
        self.precision.unscale_gradients(optimizer)
        clip_by_value(self.precision.main_params(optimizer), clip_val)

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return _unwrapped(module).state_dict()

    def load_module_state_dict(
        self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True
    ) -> None:
        with accepting_unsharded_tensors(module):
            _unwrapped(module).load_state_dict(state_dict, strict=strict)

    def save_checkpoint(
        self,
        path: Any,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: Filters | None = None,
    ) -> None:
        check_checkpoint_io(self.checkpoint_io, storage_options)
        modules = _modules_in(state)
        anchor = self._anchor(modules)
        if anchor is None:  # nothing is sharded yet
            ParallelStrategy.save_checkpoint(self, path, state, None, dict(filter or {}))
            return
        plain = {}
        for key, item in state.items():
            plain[key] = _unwrapped(item).state_dict() if _is_stateful(item) else item
            if isinstance(item, Optimizer):
                plain[key] = with_dtypes(item, plain[key])
            if filter and key in filter and isinstance(plain[key], dict):
                plain[key] = {k: value for k, value in plain[key].items() if filter[key](k, value)}
        params = states.named_parameters(modules)
        states.save_state(path, anchor, plain, next(iter(modules), None), params)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Whatever `weights_only` says, nothing in the checkpoint is run."""
        if isinstance(state, nn.Module | Optimizer):
            self._load_raw(path, _unwrapped(state), strict)
            return {}
        modules = _modules_in(state or {})
        params = states.named_parameters(modules)
        saved = states.load_state(path, self._anchor(modules), params, prefix="{key}.")
        if strict and (missing := [key for key in state or () if key not in saved]):
            raise ShardpassError(
                f"{path} lacks {listed(missing)}. Pass strict=False to load what it has."
            )
        for key, item in dict(state or {}).items():
            if key in saved and _is_stateful(item):
                self._restore(item, saved.pop(key), strict)
            elif key in saved:
                state[key] = saved.pop(key)
        return saved

    def _load_raw(self, path: Any, target: nn.Module | Optimizer, strict: bool) -> None:
        path = as_path(path)
        is_sharded = isinstance(target, nn.Module) and sharded_models_in(target)
        if is_sharded and (path.is_dir() or path.suffix == ".safetensors"):
            load(path, target, strict=strict)  # type: ignore[arg-type]
        else:
            self._restore(target, states.load_state(path, self._anchor({}), {}), strict)

    def _restore(self, item: Any, saved: Any, strict: bool) -> None:
        if isinstance(item, nn.Module):
            self.load_module_state_dict(item, saved, strict)
        elif isinstance(item, Optimizer):
            load_optimizer(item, saved)
        else:
            item.load_state_dict(saved)

    def _anchor(self, modules: Mapping[str, nn.Module]) -> nn.Module | None:
        """A sharded module, on whose connections the ranks agree about a checkpoint."""
        candidates = (*modules.values(), *self._modules.values())
        return next((module for module in candidates if sharded_models_in(module)), None)


def _unwrapped(item: Any) -> Any:
    return item.module if isinstance(item, Wrapper) else item


def _modules_in(state: Mapping[str, Any]) -> dict[str, nn.Module]:
    return {key: _unwrapped(item) for key, item in state.items() if isinstance(item, nn.Module)}


def _is_stateful(item: Any) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
