"""`shardpass export`, and the example that ends with it."""

import contextlib
import io
import runpy
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from ranks import pool
from reference import rank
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


def save_several(path):
    small, large = {"weight": torch.ones(2)}, {"weight": torch.zeros(2), "bias": torch.zeros(2)}
    others = {"loss": torch.tensor(0.5), "random": {"cpu": torch.get_rng_state()}}
    dcp.save({"critic": small, "actor": large}, checkpoint_id=path / "two")
    dcp.save({"model": small, "ema": large}, checkpoint_id=path / "named")
    dcp.save({"net": small, **others}, checkpoint_id=path / "one")
    model, _ = build()
    model.count.fill_(rank())
    shardpass.save(path / "ours", model)


def test_export_never_picks_a_model_or_a_stale_file_silently(tmp_path, capsys):
    def export(name, *options):
        status = main(["export", str(tmp_path / name), str(tmp_path / name), *options])
        return status, capsys.readouterr().err

    pool(2).run(save_several, path=tmp_path)
    for options in ((), ("--key", "absent")):
        status, message = export("two", *options)
        assert status == 1 and "'critic', 'actor'. Name one with --key" in message
    assert export("two", "--key", "critic") == export("one") == (0, "")
    assert "left out 'ema'" in export("named")[1]
    assert "first rank's 'model.count'" in export("ours")[1]
    for name in ("two", "named", "one"):
        assert_same(load_file(tmp_path / name / "model.safetensors"), {"weight": torch.ones(2)})
    for pattern, expected in ((".metadata", ".metadata is missing"), ("*.distcp", "no checkpoint")):
        for file in (tmp_path / "one").glob(pattern):
            file.unlink()
        status, message = export("one")
        assert status == 1 and expected in message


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
