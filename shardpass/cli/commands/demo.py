"""Train a small transformer on two local ranks, beside FSDP2."""

from __future__ import annotations

import argparse

from shardpass.demo.comparison import compare
from shardpass.demo.measure import WARM_UP_STEPS
from shardpass.demo.transformer import HEAD_WIDTH
from shardpass.errors import ShardpassError

#: For each flag: its default, its least value, and what its help begins with.
_SIZES = {
    "steps": (30, WARM_UP_STEPS + 1, ""),
    "layers": (6, 1, ""),
    "width": (512, HEAD_WIDTH, f"a multiple of {HEAD_WIDTH}; "),
    "tokens": (128, 1, "for each rank and step; "),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, (default, _, note) in _SIZES.items():
        shown = f"{note}default: {default}"
        parser.add_argument(f"--{name}", type=int, default=default, help=shown)
    parser.add_argument("--no-memory", action="store_true", help="skip the memory measurement")


def run(given: argparse.Namespace) -> None:
    for name, (_, least, _) in _SIZES.items():
        if getattr(given, name) < least:
            raise ShardpassError(f"--{name} must be at least {least}.")
    if given.width % HEAD_WIDTH:
        raise ShardpassError(f"--width must be a multiple of {HEAD_WIDTH}, the width of a head.")
    compare(given.width, given.layers, given.tokens, given.steps, not given.no_memory)
