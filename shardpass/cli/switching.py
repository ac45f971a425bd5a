"""The options of `run` and `exec`, and how they turn on the switch."""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

from shardpass.execution.model import ShardedModel
from shardpass.forecast.job import members_named, policies_named
from shardpass.integrations import switch
from shardpass.integrations.options import PerModel
from shardpass.reporting.check import check_call

from .flags import AS_GIVEN, add_options, mesh_shape, precision_of, respell


def add_switch_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--mesh", type=mesh_shape, metavar="RxS", help="R replicas, each sharded over S ranks")
    add("--timeout", type=float, metavar="SECONDS", help="the longest wait for other ranks")
    add("--check", action="store_true", help="compare the first training call with eager code")
    add_options(parser)


def rest_of(arguments: argparse.Namespace, rest: list[str]) -> list[str]:
    """The words after the options, as they were typed."""
    words = arguments.as_typed[len(arguments.as_typed) - len(rest) :]
    return words[1:] if words[:1] == ["--"] else words


def switch_on(arguments: argparse.Namespace) -> None:
    switch.turn_on(options_of(arguments), covers_pytorch=True)
    ShardedModel.before_training = check_call if arguments.check else None


def switch_on_with(words: list[str]) -> None:
    """In a process under `exec`."""
    add_switch_options(parser := argparse.ArgumentParser())
    switch_on(parser.parse_args(respell(words)))


def options_of(given: argparse.Namespace) -> dict[str, Any]:
    """Only those that were given, so that the script's own configuration decides the others."""
    names = (*AS_GIVEN, "recompute", "memory_budget", "optimizer_slots", "timeout")
    options = {name: getattr(given, name) for name in names}
    options |= {
        "policy": PerModel(partial(policies_named, given.policy)) if given.policy else None,
        "ignore": partial(members_named, given.ignore) if given.ignore else None,
        "mixed_precision": precision_of(given),
        "offload": given.offload or None,
    }
    if given.mesh:
        options["mesh"] = given.mesh if given.mesh[0] > 1 else given.mesh[1:]
    if given.backend == "eager":  # the default, which a script's torch_compile=True may change
        del options["backend"]
    return {name: value for name, value in options.items() if value is not None}
