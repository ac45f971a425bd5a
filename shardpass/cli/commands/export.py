"""Write a checkpoint's weights as one safetensors file, in a single process."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from shardpass.checkpoint.folder import as_path, durable
from shardpass.checkpoint.index import INDEX_FILE
from shardpass.checkpoint.names import listed
from shardpass.checkpoint.safetensors_format import write_file
from shardpass.checkpoint.sources import models_in, open_source
from shardpass.checkpoint.stored import StoredTensor, StoredTree
from shardpass.checkpoint.tree import MODEL, SHARDED, key_of
from shardpass.errors import ShardpassError
from shardpass.reporting.files import replacing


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
    parser.add_argument("--key", help="which of several models to export, such as app.ema")


def run(arguments: argparse.Namespace) -> None:
    path, out = as_path(arguments.checkpoint), as_path(arguments.out)
    if out.suffix != ".safetensors":
        out /= "model.safetensors"
    try:
        source = open_source(path)
        if path.is_dir() and not (source.path / INDEX_FILE).is_file():
            raise ShardpassError(
                f"{path} has no {INDEX_FILE}, so it is no checkpoint, and its "
                "safetensors may be of an earlier export. Pass the folder that was saved to."
            )
        weights = _choose(source, arguments.key)
        tensors = {key: value for key, value in weights.items() if isinstance(value, StoredTensor)}
        with replacing(out) as staged, durable(staged) as stream:
            write_file(stream, tensors)
    except OSError as error:
        raise ShardpassError(f"Cannot export to {out}: {error}.") from error
    if others := [key for key in weights if key not in tensors]:
        print(f"shardpass: left out {listed(others)}: not tensors.", file=sys.stderr)
    if merged := [key for key in source.merged if key.startswith(f"{MODEL}.")]:
        print(f"shardpass: took the first rank's {listed(merged)}: ranks differ.", file=sys.stderr)
    print(f"Wrote {len(tensors)} tensors, {out.stat().st_size:,} bytes, to {out}")


def _choose(source: StoredTree, key: str | None) -> dict[str, Any]:
    nodes = {key_of(path): node for path, node in models_in(source).items() if path != (SHARDED,)}
    merits = {name: max(map(_merit, node.values()), default=0) for name, node in nodes.items()}
    if not (highest := max(merits.values())):
        raise ShardpassError(f"{source.path} holds no model's tensors.")
    models = [name for name in nodes if merits[name] == highest]
    named = [name for name in nodes if name.rpartition(".")[2] == MODEL and merits[name]]
    chosen = (
        named or models if key is None else [name for name in nodes if name == key and merits[name]]
    )
    if len(chosen) != 1:
        raise ShardpassError(f"{source.path} has the models {listed(models)}. Name one with --key.")
    if key is None and (others := [name for name in models if name not in chosen]):
        print(f"shardpass: left out {listed(others)}, which --key selects.", file=sys.stderr)
    return nodes[chosen[0]]


def _merit(value: Any) -> int:
    """Counters, losses and random states are tensors too, but scalars or integers."""
    if not isinstance(value, StoredTensor):
        return 0
    return 2 if value.shape and value.dtype.is_floating_point else 1
