"""Train a small transformer on two local ranks, beside FSDP2."""

from __future__ import annotations

import argparse

from shardpass.demo.comparison import compare
from shardpass.demo.measure import WARM_UP_STEPS
from shardpass.demo.transformer import HEAD_WIDTH
from shardpass.errors import ShardpassError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=30, help="default: %(default)s")
    parser.add_argument("--layers", type=int, default=6, help="default: %(default)s")
    parser.add_argument(
        "--width", type=int, default=512, help=f"a multiple of {HEAD_WIDTH}; default: %(default)s"
    )
    parser.add_argument(
        "--tokens", type=int, default=128, help="for each rank and step; default: %(default)s"
    )
    parser.add_argument("--no-memory", action="store_true", help="skip the memory measurement")


def run(arguments: argparse.Namespace) -> None:
    smallest = {"steps": WARM_UP_STEPS + 1, "layers": 1, "width": HEAD_WIDTH, "tokens": 1}
    for name, least in smallest.items():
        if getattr(arguments, name) < least:
            raise ShardpassError(f"--{name} must be at least {least}.")
    if arguments.width % HEAD_WIDTH:
        raise ShardpassError(f"--width must be a multiple of {HEAD_WIDTH}, the width of a head.")
    compare(
        arguments.width,
        arguments.layers,
        arguments.tokens,
        arguments.steps,
        not arguments.no_memory,
    )
