"""Predict a job's memory, traffic and step time, with no GPU and no weights."""

from __future__ import annotations

import argparse
import json
import math
import sys
import warnings
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial

from shardpass.cli.flags import (
    AS_GIVEN,
    DTYPES,
    add_options,
    count,
    mesh_shape,
    precision_of,
    size_in_bytes,
)
from shardpass.errors import ShardpassError
from shardpass.forecast import limits
from shardpass.forecast.job import Job
from shardpass.forecast.maximum import maximize
from shardpass.forecast.models import Blueprint
from shardpass.forecast.verdict import forecast
from shardpass.options import is_auto
from shardpass.passes.estimates.hardware import MACHINES
from shardpass.reporting.files import check_writable, write_text
from shardpass.reporting.summary import one_line
from shardpass.sharding.capacity import AUTO_RESERVE

_SLOTS = {"adamw": 2, "adam": 2, "amsgrad": 3, "sgd": 0, "momentum": 1, "rmsprop": 1, "adagrad": 1}
#: For each flag: the field of `Hardware`, the flag's unit in the field's, and its meaning.
_RATES = {
    "tflops": ("flops_per_second", 1e12, "of matmuls, in the dtype that the model uses"),
    "memory_bandwidth": ("memory_bytes_per_second", 1e9, "in GB/s"),
    "link_bandwidth": ("link_bytes_per_second", 1e9, "GB/s that a rank receives in a gather"),
    "link_latency": ("link_latency", 1e-6, "microseconds that the smallest gather takes"),
    "replica_bandwidth": ("replica_bytes_per_second", 1e9, "GB/s between the replicas of a mesh"),
    "host_bandwidth": ("host_bytes_per_second", 1e9, "GB/s between host and device, for offload"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    forms = "a Hugging Face name, a folder, a config.json, or package.module:factory"
    parser.add_argument("model", metavar="MODEL", help=forms)
    _add_job(parser.add_argument_group("the job"))
    add_options(parser)
    _add_hardware(parser.add_argument_group("hardware", "Rates are those reached, not peaks."))
    add = parser.add_argument_group("output").add_argument
    add("--json", nargs="?", const="-", metavar="FILE", help="without FILE, instead of the text")
    add("--html", metavar="FILE", help="the full report, as one page")
    add("--dot", metavar="FILE", help="the graphs, for Graphviz")
    add("--no-advice", action="store_true", help="do not search for what would make it fit")


def _add_job(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--world-size", type=partial(count, 1, limits.RANKS), metavar="N", help="how many ranks")
    add("--mesh", type=mesh_shape, metavar="RxS", help="R replicas, each sharded over S ranks")
    batch, seq = partial(count, 1, limits.BATCH), partial(count, 1, limits.SEQUENCE)
    add("--batch", type=batch, default=1, metavar="B", help="for each rank and call; default: 1")
    add("--seq", type=seq, metavar="T", help="the length of a sequence")
    add("--maximize", choices=("seq", "batch"), help="find the largest that fits")
    add("--dtype", choices=DTYPES, help="of the weights; default: float32, or the factory's")
    add("--optimizer", type=str.lower, choices=_SLOTS, default="adamw", help="default: adamw")
    add("--accumulate", action="store_true", help="gradients exist already, as in accumulation")
    add("--padded", action="store_true", help="the batch has an attention mask with padding")
    add("--outside-loss", action="store_true", help="the loop takes logits, and computes the loss")


def _add_hardware(group: argparse._ArgumentGroup) -> None:
    add, presets = group.add_argument, [*MACHINES, "CPU"]
    add("--hardware", type=str.upper, choices=presets, default="H100", help="default: H100")
    add("--device-memory", type=size_in_bytes, metavar="SIZE")
    add("--devices-per-node", type=partial(count, 1, limits.RANKS), metavar="N")
    for name, (_, _, meaning) in _RATES.items():
        add(f"--{name.replace('_', '-')}", type=_rate, metavar="X", help=meaning)


def run(arguments: argparse.Namespace) -> None:
    try:
        _plan(arguments)
    except ShardpassError as error:
        raise ShardpassError(one_line(str(error))) from error
    except SystemExit as error:
        # With a status of 0, a script would take the missing plan for a success.
        problem = (
            f"The code of {arguments.model} or of its policy raised SystemExit({error.code!r}), "
            "so there is no plan. Remove that exit."
        )
        raise ShardpassError(one_line(problem)) from error


def _plan(arguments: argparse.Namespace) -> None:
    if "-" in (arguments.html, arguments.dot):
        raise ShardpassError("--html and --dot take a file. Only --json prints instead.")
    for path in (arguments.html, arguments.dot, arguments.json):
        if path not in (None, "-"):
            check_writable(path)
    # A model's own prints and warnings must not come between the plan and a program that reads it.
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        job, what = _job(arguments), arguments.maximize
        outcome = maximize(job, what) if what else forecast(job, not arguments.no_advice)
    if arguments.html:
        outcome.report.save_html(arguments.html)
    if arguments.dot:
        write_text(arguments.dot, outcome.report.to_dot())
    as_json = json.dumps(outcome.to_dict(), indent=2, default=str)
    if arguments.json not in (None, "-"):
        write_text(arguments.json, as_json + "\n")
    print(as_json if arguments.json == "-" else outcome)


def _job(given: argparse.Namespace) -> Job:
    if not (given.world_size or given.mesh):
        raise ShardpassError("Give the number of ranks with --world-size, or with --mesh.")
    replicas, shards = given.mesh or (1, given.world_size)
    if given.world_size not in (None, replicas * shards):
        raise ShardpassError(
            f"--mesh {replicas}x{shards} has {replicas * shards} ranks, and --world-size is "
            f"{given.world_size}. Leave one of them out."
        )
    limits.check("The number of ranks", replicas * shards, limits.RANKS)
    limits.check("--batch times --seq", given.batch * (given.seq or 1), limits.TOKENS)
    machine = MACHINES.get(given.hardware)
    if machine and given.devices_per_node:
        machine = replace(machine, devices_per_node=given.devices_per_node)
    rates = {
        field: getattr(given, name) * unit
        for name, (field, unit, _) in _RATES.items()
        if getattr(given, name)
    }
    slots = _SLOTS[given.optimizer] if given.optimizer_slots is None else given.optimizer_slots
    capacity = given.device_memory or (machine.memory if machine else 0)
    budget = given.memory_budget
    if is_auto(budget) and not capacity:
        raise ShardpassError("--memory-budget auto needs the size of a device: --device-memory.")
    return Job(
        Blueprint(given.model),
        shards,
        replicas,
        given.batch,
        given.seq,
        machine,
        rates | {"narrow_speedup": 1.0} if given.tflops else rates,
        capacity=capacity or None,
        has_mesh=bool(given.mesh),
        dtype=DTYPES.get(given.dtype),
        accumulates=given.accumulate,
        is_padded=given.padded,
        has_outside_loss=given.outside_loss,
        policy=given.policy,
        ignore=given.ignore,
        recompute=given.recompute,
        mixed_precision=precision_of(given),
        offload=given.offload,
        memory_budget=int(capacity * (1 - AUTO_RESERVE)) if is_auto(budget) else budget,
        options={name: getattr(given, name) for name in AS_GIVEN} | {"optimizer_slots": slots},
    )


def _rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 1e-6 <= rate <= 1e9:
        raise argparse.ArgumentTypeError(f"{text!r:.40} is no number from 1e-6 to 1e9")
    return rate
