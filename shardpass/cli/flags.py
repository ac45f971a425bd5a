"""The options of `shard_compile` as flags, which `plan` and `run` share."""

from __future__ import annotations

import argparse
import math
import re
from functools import partial

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

from shardpass.errors import ShardpassError
from shardpass.forecast import limits
from shardpass.options import is_auto, parse_bytes
from shardpass.passes.ir.plan import CHEAP

DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}
#: The flags whose values `shard_compile` takes as they are.
AS_GIVEN = (
    "reshard_after_forward",
    "prefetch",
    "backend",
    "fullgraph",
    "expert_parallel",
    "context_parallel",
    "disable",
)
_MOST_COPIES = 1024
_CHEAP = "--cheap-recompute"


def respell(argv: list[str]) -> list[str]:
    """If `--recompute` took an optional value, it would swallow a name that follows it.

    There are as many words as before, so that a script's own arguments can be found again.
    """
    words = [_CHEAP if word == f"--recompute={CHEAP}" else word for word in argv]
    for at in range(len(words)):
        if words[at : at + 2] == ["--recompute", CHEAP]:
            words[at : at + 2] = _CHEAP, _CHEAP
    return words


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the options of shard_compile")
    add, few = group.add_argument, partial(count, 0, _MOST_COPIES)
    kinds = "a name pattern, a class name, a number of parameters, or package.module:policy"
    add("--policy", action="append", default=[], help=f"{kinds}; may be repeated")
    add("--ignore", action="append", default=[], metavar="PATTERN", help="may be repeated")
    add("--reshard-after-forward", action=argparse.BooleanOptionalAction)
    add("--recompute", action=argparse.BooleanOptionalAction, help="or: --recompute cheap")
    add(_CHEAP, dest="recompute", action="store_const", const=CHEAP, help=argparse.SUPPRESS)
    add("--prefetch", type=few, metavar="N")
    add("--memory-budget", type=_budget, metavar="SIZE", help="such as 70GiB, or auto")
    add(
        "--optimizer-slots",
        type=few,
        metavar="N",
        help="copies of a weight that the optimizer keeps",
    )
    add("--mixed-precision", choices=DTYPES, help="the dtype of gathered weights and compute")
    add("--reduce-dtype", choices=DTYPES, help="default: that of --mixed-precision")
    add("--offload", action="store_true")
    add("--backend", choices=("eager", "inductor"), default="eager")
    add("--fullgraph", action="store_true")
    add("--disable", action="append", metavar="REWRITE", help="turn one off; may be repeated")
    add(
        "--expert-parallel", type=_parts, metavar="N", help="ranks that divide the experts, or auto"
    )
    ranks = partial(count, 1, limits.RANKS)
    add("--context-parallel", type=ranks, metavar="N", help="ranks that share a batch's positions")


def precision_of(given: argparse.Namespace) -> MixedPrecisionPolicy | None:
    if given.mixed_precision:
        return MixedPrecisionPolicy(DTYPES[given.mixed_precision], DTYPES.get(given.reduce_dtype))
    if given.reduce_dtype:
        raise ShardpassError("--reduce-dtype needs --mixed-precision.")
    return None


def count(least: int, most: int, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", text) or not least <= int(text) <= most:
        raise argparse.ArgumentTypeError(
            f"{text!r:.40} is no whole number from {least} to {most:,}"
        )
    return int(text)


def _parts(text: str) -> int | str:
    return "auto" if is_auto(text) else count(1, limits.RANKS, text)


def mesh_shape(text: str) -> tuple[int, int]:
    sizes = [count(1, limits.RANKS, size.strip()) for size in re.split("[xX,]", text)]
    if len(sizes) > 2:
        raise argparse.ArgumentTypeError("a mesh has replicas and shards, as in 4x8")
    return math.prod(sizes[:-1]), sizes[-1]


def _budget(text: str) -> int | str:
    return "auto" if is_auto(text) else size_in_bytes(text)


def size_in_bytes(text: str) -> int:
    size = parse_bytes(text)
    if size is None or size > limits.MEMORY:
        raise argparse.ArgumentTypeError(
            f"{text!r:.40} is no size from 1 B to 1024TiB, as 70GiB is"
        )
    return size
