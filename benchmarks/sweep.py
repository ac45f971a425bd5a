"""Train tiny transformers architectures on two ranks, and compare with the unsharded model."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
from functools import partial
from pathlib import Path
from typing import Any

from shardpass.demo.launch import Launcher, RankFailed

from .sweep_check import CONTENDERS, check
from .sweep_models import ARCHITECTURES
from .tables import markdown

Outcome = dict[str, Any]


def run_one(launcher: Launcher, name: str, contender: str) -> Outcome:
    try:
        outcomes = launcher.run(partial(check, name, contender))
    except RankFailed as failure:
        reason = failure.reason.lower()
        timed_out = "timed out" in reason or "did not answer" in reason
        result = "hangs" if timed_out else "crashes" if "process died" in reason else "raises"
        return {"result": result, "message": str(failure)}
    return next((outcome for outcome in outcomes if outcome["result"] != "matches"), outcomes[0])


def table(results: dict[str, dict[str, Outcome]]) -> str:
    kinds = list(dict.fromkeys(architecture.kind for architecture in ARCHITECTURES.values()))
    names = sorted(results.keys() & ARCHITECTURES.keys())
    rows = []
    for name in sorted(names, key=lambda name: kinds.index(ARCHITECTURES[name].kind)):
        ours, theirs, context = (results[name].get(contender, {}) for contender in CONTENDERS)
        coverage = [str(ours["graphs"]), f"{ours['share']:.0%}"] if "graphs" in ours else ["", ""]
        kind = ARCHITECTURES[name].kind
        rows.append([name, kind, ours.get("result", ""), *coverage, theirs.get("result", "")])
        rows[-1] += [
            context.get("result", ""),
            f"{context['matmuls']:.0%}" if "matmuls" in context else "",
        ]
    ours_right, theirs_right = (sum(row[i] == "matches" for row in rows) for i in (2, 5))
    header = ["Architecture", "Kind", "shardpass", "Graphs", "Weights in graphs", "FSDP2"]
    header += ["context_parallel=2", "A rank's matmuls"]
    summary = f"Of {len(rows)}, shardpass matches on {ours_right} and FSDP2 on {theirs_right}."
    return f"{markdown(header, rows)}\n\n{summary}\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(ARCHITECTURES)}")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    parser.add_argument(
        "--timeout", type=float, default=60, help="seconds of waiting that count as a hang"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in ARCHITECTURES]:
        parser.error(f"unknown architectures: {', '.join(unknown)}; --help lists all")

    # Every run gets fresh processes, which are cheap when forked with these already imported.
    multiprocessing.set_forkserver_preload(
        ["benchmarks.sweep_check", "transformers.modeling_utils", "torch._inductor.compile_fx"]
    )
    timeout = arguments.timeout
    launcher = Launcher(timeout=timeout, limit=10 * timeout, start_method="forkserver")
    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / "sweep.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    all_match = True
    for name in arguments.names or ARCHITECTURES:
        for contender in arguments.contenders:
            outcome = results.setdefault(name, {})[contender] = run_one(launcher, name, contender)
            all_match &= contender == "fsdp2" or outcome["result"] == "matches"
            first_line = outcome["message"].partition("\n")[0]
            print(f"{name}: {contender} {outcome['result']}. {first_line}".strip(), flush=True)
            path.write_text(json.dumps(results, indent=2))
            path.with_suffix(".md").write_text(table(results))
    print(f"\n{table(results)}")
    return 0 if all_match else 1


if __name__ == "__main__":
    sys.exit(main())
