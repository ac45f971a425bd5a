"""Sizes that `shardpass plan` refuses at once, since they can only be slips of the hand."""

from __future__ import annotations

import re
from typing import Any

from shardpass.errors import ShardpassError

RANKS = 2**20
BATCH = 2**20
SEQUENCE = 2**24
TOKENS = 2**30
MEMORY = 2**50
CONFIG_BYTES = 2**24
MODULES = 200_000
PARAMETERS = 10**14
#: For the integers of a config: the first pattern that matches a key applies.
_CONFIG_KEYS = {
    r"(?!.*(size|dim)).*(layers?|depths?|blocks)": 2048,
    r"(?!.*(size|dim)).*experts": 2**14,
    r".*(labels|heads?)": 2**20,
    r".*(size|sizes|dim|dims|embd|positions|embeddings|channels)|d_.*": 2**28,
}


def check(what: str, value: int, limit: int) -> None:
    if value > limit:
        shown = f"{value:,}" if value < 10**20 else "over 10^20"
        raise ShardpassError(f"{what} is {shown}, and the limit is {limit:,}.")


def check_config(value: Any, where: str, key: str = "") -> None:
    if isinstance(value, dict):
        for name, inner in value.items():
            check_config(inner, where, name)
    elif isinstance(value, list):
        for inner in value:
            check_config(inner, where, key)
    elif isinstance(value, int) and len(key) < 100:
        limits = (limit for pattern, limit in _CONFIG_KEYS.items() if re.fullmatch(pattern, key))
        check(f"In {where}, {key}", value, next(limits, value))
