import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import torch.distributed as dist

from shardpass.cli import main
from shardpass.demo import comparison
from shardpass.demo.launch import Launcher, RankFailed

SMALL = ["demo", "--layers", "1", "--width", "64", "--tokens", "32"]


@pytest.mark.slow
def test_trains_and_compares_with_fsdp2(capsys, monkeypatch):
    # Forked ranks need no imports. The test of Ctrl-C spawns them, and sees their progress bar.
    monkeypatch.setattr(comparison, "Launcher", partial(Launcher, start_method="forkserver"))
    assert main([*SMALL, "--steps", "20"]) == 0
    out = capsys.readouterr().out
    for expected in ("blocks.0", "all_gather", "x the speed", "x the memory", "first step"):
        assert expected in out
    first, last = re.search(r"loss +(\S+) -> (\S+)", out).groups()
    assert float(last) < float(first)


@pytest.mark.parametrize("option", [("--steps", "2"), ("--width", "50"), ("--layers", "0")])
def test_bad_sizes_are_named(option, capsys):
    assert main(["demo", *option]) == 1
    assert option[0] in capsys.readouterr().err


@pytest.mark.slow
def test_ctrl_c_ends_all_ranks_quietly():
    command = [sys.executable, "-m", "shardpass", *SMALL, "--steps", "1000000"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        start_new_session=True,
        # A shell starts its background jobs, and so maybe these tests, with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as demo:
        seen = b""
        while b"step/s" not in seen:
            chunk = demo.stderr.read1()
            assert chunk, seen
            seen += chunk
        os.killpg(demo.pid, signal.SIGINT)
        # The ranks hold the pipe too, so this returns only when they are gone.
        _, rest = demo.communicate(timeout=60)
    assert demo.returncode == 130
    assert b"Traceback" not in rest


def one_rank_raises():
    if dist.get_rank() == 1:
        raise ValueError("no data")
    dist.barrier()


def one_rank_dies():
    os._exit(3) if dist.get_rank() == 1 else time.sleep(600)


def all_hang():
    time.sleep(600)


@pytest.mark.parametrize(
    ("function", "limit", "message"),
    [
        (one_rank_raises, None, "rank 1 failed: ValueError: no data"),
        (one_rank_dies, None, "rank 1 failed: its process died"),
        (all_hang, 0.5, "timed out"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_no_process(function, limit, message):
    before = set(multiprocessing.active_children())
    with pytest.raises(RankFailed, match=message):
        Launcher(limit=limit, start_method="forkserver").run(function)
    assert set(multiprocessing.active_children()) <= before
