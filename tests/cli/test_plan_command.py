"""`shardpass plan`, run as a user runs it but in this process."""

import json
import os
import shlex
import subprocess
import sys

import pytest
import torch
import transformers as hf
from ranks import pool
from reference import BreakingBlock, Stack, bytes_moved, tokens
from tensor_memory import Regression, measure_training
from torch import nn

import shardpass
from shardpass.cli import main
from shardpass.forecast.configs import read_config

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 17,  # enough to be captured block by block
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
}
#: Options that leave the search for advice little to try.
FEW_CHANGES = "--recompute --dtype bf16 --hardware cpu"


def mlp():
    print("a factory may print")
    return Regression(depth=3, width=256)


class Mean(nn.Sequential):
    def forward(self, x):
        return super().forward(x).mean()


def thin():
    """For the tests that plan many times, each of which traces every operator."""
    return Mean(*(nn.Sequential(nn.Linear(256, 256, bias=False), nn.GELU()) for _ in range(3)))


def with_inputs():
    return Stack(), lambda batch, seq: {"x": torch.empty(batch, seq, 7), "skip": (1,)}


def branching():
    return Stack(block=BreakingBlock)


def normalized():
    return nn.Sequential(nn.Linear(8, 512), nn.BatchNorm1d(512))


def no_inputs():
    return Stack(), lambda batch, seq: None


def failing():
    raise ValueError("two\nlines")


def exiting(module):
    sys.exit(0)


def no_model():
    return "text"


def convolution():
    return nn.Conv2d(3, 3, 3)


@pytest.fixture
def plan(capsys):
    def run(line):
        try:
            status = main(["plan", *shlex.split(line)])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def planned(plan):
    def run(line):
        status, out, err = plan(f"{line} --json")
        assert status == 0, err
        return json.loads(out)

    return run


def train(folder):
    config = hf.AutoConfig.from_pretrained(folder, use_cache=False)
    model = shardpass.shard_compile(hf.LlamaForCausalLM(config))
    ids = tokens(300, 2, 96)
    peak = measure_training(model, lambda m: m(input_ids=ids, labels=ids))
    moved = bytes_moved(model, lambda: model(input_ids=ids, labels=ids).loss.backward())
    return peak, moved, json.loads(shardpass.explain(model).to_json())


def inserted(report):
    return [line for graph in report["graphs"] for line in graph["lines"] if line[0] != " "]


