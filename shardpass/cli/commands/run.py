"""Run a script with shardpass in place of DDP or FSDP."""

from __future__ import annotations

import argparse
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from threading import Event

from shardpass.api import AFTER_SHARDING
from shardpass.cli.switching import add_switch_options, rest_of, switch_on
from shardpass.errors import ShardpassError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", "--module", action="store_true", help="SCRIPT names a module, as for python -m")
    add_switch_options(parser)
    add("script", metavar="SCRIPT", nargs=argparse.REMAINDER, help="and the script's arguments")


def run(arguments: argparse.Namespace) -> None:
    words = rest_of(arguments, arguments.script)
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

    switch_on(arguments)
    sharded = Event()
    AFTER_SHARDING.append(sharded.set)
    try:
        if arguments.module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except ShardpassError as error:
        sys.excepthook(type(error), error, error.__traceback__)  # the script's line matters
        raise SystemExit(1) from None
    finally:
        AFTER_SHARDING.remove(sharded.set)
    if not sharded.is_set():
        print(
            f"shardpass: {script} gave no model to DDP, fully_shard, Accelerate or a Trainer, so "
            "nothing was sharded. If it starts its own ranks, use shardpass exec.",
            file=sys.stderr,
        )
