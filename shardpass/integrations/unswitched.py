"""What libraries need to know of a sharded model even without the switch or an adapter."""

from __future__ import annotations

import sys

from shardpass.api import AFTER_SHARDING


def _adapt_accelerate() -> None:
    """Its `save_state` would keep only the first rank's shards."""
    if "accelerate" in sys.modules:
        from .saving_accelerator import take_over_stock_saving

        take_over_stock_saving()


AFTER_SHARDING.append(_adapt_accelerate)