@pytest.mark.slow
def test_the_plan_is_what_a_real_run_then_does(planned, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    forecast = planned(f"{tmp_path} --world-size 2 --batch 2 --seq 96 --hardware cpu")
    peak, moved, report = pool(2).run(train, folder=tmp_path)[0]
    assert len(forecast["graphs"]) == 2 and inserted(forecast) == inserted(report)
    assert forecast["peak_bytes"] == pytest.approx(peak, rel=0.1)
    assert tuple(forecast["bytes_moved"].values()) == (*moved, 0)
    assert forecast["fits"] is None


def test_text_files_and_options(plan, tmp_path):
    status, out, _ = plan(
        f"{__name__}:mlp --mesh 4x128 --batch 8 --hardware a100 --mixed-precision bf16 --offload "
        f"--policy Block --prefetch 2 --optimizer sgd --ignore head --html {tmp_path}/a/r.html "
        f"--json {tmp_path}/r.json --dot {tmp_path}/r.dot --reshard-after-forward"
    )
    assert status == 0
    for expected in ("512 x A100", "blocks.0 to 2 (3 units)", "all_reduce", "estimates", "Fits"):
        assert expected in out
    document = json.loads((tmp_path / "r.json").read_text())
    assert [unit["options"]["prefetch"] for unit in document["units"]] == [2, 2, 2]
    assert (document["replicas"], document["world_size"]) == (4, 128)
    assert document["memory"]["shards"] == document["memory"]["optimizer"] == 0
    assert "Fits" in (tmp_path / "a" / "r.html").read_text()
    assert (tmp_path / "r.dot").read_text().startswith("digraph")


@pytest.mark.slow
def test_each_piece_of_advice_makes_the_job_fit(planned):
    job = f"{__name__}:thin --world-size 2 --batch 64 --seq 4"
    peak = planned(job)["peak_bytes"]
    job += f" --device-memory {peak * 9 // 10}"
    refused = planned(job)
    assert refused["fits"] is False and len(refused["advice"]) > 1
    for advice in refused["advice"]:
        followed = planned(f"{job} {advice['flags']}")
        assert followed["fits"] and followed["peak_bytes"] == advice["peak_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("what, step", [("batch", 1), ("seq", 128)])
def test_the_largest_job_fits_and_a_larger_one_does_not(planned, what, step):
    job = f"{__name__}:thin --world-size 2 --seq 256 --device-memory 30MB --no-advice"
    most = planned(f"{job} --maximize {what}")["maximum"]
    assert planned(f"{job} --{what} {most}")["fits"]
    assert planned(f"{job} --{what} {most + step}")["fits"] is False
    assert planned(f"{job} --maximize {what} --memory-budget auto")["maximum"] > most


def test_throughput_counts_no_repeated_work_as_useful(planned):
    job = f"{__name__}:mlp --world-size 2 --batch 4 --seq 256"
    plain, cheap, full = map(planned, (job, f"{job} --recompute cheap", f"--recompute {job}"))
    assert [each["units"][1]["options"]["recompute"] for each in (cheap, full)] == ["cheap", True]
    seconds = plain["estimates"]["step_seconds"]
    assert plain["tokens_per_second"] == pytest.approx(1024 / seconds)
    assert plain["mfu"] == pytest.approx(plain["model_flops"] / seconds / 67e12)
    # Three products for each weight, but for the gradient of the first layer's input.
    weights = 3 * 2 * 256 * 260 + 256 * 2
    assert plain["model_flops"] == full["model_flops"] == 2 * 1024 * (3 * weights - 256 * 260)
    assert full["mfu"] < plain["mfu"]


def test_advice_lowers_a_budget_that_is_above_the_devices_memory(planned):
    job = f"{__name__}:thin --world-size 8 --batch 64 --memory-budget 1GB"
    device = planned(job)["peak_bytes"] + 1
    refused = planned(f"{job} --device-memory {device}")
    assert "2% in reserve" in refused["verdict"][0]
    assert [advice["flags"] for advice in refused["advice"]] == [f"--memory-budget {device}"]


def test_advice_for_a_mesh_trades_replicas_for_shards(planned):
    job = f"{__name__}:normalized --mesh 4x1 --batch 2 {FEW_CHANGES}"
    refused = planned(f"{job} --device-memory {planned(job)['peak_bytes'] * 9 // 10}")
    assert "--world-size 4 --mesh 2x2" in [advice["flags"] for advice in refused["advice"]]


def test_a_change_that_the_model_refuses_is_no_error(planned):
    job = f"{__name__}:normalized --world-size 2 --batch 2 {FEW_CHANGES}"
    refused = planned(f"{job} --device-memory 1kB")
    assert refused["fits"] is False and not refused["advice"]


def test_ignored_parameters_do_not_fit_for_free(planned):
    job = f"{__name__}:mlp --world-size 2 --ignore 'blocks.*' --device-memory 4MB --no-advice"
    forecast = planned(job)
    assert forecast["fits"] is False and forecast["memory"]["optimizer"] > 4e6


@pytest.mark.slow
def test_a_mask_and_a_loss_outside_the_model_count(planned, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, "num_hidden_layers": 2}))
    job = f"{tmp_path} --world-size 2 --seq 1024 --recompute cheap --no-advice"
    plain, padded, outside = (
        planned(f"{job} {flag}")["peak_bytes"] for flag in ("", "--padded", "--outside-loss")
    )
    assert padded >= plain + 2 * 1024**2
    assert outside > plain and outside >= 16 * 1024 * CONFIG["vocab_size"]


def test_a_budget_that_is_too_small_gets_the_smallest_that_is_not(planned):
    job = f"{__name__}:thin --world-size 4 --batch 512 --no-advice --memory-budget"
    refused = planned(f"{job} 1kB")
    assert refused["fits"] is False
    smallest = refused["verdict"][1].partition("--memory-budget ")[2].split()[0]
    assert planned(f"{job} {smallest}")["fits"]


def test_a_factory_gives_inputs_and_hears_of_units_that_they_skip(planned):
    forecast = planned(f"{__name__}:with_inputs --world-size 2 --seq 3 --link-bandwidth 1e-6")
    assert "blocks.1" in forecast["verdict"][1]
    assert forecast["estimates"]["exposed_seconds"] > sum(forecast["bytes_moved"].values()) / 2e3


