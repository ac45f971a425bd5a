"""Where ranks run: as they are, over a slow link, or with another allocator."""

from __future__ import annotations

import ctypes.util
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from unittest import mock

import torch.distributed as dist

from shardpass.demo.launch import Launcher, RankFailed

Result = TypeVar("Result")

PLAIN, SLOW_LINK, TCMALLOC = "", "slow link", "tcmalloc"

_THROTTLE = (
    "ip link set lo up && tc qdisc add dev lo root tbf rate 4gbit burst 1mb latency 200ms"
    ' && exec "$@"'
)


def obstacle(environment: str, launcher: Launcher) -> str:
    """Why an environment cannot be had here, or nothing."""
    if environment == TCMALLOC and not _tcmalloc():
        return "it needs libtcmalloc_minimal (Debian: libtcmalloc-minimal4)"
    if environment == SLOW_LINK:
        if dist.is_torchelastic_launched() or launcher.device_type != "cpu":
            return "it throttles loopback, so it needs CPU ranks and no torchrun"
        if not shutil.which("unshare") or _on_slow_link("true", quiet=True):
            return "it needs unshare, ip, tc and the right to make a network namespace"
    return ""


def run_in(environment: str, launcher: Launcher, function: Callable[[], Result]) -> Result:
    """The first rank's result. Compiler caches start empty."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"TORCHINDUCTOR_CACHE_DIR": folder}
        if environment == TCMALLOC:
            variables["LD_PRELOAD"] = _tcmalloc()
        with mock.patch.dict(os.environ, variables):
            if environment != SLOW_LINK:
                return launcher.run(function)[0]
            path = Path(folder, "job")
            path.write_bytes(pickle.dumps((launcher, function)))
            if _on_slow_link(sys.executable, "-m", __name__, str(path)):
                raise RankFailed(0, "the run on the slow link failed, as printed above")
            return pickle.loads(path.read_bytes())


def _tcmalloc() -> str:
    return ctypes.util.find_library("tcmalloc_minimal") or ""


def _on_slow_link(*command: str, quiet: bool = False) -> int:
    """Run in a network namespace of its own, so that the machine's loopback stays as it is."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    variables = {
        **os.environ,
        "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
        "SHARDPASS_SHARED_MEMORY": "0",
        # Nothing can be reached from inside.
        "HF_HUB_OFFLINE": "1",
    }
    arguments = [*unshare, "sh", "-c", _THROTTLE, "sh", *command]
    return subprocess.run(arguments, env=variables, capture_output=quiet).returncode


def _run_pickled_job(path: Path) -> None:
    launcher, function = pickle.loads(path.read_bytes())
    try:
        path.write_bytes(pickle.dumps(launcher.run(function)[0]))
    except RankFailed as failure:
        sys.exit(str(failure))


if __name__ == "__main__":
    _run_pickled_job(Path(sys.argv[1]))
