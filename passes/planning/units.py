"""Choose shard units from the module tree, and give each weight one owner."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardpass.passes.ir.modules import is_within, modules_around, units_around
from shardpass.passes.ir.plan import Plan, Unit, UnitOptions, Weight

# Below this share of its largest sibling, a layer is not worth a collective of its own.
_NEGLIGIBLE_SHARE = 0.02
# What stays in the root is alive beside every block, so it must be this many times smaller.
_TIMES_SMALLER = 8


@dataclass(frozen=True)
class ModuleInfo:
    name: str
    #: The weights that the module holds itself. A tied weight appears under each holder.
    weights: tuple[Weight, ...] = ()
    is_container: bool = False
    #: The model lists the module's class in `_no_split_modules`.
    is_declared_block: bool = False


class UnitChoice(NamedTuple):
    options: UnitOptions
    reason: str
    #: Where the user has made one unit of several modules.
    bucket: str | None = None


class ModuleTree:
    """A model's modules, parents before children."""

    def __init__(self, modules: list[ModuleInfo]) -> None:
        self.modules = {module.name: module for module in modules}
        self.children: dict[str, list[str]] = {name: [] for name in self.modules}
        #: The number of elements in and below each module.
        self.size: Counter[str] = Counter()
        for module in modules:
            around = modules_around(module.name)
            self.size.update(dict.fromkeys(around, sum(w.numel for w in module.weights)))
            if module.name:
                self.children[around[1]].append(module.name)


def find_units(tree: ModuleTree, options: UnitOptions) -> dict[str, UnitChoice]:
    """With no policy: the repeated blocks, and the large layers around them."""
    blocks = dict(_blocks(tree, ""))
    typical = statistics.median(tree.size[b] for b in blocks) if blocks else tree.size[""] / 2
    large = {
        name: "large layer outside the blocks"
        for name, module in tree.modules.items()
        if name
        and sum(w.numel for w in module.weights) > typical / _TIMES_SMALLER
        and not units_around(name, blocks)
    }
    return {name: UnitChoice(options, reason) for name, reason in {**blocks, **large}.items()}


def _blocks(tree: ModuleTree, name: str) -> Iterator[tuple[str, str]]:
    children = [child for child in tree.children[name] if tree.size[child]]
    is_stack = tree.modules[name].is_container and len(children) > 1
    largest = max((tree.size[child] for child in children), default=0)
    for child in children:
        if tree.modules[child].is_declared_block and tree.size[child] < tree.size[""]:
            yield child, "listed in _no_split_modules"
            continue
        inner = list(_blocks(tree, child))
        if is_stack and not (inner and _is_stage(tree, child)):
            if tree.size[child] >= largest * _NEGLIGIBLE_SHARE:
                yield child, "one of a stack of layers"
        else:
            yield from inner


def _is_stage(tree: ModuleTree, name: str) -> bool:
    """Whether a member of a stack is so much of the model that its own layers should be units."""
    return tree.size[name] > tree.size[""] / 2


def make_plan(
    tree: ModuleTree, chosen: Mapping[str, UnitChoice], root_options: UnitOptions, world_size: int
) -> Plan:
    """Give each weight to the innermost chosen module that contains all its holders."""
    chosen = {"": UnitChoice(root_options, "what no other unit owns"), **chosen}
    holders: dict[Weight, list[str]] = defaultdict(list)
    for module in tree.modules.values():
        for weight in module.weights:
            holders[weight].append(module.name)

    owned: dict[str, list[Weight]] = defaultdict(list)
    for weight, names in holders.items():
        around = units_around(names[0], chosen)
        owner = next(unit for unit in around if all(is_within(name, unit) for name in names))
        owned[owner].append(replace(weight, is_tied=len(names) > 1))
    units = (
        Unit(name, tuple(owned[name]), *chosen[name][:2], bucket=chosen[name].bucket)
        for name in tree.modules
        if name in owned
    )
    return Plan(tuple(units), world_size)
