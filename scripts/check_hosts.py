"""Train across two network namespaces, cut the link between them, and kill a rank.

Needs Linux, root and iproute2. It touches no interface but the pair that it makes.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

ADDRESSES, INTERFACE, PORT = ("10.77.0.1", "10.77.0.2"), "link0", 29500
LIMIT_SECONDS = 400
#: The roll call of a large world may add three seconds to the timeout, and a busy machine more.
SLACK_SECONDS = 5
CASES = {
    "cut": ("static", ["--fault=cut"]),
    "kill": ("static", ["--fault=kill"]),
    "kill-c10d": ("c10d", ["--fault=kill"]),
    "kill-own-group": ("c10d", ["--fault=kill", "--own-group"]),
}

Event = dict[str, Any]


def ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def two_hosts() -> Iterator[list[str]]:
    hosts = [f"shardpass-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as cleanup:
        for host in hosts:
            ip("netns", "add", host)
            cleanup.callback(remove, host)
        peer = ["peer", "name", INTERFACE, "netns", hosts[1]]
        ip("-n", hosts[0], "link", "add", INTERFACE, "type", "veth", *peer)
        for host, address in zip(hosts, ADDRESSES, strict=True):
            ip("-n", host, "address", "add", f"{address}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                ip("-n", host, "link", "set", interface, "up")
        yield hosts


def remove(host: str) -> None:
    if leftovers := ip("netns", "pids", host).split():
        subprocess.run(["kill", "-KILL", *leftovers], check=False)
    ip("netns", "delete", host)


class Job:
    """One `torchrun --nnodes 2`, run to its end."""

    def __init__(
        self, folder: Path, options: argparse.Namespace, rendezvous: str, flags: Sequence[str]
    ) -> None:
        self.folder = folder
        folder.mkdir(exist_ok=True)
        launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        launch += [f"--nproc-per-node={options.ranks_per_host}"]
        launch += [f"--max-restarts={int('--fault=kill' in flags)}"]
        job = [Path(__file__).with_name("hosts_job.py"), folder, f"--timeout={options.timeout}"]
        variables = {**os.environ, "GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1"}
        if "--own-group" in flags:
            variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        with two_hosts() as hosts:
            agents = []
            for index, host in enumerate(hosts):
                command = ["ip", "netns", "exec", host, *launch, *meet(rendezvous, index)]
                with (folder / f"host{index}.log").open("w") as log:
                    agents.append(
                        subprocess.Popen(
                            [*command, *job, *flags], env=variables, stdout=log, stderr=log
                        )
                    )
            try:
                self.codes = [agent.wait(LIMIT_SECONDS) for agent in agents]
            except subprocess.TimeoutExpired:
                self.require(False, f"torchrun had not ended after {LIMIT_SECONDS} s")
        self.ended = time.time()

    def events(self, kind: str) -> list[Event]:
        files = sorted(self.folder.glob("events-*"))
        events = [json.loads(line) for file in files for line in file.read_text().splitlines()]
        return [event for event in events if event["event"] == kind]

    def losses(self, is_resumed: bool) -> dict[tuple[int, int], float]:
        steps = [event for event in self.events("step") if bool(event["start"]) == is_resumed]
        return {(event["rank"], event["step"]): event["loss"] for event in steps}

    def require(self, holds: object, failure: str) -> None:
        if not holds:
            sys.exit(f"FAILED: {failure}. The logs are in {self.folder}.")


def meet(rendezvous: str, index: int) -> list[str]:
    if rendezvous == "static":
        return [f"--node-rank={index}", f"--master-addr={ADDRESSES[0]}", f"--master-port={PORT}"]
    return [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={ADDRESSES[0]}:{PORT}",
        # The namespaces share a host name, by which torchrun would otherwise find both.
        f"--rdzv-conf=is_host={int(index == 0)}",
        f"--local-addr={ADDRESSES[index]}",
    ]


def check_resumed(job: Job, unbroken: Job) -> str:
    job.require(job.codes == [0, 0], f"torchrun ended with {job.codes}")
    resumed = job.losses(is_resumed=True)
    job.require(resumed, "no rank loaded the checkpoint")
    start = min(step for _, step in resumed)
    expected = {key: loss for key, loss in unbroken.losses(False).items() if key[1] >= start}
    job.require(resumed == expected, "the losses differ from those of the unbroken run")
    return f"resumed at step {start}, and all {len(resumed)} losses equal the unbroken run's"


def check_cut(job: Job, options: argparse.Namespace) -> str:
    job.require(job.events("fault"), "the job did not get as far as the cut")
    cut, errors = job.events("fault")[0]["time"], job.events("error")
    job.require(len(errors) == 2 * options.ranks_per_host, "not every rank raised")
    job.require(all(job.codes), f"torchrun ended with {job.codes}")
    slowest = max(error["time"] for error in errors) - cut
    job.require(slowest < options.timeout + SLACK_SECONDS, f"an error took {slowest:.1f} s")
    lines = [f"\n    after {e['time'] - cut:.1f} s: {e['message'].split('. ')[0]}" for e in errors]
    return f"both hosts had ended after {job.ended - cut:.1f} s{''.join(lines)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--ranks-per-host", type=int, default=2)
    parser.add_argument("--timeout", type=float, default=20, help="for shard_compile, in seconds")
    options = parser.parse_args()
    if not shutil.which("ip") or os.geteuid():
        sys.exit("Making network namespaces needs root, and the `ip` command of iproute2.")

    scratch = Path(tempfile.mkdtemp(prefix="shardpass-hosts-"))
    unbroken = Job(scratch / "unbroken", options, "static", [])
    unbroken.require(unbroken.codes == [0, 0], f"torchrun ended with {unbroken.codes}")
    shutil.copytree(unbroken.folder / "checkpoint", scratch / "resume" / "checkpoint")
    resumed = Job(scratch / "resume", options, "static", [])
    print(f"resume: {check_resumed(resumed, unbroken)}", flush=True)
    for name in options.only:
        job = Job(scratch / name, options, *CASES[name])
        outcome = check_cut(job, options) if "cut" in name else check_resumed(job, unbroken)
        print(f"{name}: {outcome}", flush=True)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