def test_a_trace_that_ends_early_gives_no_verdict(planned):
    job = f"{__name__}:branching --world-size 2 {FEW_CHANGES}"
    forecast = planned(f"{job} --device-memory 1GB")
    assert forecast["fits"] is None and "at least" in forecast["verdict"][0]
    peak = forecast["peak_bytes"]
    assert planned(f"{job} --device-memory {peak}")["verdict"][1].startswith("May fit with")
    assert planned(f"{job} --memory-budget {peak * 11 // 10}")["fits"] is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_from_windows_reads_the_same(tmp_path, encoding):
    text = json.dumps({**CONFIG, "_name_or_path": "C:\\Zoë"}, indent=2, ensure_ascii=False)
    (tmp_path / "clean.json").write_text(text, encoding="utf-8")
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    saved, clean = (read_config(str(tmp_path / name)) for name in ("config.json", "clean.json"))
    assert saved.to_diff_dict() == clean.to_diff_dict()


def test_a_config_cannot_name_code_to_run(plan, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "own.C"}, "attn_implementation": "someone/kernel"}
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, **code}))
    assert read_config(str(tmp_path))._attn_implementation is None
    (tmp_path / "config.json").write_text(json.dumps({**code, "model_type": "own"}))
    assert "No remote code" in plan(f"{tmp_path} --world-size 2")[2]
    assert not (tmp_path / "ran").exists()


def assert_refused(outcome, cause):
    status, out, err = outcome
    lines = [line for line in err.splitlines() if line != "a factory may print"]
    assert status and not out and len(lines) == 1 and cause in lines[0], err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ('{"model_type": "llama",}', "line 1"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "JSON object"),
        ("{}", "model_type"),
        (" " * 2**24 + "{}", "limit"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": -1}, "num_hidden_layers"),
        ({"num_hidden_layers": 10**9}, "limit is 2,048"),
        ({"num_labels": 10**9}, "num_labels"),
        ({"hidden_act": "none"}, "none"),
        ({"hidden_size": 2**26}, "number of parameters"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_config_gets_one_line(plan, tmp_path, text, cause):
    path = tmp_path / "config.json"
    path.write_text(text if isinstance(text, str) else json.dumps(CONFIG | text))
    assert_refused(plan(f"{path} --world-size 2 --seq 8"), cause)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("./missing --world-size 2", "no file or folder"),
        ("no.such:factory --world-size 2", "No module named"),
        ("{}:failing --world-size 2", "ValueError: two lines"),
        ("sys:exit --world-size 2", "raised SystemExit"),
        (f"{{}}:mlp --world-size 2 --policy {__name__}:exiting", "raised SystemExit(0)"),
        ("{}:no_model --world-size 2", "returned a str"),
        ("{}:no_inputs --world-size 2", "are a NoneType"),
        ("{}:mlp --world-size 2 --ignore '*'", "no parameter left"),
        ("{}:normalized --world-size 2", "Check the model's sizes, --batch"),
        ("{}:CONFIG --world-size 2", "is a dict"),
        ("{}:convolution --world-size 2", "what inputs"),
        ("{}:mlp", "--world-size"),
        ("{}:mlp --world-size 0", "from 1 to"),
        ("{}:mlp --world-size 2.5", "whole number"),
        ("{}:mlp --world-size 99999999999", "1,048,576"),
        ("{}:mlp --world-size 8 --mesh 2x2", "has 4 ranks"),
        ("{}:mlp --mesh 2x2x2", "replicas and shards"),
        ("{}:mlp --world-size 2 --batch 1000000 --seq 1000000", "limit"),
        ("{}:mlp --world-size 2 --memory-budget lots", "no size"),
        ("{}:mlp --world-size 2 --memory-budget 0", "no size"),
        ("{}:mlp --world-size 2 --tflops nan", "no number"),
        ("{}:mlp --world-size 2 --hardware abacus", "H100"),
        ("{}:mlp --world-size 2 --policy 'nothing.*'", "matches no module"),
        ("{}:mlp --world-size 2 --html .", "Cannot write"),
        ("{}:mlp --world-size 2 --dot -", "take a file"),
    ],
)
def test_bad_input_gets_one_line(plan, line, cause):
    assert_refused(plan(line.format(__name__)), cause)


@pytest.mark.slow
def test_an_unknown_name_gets_one_line_from_the_real_command(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "shardpass", "plan", "no/such-model", "--world-size", "2"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert_refused((done.returncode, done.stdout, done.stderr), "Unknown model")
