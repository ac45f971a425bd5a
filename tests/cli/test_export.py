"""`shardpass export`, and the example that ends with it."""

import contextlib
import io
import runpy
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from ranks import pool
from safetensors.torch import load_file
from saved import assert_same, build, unsharded

import shardpass
from shardpass.cli import main

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "checkpoint.py")


def save_both_ways(path):
    model, optimizer = build()
    shardpass.save(path / "ours", model, optimizer, extra={"step": 0})
    dcp.save({"app": {"net": model.state_dict()}, "step": 1}, checkpoint_id=path / "pytorch")


def test_four_ranks_export_to_a_file_that_needs_no_shardpass(tmp_path, capsys):
    pool(4).run(save_both_ways, path=tmp_path)
    expected = build(shard=unsharded)[0].state_dict()
    for name, out, file in (
        ("ours", "a.safetensors", "a.safetensors"),
        ("pytorch", "b", "b/model.safetensors"),
    ):
        assert main(["export", str(tmp_path / name), str(tmp_path / out)]) == 0
        assert_same(load_file(tmp_path / file), expected)

    data = next((tmp_path / "ours").glob("*-2.distcp"))
    data.write_bytes(bytes(data.stat().st_size))
    for name, out, message in (
        ("ours", "b", "was altered"),
        ("absent", "b", "does not exist"),
        ("pytorch", "a.safetensors/inside", "Cannot export"),
    ):
        assert main(["export", str(tmp_path / name), str(tmp_path / out)]) == 1
        assert message in capsys.readouterr().err
    assert [file.name for file in (tmp_path / "b").iterdir()] == ["model.safetensors"]
    assert_same(load_file(tmp_path / "b" / "model.safetensors"), expected)


def run_example(path):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(EXAMPLE)["main"](path)
    return output.getvalue()


def test_the_example_saves_resumes_and_exports(tmp_path):
    assert pool(2).run(run_example, path=tmp_path)[0].startswith("step 0")
    assert pool(1).run(run_example, path=tmp_path)[0].startswith("step 5")
    assert main(["export", str(tmp_path), str(tmp_path / "out.safetensors")]) == 0
    model = runpy.run_path(EXAMPLE)["build_model"]()
    model.load_state_dict(load_file(tmp_path / "out.safetensors"))
    assert model(torch.ones(16)) > 0
