"""Parses the command line, and runs the module of `commands` that it names."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

from shardpass.errors import ShardpassError
from shardpass.reporting.summary import one_line

from . import commands
from .flags import respell


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {one_line(message)}. See {self.prog} --help.\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="shardpass", description="Fully sharded data-parallel training, built as a compiler."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    words = list(sys.argv[1:] if argv is None else argv)
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        summary = (command.__doc__ or "").strip().partition("\n")[0]
        subparser = subparsers.add_parser(found.name, help=summary, description=summary)
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    arguments = parser.parse_args(respell(words), argparse.Namespace(as_typed=words))
    try:
        arguments.run(arguments)
    except ShardpassError as error:
        print(f"shardpass: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
