import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import tradeoff
from benchmarks.__main__ import main
from shardpass.demo.measure import has_same_losses, speed_ratios
from shardpass.demo.training import History


@pytest.mark.slow
def test_a_suite_writes_a_table_json_and_a_plot(tmp_path):
    # These two ablations reach into the runtime, so a refactor there could break them.
    names = ["without-transport", "without-buffer-reuse", "fsdp1", "ddp"]
    options = ["--tiny", "--turns", "2", "--device", "cpu", "--output", str(tmp_path)]
    assert main(["ablation", *options, "--contenders", *names]) == 0

    (outcome,) = json.loads((tmp_path / "ablation.json").read_text())["outcomes"]
    assert list(outcome["figures"]) == [*names, "fsdp2"]
    assert outcome["figures"]["fsdp2"]["ratio"] == 1
    assert all(f"| {name} " in (tmp_path / "ablation.md").read_text() for name in names)
    assert (tmp_path / "ablation.png").read_bytes().startswith(b"\x89PNG")


def test_ratios_leave_out_the_warm_up_but_losses_do_not():
    baseline = History(seconds=[3, 1, 1, 2], losses=[4, 3, 2, 1])
    ours = History(seconds=[15, 2, 0.5, 0.5], losses=[4.1, 3, 2, 1])
    assert speed_ratios(ours, baseline) == [2, 4]
    assert not has_same_losses(ours, baseline)


@pytest.mark.slow
def test_the_sweep_updates_only_what_it_ran(tmp_path):
    earlier = {"result": "hangs", "message": ""}
    results = {"opt-layerdrop": {"fsdp2": earlier}, "vit": {"shardpass": earlier}}
    (tmp_path / "sweep.json").write_text(json.dumps(results))
    command = [sys.executable, "-m", "benchmarks.sweep", "vit", "--contenders", "shardpass"]
    subprocess.run([*command, "--output", tmp_path], cwd=Path(__file__).parents[1], check=True)

    rows = [row.replace("|", "").split() for row in (tmp_path / "sweep.md").read_text().split("\n")]
    assert ["vit", "vision", "matches", "1", "100%"] in rows
    assert ["opt-layerdrop", "layerdrop", "hangs"] in rows


@pytest.mark.slow
def test_the_tradeoff_is_measured_and_drawn(tmp_path):
    options = ["--tiny", "--turns", "1", "--budgets", "100", "--output", str(tmp_path)]
    assert tradeoff.main(options) == 0
    figures = json.loads((tmp_path / "tradeoff.json").read_text())
    assert 0 < figures["100 MiB"]["peak"] < 100 * 2**20 and figures["FSDP2"]["time"] == 1
    assert (tmp_path / "tradeoff.png").read_bytes().startswith(b"\x89PNG")
