"""Write a checkpoint's weights as one safetensors file, in a single process."""

from __future__ import annotations

import argparse
import os
import sys

from shardpass.checkpoint.folder import as_path, durable
from shardpass.checkpoint.names import listed
from shardpass.checkpoint.safetensors_format import write_file
from shardpass.checkpoint.sources import find_weights, open_source
from shardpass.checkpoint.stored import StoredTensor
from shardpass.passes.errors import ShardpassError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a folder written by shardpass.save or torch.distributed.checkpoint",
    )
    parser.add_argument(
        "out",
        metavar="OUT",
        help="a file whose name ends in .safetensors, or a folder to put model.safetensors in",
    )


def run(arguments: argparse.Namespace) -> None:
    out = as_path(arguments.out)
    if out.suffix != ".safetensors":
        out /= "model.safetensors"
    try:
        source = open_source(arguments.checkpoint)
        weights = find_weights(source, None)
        tensors = {key: value for key, value in weights.items() if isinstance(value, StoredTensor)}
        if not tensors:
            raise ShardpassError(f"{source.path} holds no model's tensors.")
        out.parent.mkdir(parents=True, exist_ok=True)
        staged = out.with_name(f".{out.name}.{os.getpid()}.partial")
        try:
            with durable(staged) as stream:
                write_file(stream, tensors)
            os.replace(staged, out)
        finally:
            staged.unlink(missing_ok=True)
    except OSError as error:
        raise ShardpassError(f"Cannot export to {out}: {error}.") from error
    if others := [key for key in weights if key not in tensors]:
        print(f"shardpass: left out {listed(others)}: not tensors.", file=sys.stderr)
    print(f"Wrote {len(tensors)} tensors, {out.stat().st_size:,} bytes, to {out}")
