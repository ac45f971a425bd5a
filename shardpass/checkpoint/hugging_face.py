"""What transformers' `from_pretrained` does to the keys and tensors of a file.

A file may lack the base model's prefix, use older names, or hold apart what the model has fused,
such as experts. The library's own table of renamings and conversions says which.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from . import compat
from .conversions import converted
from .names import plain_name
from .stored import StoredTensor

# PEFT wraps each layer that it adapts, and keeps a second copy of each that it trains in full.
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


class Pretrained:
    """The transformers models within a model, each of which knows its tensors by its own keys."""

    def __init__(self, model: nn.Module) -> None:
        kind = getattr(sys.modules.get("transformers"), "PreTrainedModel", ())
        self._models: dict[str, Any] = {
            plain_name(f"{name}.").lstrip("."): module
            for name, module in model.named_modules()
            if isinstance(module, kind)
        }
        base = getattr(model, "get_base_model", lambda: model)()
        #: Where the model itself is one, perhaps under PEFT.
        self._prefix = next((at for at, each in self._models.items() if each is base), None)

    def _keys_of(self, name: str) -> list[tuple[Any, str]]:
        return [
            (model, _PEFT_WRAPPERS.sub("", name.removeprefix(prefix)))
            for prefix, model in self._models.items()
            if name.startswith(prefix)
        ]

    def tie_tables(self, name: str) -> list[tuple[dict[str, str], str]]:
        """The tables in which the library lists this weight as tied to another, and its keys."""
        tables = ((getattr(m, "all_tied_weights_keys", {}), key) for m, key in self._keys_of(name))
        return [(table, key) for table, key in tables if key in table]

    def may_be_missing(self, name: str) -> bool:
        return any(compat.may_be_missing(model, key) for model, key in self._keys_of(name))

    def keeps_in_float32(self, name: str, tensor: Tensor) -> bool:
        return any(compat.keeps_in_float32(m, key, tensor.dtype) for m, key in self._keys_of(name))

    def under_model_keys(
        self, entries: Mapping[str, Any], saved: Mapping[str, Any], is_pretrained: bool
    ) -> dict[str, Any]:
        """`saved` with the keys of `entries` wherever they can be had.

        Unless `save_pretrained` has written it, a tensor that fits its key needs no conversion.
        """
        if self._prefix is None:
            return dict(saved)
        names: dict[str, list[str]] = {}
        for name in entries:
            key = _PEFT_WRAPPERS.sub("", name.removeprefix(self._prefix))
            names.setdefault(key, []).append(name)
        own = {key: entries[each[0]] for key, each in names.items()}
        wrapped = {key: v for key, v in saved.items() if key in entries and key not in own}
        rest = {key: stored for key, stored in saved.items() if key not in wrapped}
        found = _converted(self._models[self._prefix], own, rest, is_pretrained)
        # A tied weight that the file leaves out has the values of the one that it is tied to.
        by_tensor: dict[int, Any] = {}
        for key in sorted(
            own.keys() & found, key=lambda k: (bool(self.tie_tables(names[k][0])), k)
        ):
            by_tensor.setdefault(id(own[key]), found[key])
        for key, value in own.items():
            if isinstance(value, Tensor) and id(value) in by_tensor:
                found.setdefault(key, by_tensor[id(value)])
        return {name: v for key, v in found.items() for name in names.get(key, [key])} | wrapped


def _converted(
    model: Any, entries: Mapping[str, Any], saved: Mapping[str, Any], is_pretrained: bool
) -> dict[str, Any]:
    def with_prefix(key: str) -> str:
        prefix = f"{model.base_model_prefix}."
        spellings = (key.removeprefix(prefix), prefix + key)
        return next((each for each in spellings if each != key and each in entries), key)

    def fits(key: str, stored: Any) -> bool:
        ours, theirs = (getattr(each, "shape", None) for each in (entries.get(key), stored))
        return key in entries and ours == theirs

    table = compat.ConversionTable(model)
    found: dict[str, Any] = {}
    groups: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(saved, key=_naturally):
        stored = saved[key]
        if not is_pretrained and fits(name := key if key in entries else with_prefix(key), stored):
            found[name] = stored
            continue
        name, pattern = table.rename(key)
        if (name := with_prefix(name)) not in entries and key in entries:
            name, pattern = with_prefix(key), None
        if pattern is None:
            found.setdefault(name, stored)
        elif name in entries and isinstance(stored, StoredTensor):
            groups.setdefault(name, []).append((key, pattern))
        else:
            found[key] = stored
    for name, group in groups.items():
        sources = [saved[key] for key, _ in group]
        found |= converted(partial(table.convert, name, group), sources, entries[name].dtype)
    return found


def _naturally(key: str) -> list[tuple[int, int, str]]:
    """Experts are stacked in this order, so 10 must come after 9."""
    return [(0, int(p), "") if p.isdecimal() else (1, 0, p) for p in key.split(".")]
