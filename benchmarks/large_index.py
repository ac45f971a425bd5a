"""Time a checkpoint's index for a large job, with one process in the place of all ranks.

    python -m benchmarks.large_index --ranks 1024

No tensor data is written. Each rank's own work is timed once, since real ranks do it at once.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from shardpass.checkpoint import division, folder, saving
from shardpass.checkpoint.dcp_reader import open_checkpoint
from shardpass.checkpoint.index import Chunk
from shardpass.checkpoint.shares import Part
from shardpass.checkpoint.tree import MODEL, OPTIMIZER, key_of
from shardpass.sharding.boxes import Box

CONFIG = Path(__file__).parents[1] / "examples" / "llama-70b.json"


class _Mesh:
    def __init__(self, ranks: int) -> None:
        self.size = lambda: ranks


def parts_of_rank(shapes: dict[str, tuple[int, ...]], rank: int, mesh: Any) -> list[Part]:
    """Weights, and AdamW's state."""
    parts, value = [], torch.zeros(())
    for name, shape in shapes.items():
        rows = -(-shape[0] // mesh.size())
        start = min(rank * rows, shape[0])
        box = Box((start, *[0] * len(shape[1:])), (min(rows, shape[0] - start), *shape[1:]))
        state = OPTIMIZER, "state", name
        for path in ((MODEL, name), (*state, "exp_avg"), (*state, "exp_avg_sq")):
            parts.append(Part(path, value, shape, box, (mesh, "rows")))
        parts.append(Part((*state, "step"), value, (), Box.whole(())))
    return parts


def file_report(parts: list[Part], file: str) -> Any:
    chunks, offset = [], 0
    for part in parts:
        for box in part.box.pieces(4):
            chunks.append((key_of(part.path), Chunk(box, file, offset, 4 * box.numel), True))
            offset += 4 * box.numel
    return saving.report_of(chunks, {str(chunk.offset): 2**31 for _, chunk, _ in chunks})


@contextmanager
def timed(what: str, times: int = 1) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{what}: {(time.perf_counter() - start) / times:.2f} s")


def main(config: Path, ranks: int) -> None:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(config))
    shapes = {name: tuple(param.shape) for name, param in model.named_parameters()}
    mesh, save_id = _Mesh(ranks), folder.new_save_id()
    first = division.offers_of(parts_of_rank(shapes, 0, mesh), ranks)
    plans, files = [], []
    with timed("each rank", ranks):
        for rank in range(ranks):
            parts = parts_of_rank(shapes, rank, mesh)
            plans.append(json.dumps(division.report_of(parts, first, first, rank, ranks)))
            own = [part for part in parts if part.layout or not rank]
            files.append(json.dumps(file_report(own, folder.data_name(save_id, rank))))
    with tempfile.TemporaryDirectory() as name:
        for which in ("a first save", "a save over it"):
            with timed(f"the first rank, in {which}"):
                account = division.Division()
                account.assign(first, list(map(json.loads, plans)))
                folder.remove_unused(Path(name))
                saving.commit(Path(name), save_id, account, list(map(json.loads, files)), 1)
        print(f"the index: {Path(name, '.metadata').stat().st_size / 2**20:.0f} MiB")
        with timed("each rank, to open it"):
            open_checkpoint(Path(name), 1, ranks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=CONFIG)
    parser.add_argument("--ranks", type=int, default=1024)
    main(**vars(parser.parse_args()))
