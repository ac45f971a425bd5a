"""Smaller units for a tight budget: each large layer of a unit travels by itself.

This changes only the graphs. To the runtime a part is some weights of the unit that it came from,
so ranks that split and ranks that do not still meet in the same collectives.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from shardpass.passes.ir.plan import Plan, Unit, Weight

# Smaller layers, such as norms, would each cost a collective and save next to nothing.
_SMALLEST_SHARE = 1 / 32


def split_units(plan: Plan) -> Plan:
    # A tied weight belongs to another unit than the rest of its layer, and parts need unique names.
    owners = Counter(name for unit in plan.units for name in _layers(unit))
    taken = {*plan.by_name, *(name for name, count in owners.items() if count > 1)}
    return replace(plan, units=tuple(part for unit in plan.units for part in _parts(unit, taken)))


def _layers(unit: Unit) -> dict[str, list[Weight]]:
    layers: dict[str, list[Weight]] = defaultdict(list)
    for weight in unit.weights:
        layers[weight.name.rpartition(".")[0]].append(weight)
    return layers


def _parts(unit: Unit, taken: set[str]) -> Iterator[Unit]:
    """The unit comes first, even with no weights left: it is what recomputes."""
    large = {
        name: tuple(weights)
        for name, weights in _layers(unit).items()
        if name not in taken
        and sum(weight.nbytes for weight in weights) >= unit.nbytes * _SMALLEST_SHARE
    }
    if len(large) < 2:
        yield unit
        return
    moved = {weight for weights in large.values() for weight in weights}
    yield replace(unit, weights=tuple(w for w in unit.weights if w not in moved))
    reason = "split off to fit the budget"
    for name, weights in large.items():
        yield replace(unit, name=name, weights=weights, reason=reason, part_of=unit.name)
