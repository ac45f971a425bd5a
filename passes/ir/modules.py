"""Which module of the model a trace, and each of its nodes, comes from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping

from torch import fx


def traced_module(forward: fx.Graph, names: Mapping[int, str]) -> str:
    """Nodes name their module from the traced one, and weights from the model's root.

    So each use of a weight votes for the traced module. A use within a module is the surer sign.
    """
    sure, unsure = Counter[str](), Counter[str]()
    for weight in (node for node in forward.find_nodes(op="placeholder") if "weight" in node.meta):
        holder = names[weight.meta["input"]].rpartition(".")[0]
        for module in (user.meta.get("module", "") for user in weight.users):
            if not module:
                unsure[holder] += 1
            elif f".{holder}".endswith(f".{module}"):
                sure[holder.removesuffix(module).rstrip(".")] += 1
    return max(sure + unsure, key=lambda name: (sure[name], unsure[name], -len(name)), default="")


def is_within(inner: str, outer: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")


def units_around(module: str, units: Container[str]) -> list[str]:
    """Those of `units` that are or contain a module, from the innermost out to the root."""
    return [name for name in modules_around(module) if name in units]


def modules_around(module: str) -> list[str]:
    """Itself first, and the root last."""
    parts = module.split(".") if module else []
    return [".".join(parts[:depth]) for depth in range(len(parts), -1, -1)]
