"""Run an Accelerate, Trainer or TRL script with shardpass in place of DDP."""

from __future__ import annotations

import argparse
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from shardpass.cli.flags import AS_GIVEN, add_options, mesh_shape, precision_of
from shardpass.errors import ShardpassError
from shardpass.execution.model import ShardedModel
from shardpass.forecast.job import members_named, policy_from_text
from shardpass.integrations.options import PerModel
from shardpass.reporting.check import check_call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", "--module", action="store_true", help="SCRIPT names a module, as for python -m")
    add("--mesh", type=mesh_shape, metavar="RxS", help="R replicas, each sharded over S ranks")
    add("--timeout", type=float, metavar="SECONDS", help="the longest wait for other ranks")
    add("--check", action="store_true", help="compare the first training call with eager code")
    add_options(parser)
    add("script", metavar="SCRIPT", nargs=argparse.REMAINDER, help="and the script's arguments")


def run(arguments: argparse.Namespace) -> None:
    words = arguments.as_typed[len(arguments.as_typed) - len(arguments.script) :]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise ShardpassError("Name the script: shardpass run [options] script.py [arguments].")
    script = words[0]
    if not arguments.module and not Path(script).is_file():
        raise ShardpassError(f"{script} is no file. Give a script's path, or a module after -m.")
    # As under `python script.py`: its neighbours can be imported, and a policy may be one of them.
    sys.argv = words
    sys.path.insert(0, str(Path.cwd() if arguments.module else Path(script).resolve().parent))
    if arguments.module and not find_spec(script.partition(".")[0]):
        raise ShardpassError(f"There is no module {script!r}. Install it, or give a script's path.")

    from shardpass.integrations import accelerate

    accelerate.enable(**_options(arguments))
    ShardedModel.before_training = check_call if arguments.check else None
    try:
        if arguments.module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except ShardpassError as error:
        sys.excepthook(type(error), error, error.__traceback__)  # the script's line matters
        raise SystemExit(1) from None
    if not accelerate.has_sharded():
        print(
            f"shardpass: {script} gave no model to Accelerate or a Trainer, so nothing was "
            "sharded. In a loop of your own, call shardpass.shard_compile(model).",
            file=sys.stderr,
        )


def _options(given: argparse.Namespace) -> dict[str, Any]:
    def policy(model: nn.Module) -> list[Any] | None:
        return [policy_from_text(text, model) for text in given.policy] or None

    def ignore(model: nn.Module) -> list[Any]:
        return [member for pattern in given.ignore for member in members_named(pattern, model)]

    names = (*AS_GIVEN, "recompute", "memory_budget", "optimizer_slots", "offload", "timeout")
    options = {name: getattr(given, name) for name in names}
    options |= {
        "policy": PerModel(policy),
        "ignore": ignore,
        "mixed_precision": precision_of(given),
    }
    if given.mesh:
        options["mesh"] = given.mesh if given.mesh[0] > 1 else given.mesh[1:]
    if given.backend == "eager":  # the default, which a script's torch_compile=True may change
        del options["backend"]
    return {name: value for name, value in options.items() if value is not None}
