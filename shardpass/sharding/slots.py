"""Every place where a model holds a sharded parameter, so that something else can sit there."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardpass import compat
from shardpass.errors import ShardpassError
from shardpass.runtime.compat import locals_of
from shardpass.runtime.shards import Shard

from .parameters import slots_of

#: The attribute that leads from each sharded module to its `ShardedModel`.
STATE = "_shardpass"


class Slots:
    def __init__(self, root: nn.Module, shards: Iterable[Shard], ignored: list[Tensor]) -> None:
        self._root, self._shards, self._ignored = root, list(shards), ignored
        self._slots: list[tuple[Any, Any, Shard]] = []
        self.modules: list[nn.Module] = []
        #: Unsharded parameters that `gathered` has put in; they stay through `fill`.
        self.unsharded: dict[Shard, nn.Parameter] = {}
        #: What stands in for the parameters during a call.
        self.installed: dict[Shard, Tensor] | None = None
        #: What the last scan saw, unless it saw something that may change without a trace here.
        self._scanned: list[Any] = []
        self.scan()

    def scan(self, is_strict: bool = True) -> None:
        """Look again, since users move modules about: merged adapters, a new head, tied weights."""
        tables = self._contents() if self._scanned else []
        if tables and len(tables) == len(self._scanned) and all(map(is_, tables, self._scanned)):
            return
        is_plain = not self.unsharded
        known = {id(shard.param): shard for shard in self._shards}
        known |= {id(full): shard for shard, full in self.unsharded.items()}
        before = {(id(holder), key): shard for holder, key, shard in self._slots}
        ignored = {id(tensor) for tensor in self._ignored}
        slots = []
        modules = dict(self._root.named_modules())
        for name, module in modules.items():
            for holder, key in slots_of(module):
                value = holder[key]
                shard = known.get(id(value)) or self._adopt(value, before.get((id(holder), key)))
                is_plain &= type(holder) is not list
                is_plain &= bool(shard) or value is None or id(value) in ignored
                if shard:
                    slots.append((holder, key, shard))
                elif (
                    is_strict and id(value) not in ignored and self._is_stray(value, holder, module)
                ):
                    raise ShardpassError(
                        f"Parameter {f'{name}.{key}'.lstrip('.')!r} was added or replaced after "
                        "shard_compile, so its gradient would not be averaged. Finish building "
                        "the model first; to set values, use load_state_dict or shardpass.gathered."
                    )
        self._slots, self.modules = slots, list(modules.values())
        self._scanned = self._contents() if is_plain else []

    def _contents(self) -> list[Any]:
        """The modules' tables of children and of parameters, and all that they hold."""
        children = list(map(compat.child_table, self.modules))
        tables = [*children, *map(compat.parameter_table, self.modules)]
        return [*tables, *chain.from_iterable(table.values() for table in tables)]

    def fill(self, values: Mapping[Shard, Tensor] | None) -> None:
        """Put `values` in place of the parameters, or with `None` the parameters themselves."""
        for holder, key, shard in self._slots:
            if shard in self.unsharded:
                holder[key] = self.unsharded[shard]
            else:
                holder[key] = shard.param if values is None else values[shard]

    def install(self, values: dict[Shard, Tensor] | None) -> None:
        if values is not self.installed:
            self.installed = values
            self.fill(values)

    def refresh(self, is_strict: bool = True) -> None:
        """Notice changes to the module tree, and leave in place what is installed."""
        if self.installed:
            self.fill(None)
        try:
            self.scan(is_strict)
        finally:
            self.fill(self.installed)

    def rescan(self) -> None:
        """Before a call gets other stand-ins."""
        self.install(None)
        self.scan()
        self.check_materialized()

    def check_materialized(self) -> None:
        if not any(local.is_meta for local in locals_of(self._shards)):
            return
        self.refresh(is_strict=False)  # `load_state_dict(assign=True)` may have replaced them
        for shard in self._shards:
            if shard.local.is_meta:
                raise ShardpassError(
                    f"Parameter {shard.name!r} is still on the meta device. Give the model values "
                    "first, with shardpass.materialize(model) or shardpass.load(path, model)."
                )

    def is_gathered(self, module: nn.Module) -> bool:
        if len(self.unsharded) in (0, len(self._shards)):
            return bool(self.unsharded)
        return all(shard in self.unsharded for shard in self.shards_in(module))

    def shards_in(self, module: nn.Module) -> list[Shard]:
        tables = {id(compat.parameter_table(inner)) for inner in module.modules()}
        return list(dict.fromkeys(s for holder, _, s in self._slots if id(holder) in tables))

    @staticmethod
    def _adopt(value: Any, shard: Shard | None) -> Shard | None:
        """`load_state_dict(assign=True)` swaps in another DTensor with the same layout."""
        if shard is None or not (isinstance(value, DTensor) and isinstance(value, nn.Parameter)):
            return None
        old: Any = shard.param
        if (value.shape, value.placements) != (old.shape, old.placements):
            return None
        shard.param = value
        return shard

    @staticmethod
    def _is_stray(value: Any, holder: Any, module: nn.Module) -> bool:
        """A frozen tensor that the user put there works as it is; one that trains does not."""
        is_registered = holder is compat.parameter_table(module)
        return is_registered and value is not None and value.requires_grad
