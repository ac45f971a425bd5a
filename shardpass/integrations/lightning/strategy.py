"""One strategy class that both `Trainer` and `Fabric` accept."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

from lightning.fabric.strategies import ParallelStrategy as FabricBase
from lightning.pytorch.strategies import ParallelStrategy as TrainerBase

from shardpass.checkpoint.initialize import Init
from shardpass.integrations import states
from shardpass.integrations.options import Options

from .fabric import ForFabric
from .hyperparameters import with_stand_ins
from .ranks import Ranks
from .trainer import ForTrainer


class _ByFramework:
    """A method that both frameworks call, each with arguments of its own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, strategy: Ranks | None, owner: type) -> Any:
        side = ForFabric if strategy is not None and strategy.serves_fabric else ForTrainer
        return getattr(side, self._name).__get__(strategy, owner)


class ShardpassStrategy(ForTrainer, ForFabric):  # type: ignore[misc]
    """Trains with `shard_compile`, in `Trainer(strategy=...)` or `Fabric(strategy=...)`.

    Args:
        init: gives values to a model on the meta device, as for `shardpass.materialize`.
        process_group_backend: by default the one for the accelerator's devices.
        options: those of `shard_compile`. `mesh` may also be a shape, (replicas, shards), and
            `ignore` a function that takes the model.
    """

    backward: Any = _ByFramework()
    batch_to_device: Any = _ByFramework()
    load_checkpoint: Any = _ByFramework()
    optimizer_step: Any = _ByFramework()
    save_checkpoint: Any = _ByFramework()
    teardown: Any = _ByFramework()
    tensor_init_context: Any = _ByFramework()

    def __init__(
        self,
        *,
        init: Init | None = None,
        process_group_backend: str | None = None,
        accelerator: Any = None,
        parallel_devices: Any = None,
        cluster_environment: Any = None,
        **options: Any,
    ) -> None:
        for base in (FabricBase, TrainerBase):
            base.__init__(self, accelerator, parallel_devices, cluster_environment)
        Ranks.__init__(self, Options(type(self).__name__, options), init, process_group_backend)
        self._modules = WeakValueDictionary()


def read_checkpoint(path: Any) -> dict[str, Any]:
    """All of a sharded checkpoint as unsharded tensors on the host, in any single process.

    Written with `torch.save`, it is a file for `load_from_checkpoint` or any other strategy.
    """
    return with_stand_ins(states.load_state(path, None))
