"""Starts the default process group from a launcher's variables, and ends it with the process."""

from __future__ import annotations

import atexit
import os
from contextlib import nullcontext
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardpass.errors import ShardpassError
from shardpass.runtime import compat
from shardpass.runtime.consensus.connections import INTERFACE_ADVICE
from shardpass.runtime.consensus.group import ABANDONED
from shardpass.runtime.consensus.rendezvous import MOST_DIRECT_RANKS
from shardpass.runtime.consensus.stores import Meeting


class Launcher(NamedTuple):
    """The names of its variables."""

    rank: str
    size: str
    local_rank: str


_TORCHRUN = Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK")
_SRUN = Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
# The innermost first: srun may start mpirun, and either may start torchrun. PMI is MPICH's.
_LAUNCHERS = (
    _TORCHRUN,
    Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    _SRUN,
)


def start_process_group() -> None:
    """From the variables of torchrun, srun or mpirun, or else a world of one."""
    launcher = _launcher()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    backend = "gloo"
    if accelerator is not None and accelerator.type in dist.Backend.default_device_backend_map:
        torch.accelerator.set_device_index(_device_index(launcher or _TORCHRUN, accelerator.type))
        backend = f"cpu:gloo,{accelerator.type}:{dist.get_default_backend_for_device(accelerator)}"
    if launcher is None:
        join_process_group(backend, dist.HashStore(), rank=0, size=1)
        return
    rank, size = int(os.environ[launcher.rank]), int(os.environ[launcher.size])
    if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        raise ShardpassError(
            f"This is process {rank} of {size}, by {launcher.rank} and {launcher.size}, but it "
            "cannot find the others. Export MASTER_ADDR, with the first process's host, and "
            "MASTER_PORT, with a free port there. Or start one torchrun on each host. To train "
            'each process by itself, first call init_process_group("gloo", '
            "store=torch.distributed.HashStore(), rank=0, world_size=1)."
        )
    join_process_group(backend, *next(dist.rendezvous("env://", rank, size)))


def join_process_group(
    backend: str, store: dist.Store, rank: int, size: int, timeout: float | None = None
) -> None:
    """Start the default group, which ends with the process."""
    # Left to itself, NCCL would take 10 minutes.
    timeout = max(timeout or 0, dist.constants.default_pg_timeout.total_seconds())
    # After a restart by torchrun, PyTorch itself would read the dead ranks' addresses.
    store = Meeting(dist.PrefixStore("shardpass/start", store), range(size), rank, timeout).store
    limit = timedelta(seconds=timeout)
    try:
        with compat.lazy_gloo() if size > MOST_DIRECT_RANKS else nullcontext():
            dist.init_process_group(backend, timeout=limit, store=store, rank=rank, world_size=size)
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise ShardpassError(
            f"Rank {rank} could not connect ({error}). {INTERFACE_ADVICE}"
        ) from error
    atexit.register(_stop_process_group)


def _launcher() -> Launcher | None:
    found = list(_LAUNCHERS)
    # A batch script has these too, though it is one process.
    if "SLURM_STEP_ID" not in os.environ and os.environ.get("ENVIRONMENT") != "BATCH":
        found.append(_SRUN._replace(size="SLURM_NTASKS"))
    for launcher in found:
        if launcher.rank in os.environ and launcher.size in os.environ:
            is_alone = launcher is not _TORCHRUN and os.environ[launcher.size] == "1"
            return None if is_alone else launcher
    return None


def _device_index(launcher: Launcher, device_type: str) -> int:
    count = torch.accelerator.device_count()
    # srun with PMI has no local rank of MPI's.
    name = launcher.local_rank
    if launcher is not _TORCHRUN and name not in os.environ:
        name = _SRUN.local_rank
    index = int(os.environ.get(name, 0))
    if count == 1 and launcher is not _TORCHRUN:  # as with --gpus-per-task=1
        return 0
    if index >= count:
        raise ShardpassError(
            f"{name} is {index}, but this host has {count} {device_type} device(s). Start one "
            f"process for each, as with --nproc-per-node {count}. To train on the CPU instead, "
            'call torch.distributed.init_process_group("gloo") first.'
        )
    return index


def _stop_process_group() -> None:
    if dist.group.WORLD in ABANDONED:  # an orderly end would wait for the rank that was lost
        compat.abort_all_groups()
    elif dist.is_initialized():
        dist.destroy_process_group()
