"""Every private name of Lightning's that the strategy relies on, as of Lightning 2.6."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

# No public function gives `self.log(sync_dist=True)` its reductions by name, "mean" on gloo too.
from lightning.fabric.strategies.launchers import _SubprocessScriptLauncher as _FabricLauncher
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.fabric.utilities.distributed import _sync_ddp_if_available as all_reduce
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher as _TrainerLauncher
from torch import nn

from shardpass.execution.entries import Entry

from .steps import no_sync

__all__ = ["StrategyHooks", "all_reduce", "is_redirection", "pass_for_method"]


class StrategyHooks(ABC):
    """What the connectors read and set on a strategy, under names that are not public."""

    _precision: Any
    _layer_sync: Any
    _launcher: Any
    _backward_sync_control: Any
    cluster_environment: Any
    parallel_devices: Any
    # The Trainer's connector sets `num_nodes`, and Fabric's sets this.
    _num_nodes = 1

    @property
    def num_nodes(self) -> int:
        return self._num_nodes

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        self._num_nodes = count

    @property
    def serves_fabric(self) -> bool:
        """Only Fabric's connector sets `precision`; the Trainer's sets `precision_plugin`."""
        return self._precision is not None

    @abstractmethod
    def set_world_ranks(self) -> None:
        """Tell the cluster environment this process's rank and the size of the world."""

    def with_synced_layers(self, module: nn.Module) -> None:
        """Carry out `Trainer(sync_batchnorm=True)`."""
        if self._layer_sync:
            self._layer_sync.apply(module)

    def _set_world_ranks(self) -> None:
        self.set_world_ranks()

    def _configure_launcher(self) -> None:
        self._backward_sync_control = _NoSync()
        environment, count = self.cluster_environment, len(self.parallel_devices)
        # One process needs none, and a notebook is refused if there is one.
        if count * self.num_nodes > 1 or environment.creates_processes_externally:
            launcher = _FabricLauncher if self.serves_fabric else _TrainerLauncher
            self._launcher = launcher(environment, count, self.num_nodes)


class _NoSync(_BackwardSyncControl):
    """The only way to take part in `fabric.no_backward_sync`."""

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[Any]:
        return no_sync(module) if enabled else nullcontext()


class _MethodEntry(Entry):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return MethodType

    @property
    def __func__(self) -> Any:
        return self.__wrapped__.__func__  # type: ignore[attr-defined]


def pass_for_method(entry: Entry) -> None:
    """Fabric's `mark_forward_method` refuses whatever is no instance of `MethodType`."""
    if type(entry) is Entry and isinstance(entry.__wrapped__, MethodType):
        entry.__class__ = _MethodEntry


def is_redirection(forward: Any) -> bool:
    """Whether Fabric has put this in a module's `forward`, to have another method called."""
    return getattr(forward, "__module__", None) == "lightning.fabric.wrappers"
