"""Run a command so that each Python process under it shards as under run."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

from shardpass.cli.switching import add_switch_options, options_of, rest_of
from shardpass.errors import ShardpassError
from shardpass.integrations.options import Options

_STARTUP = Path(__file__).parents[1] / "startup"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_switch_options(parser)
    parser.add_argument(
        "command", metavar="COMMAND", nargs=argparse.REMAINDER, help="such as accelerate launch ..."
    )


def run(arguments: argparse.Namespace) -> None:
    words = rest_of(arguments, arguments.command)
    if not words:
        raise ShardpassError("Name the command: shardpass exec [options] command [arguments].")
    Options("exec", options_of(arguments))
    flags = [word for word in arguments.as_typed[1 : -len(words)] if word != "--"]
    paths = filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH")))
    variables = {"PYTHONPATH": os.pathsep.join(paths), "SHARDPASS_EXEC": json.dumps(flags)}
    try:
        os.execvpe(words[0], words, {**os.environ, **variables})
    except OSError as error:
        raise ShardpassError(f"{words[0]} cannot be started: {error.strerror}.") from error
