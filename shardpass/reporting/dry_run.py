"""A call on fake tensors: the real capture and passes, with no data and no collective."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from shardpass import compat
from shardpass.capture.breaks import Break
from shardpass.capture.compiler import Compiler
from shardpass.capture.planning import Planner
from shardpass.capture.record import CallRecord
from shardpass.capture.stand_in import Source, StandIn
from shardpass.execution.attachment import Uses
from shardpass.execution.entries import Entry, lifted
from shardpass.execution.model import ShardedModel
from shardpass.passes.errors import ShardpassError
from shardpass.runtime.residency import Residency
from shardpass.runtime.shards import Shard
from shardpass.sharding.tensor_parallel import as_module_sees

from .fake_mode import MostlyFakeMode
from .restoring import containers_of_inputs, restoring


class ModelRaised(ShardpassError):
    """The model's own code failed on the example inputs, with the error that is the cause."""


class _DryModel:
    """Plays the sharded model for stand-ins and graphs, and the runtime for the graphs' nodes."""

    def __init__(self, model: ShardedModel) -> None:
        self.plan, self.settings = model.plan, model.settings
        self.engine = model.engine
        # Nothing is compiled: there are no values to run kernels on.
        self.planner = Planner(model.planner.hardware, "eager", **model.planner.assumed)
        self.residency = Residency(model.engine, model.plan)
        self.compiler = Compiler(cast(ShardedModel, self), model.root)
        self.record = CallRecord()
        self._shards = model.engine.shards
        self.mode = MostlyFakeMode(model.engine.group.link.pool.device)

    @contextmanager
    def scope(self) -> Iterator[None]:
        yield

    def read(self, source: Source, in_use: Any) -> Tensor:
        self.planner.before_eager_read(cast(ShardedModel, self))
        self.record.note_eager_read(source.shard.name)
        return self._whole(source.shard)

    def write(self, *args: Any) -> None:
        """There are no values to carry over."""

    def graph_run(self, schedule: Any, shared: Iterable[str] = ()) -> _DryModel:
        return self

    def run(self, graph: Callable[[list[Any]], Any], args: list[Any]) -> Any:
        return graph([self, *args])

    def all_gather(self, unit: str, names: tuple[str, ...]) -> tuple[str, ...]:
        return names

    def wait(self, names: tuple[str, ...]) -> list[Tensor]:
        return [self._whole(self._shards[name]) for name in names]

    def free(self, names: tuple[str, ...]) -> None:
        """Fake tensors hold no memory."""

    keep = free

    def _whole(self, shard: Shard) -> Tensor:
        return self.mode.fake_of(torch.empty(shard.shape, dtype=shard.dtype, device="meta"))


def dry_run(
    model: ShardedModel, module: nn.Module, args: Any, kwargs: Mapping[str, Any] | None
) -> tuple[CallRecord, list[Break]]:
    args = () if args is None else tuple(args) if isinstance(args, (tuple, list)) else (args,)
    dry: Any = _DryModel(model)
    compiler, uses = dry.compiler, Uses()
    anchor = torch.empty(0, device=model.engine.group.link.pool.device)
    stand_ins = {
        shard: StandIn.make(
            torch.empty(shard.shape, dtype=shard.dtype, device="meta"),
            anchor,
            Source(dry, shard, uses, shard.version, is_dry=True),
        ).requires_grad_(shard.param.requires_grad)
        for shard in model.engine.shards.values()
    }
    model.refresh()
    inputs, stopped = (args, dict(kwargs or {})), []
    modules = model.slots.modules
    with lifted(model.entries, modules), restoring(modules, inputs, anchor.device):
        model.slots.fill({s: as_module_sees(s, stand_in) for s, stand_in in stand_ins.items()})
        try:
            with dry.mode as mode:
                inputs = compat.tree_map_only(Tensor, mode.copy_of, inputs)
                _copy_inside_objects(inputs, mode.copy_of)
                _make_state_fake(modules, mode.fake_of)
                compiler.call(Entry(dry, module, "_call_impl"), *inputs)
        except compat.NEEDS_VALUES as error:
            dry.record.has_stopped = True
            stopped = [Break(*_place_of(error), f"the trace ends here: {error} needs real values")]
        except ShardpassError:
            raise
        except Exception as error:
            raise ModelRaised(
                f"The model raised {type(error).__name__} on these example inputs: {error}. Pass "
                "what a real call takes, as explain(model, args=(x,), kwargs={...})."
            ) from error
        finally:
            model.refill()
    return dry.record, [*compiler.log.breaks.values(), *stopped]


def _place_of(error: Exception) -> tuple[str, int]:
    """The innermost line of the model's own code."""
    libraries = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if not f.filename.startswith(libraries)), frames[-1])
    return frame.filename, frame.lineno or 0


def _copy_inside_objects(inputs: Any, copy_of: Callable[[Tensor], Tensor]) -> None:
    """In place, since objects cannot be rebuilt as a tree can. `restoring` undoes it."""
    for leaf in compat.tree_leaves(inputs):
        for table in containers_of_inputs(leaf):
            if type(table) in (dict, list):
                for key, value in list(table.items() if type(table) is dict else enumerate(table)):
                    if isinstance(value, Tensor):
                        table[key] = copy_of(value)


def _make_state_fake(modules: Sequence[nn.Module], to_fake: Callable[[Tensor], Tensor]) -> None:
    for module in modules:
        for name, value in (*module.named_buffers(recurse=False), *vars(module).items()):
            if type(value) is Tensor:
                setattr(module, name, to_fake(value))
        table = compat.parameter_table(module)
        for name, param in table.items():
            if type(param) is nn.Parameter and param.is_meta:  # an ignored one
                table[name] = to_fake(param)
