"""Real rank processes, started once and reused by all tests: over gloo, or on GPUs over NCCL."""

import faulthandler
import functools
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

LIMIT_SECONDS = 300
#: Where the ranks keep their tensors. An empty CUDA_VISIBLE_DEVICES gives "cpu" on any machine.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIMULATED = "sim"

_context = multiprocessing.get_context("forkserver")
# Imported once, then forked: a fresh rank would otherwise spend seconds on these.
_preloaded = ["torch", "torch._dynamo", "torch.distributed.tensor"]
if DEVICE == "cpu":
    _preloaded.append("transformers.modeling_utils")
else:  # a process that has started CUDA cannot fork, so the server must only ask the driver
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
_context.set_forkserver_preload(_preloaded)
_pools = {}


def _make_tensors_on_the_gpu():
    # `set_default_device` would add a function mode, and so change what Dynamo traces.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"


def _run_checked(function, kwargs):
    """On the simulated device, a race fails the test that has it."""
    from simulated_device import device, watch

    with watch(device.races) as races:
        result = function(**kwargs)
        gc.collect()
        torch.accelerator.synchronize()
    assert not races, "\n".join(races)
    return result


def _serve(rank, world_size, device, store, connection, path):
    faulthandler.enable(sys.__stderr__)  # or a crash would only say that the process died
    sys.path[:] = path
    from shardpass.capture import payoff
    from shardpass.demo.launch import take_device
    from shardpass.execution.neighbours import EVERYONE
    from shardpass.runtime.transport.buffers import BufferPool
    from shardpass.torch_patches.owners import Tracing

    torch.set_num_threads(1)
    os.environ["LOCAL_RANK"] = str(rank)
    if device == SIMULATED:
        importlib.import_module("simulated_device").install()
    backend = take_device(device, rank, world_size)
    if device == SIMULATED:  # as after init_process_group("nccl"), none for the host's tensors
        backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(
        backend, f"file://{store}", timedelta(seconds=120), world_size=world_size, rank=rank
    )
    if device == "cuda":
        _make_tensors_on_the_gpu()
    BufferPool.poison = True
    payoff.CALLS_BEFORE_A_TRACE = 0  # a test's few calls stand for a long run
    # Tracing makes many objects, and each full collection would scan all that was ever imported.
    gc.freeze()
    gc.set_threshold(50_000)
    while job := connection.recv():
        module, name, kwargs = job
        try:
            function = getattr(importlib.import_module(module), name)
            function = getattr(function, "on_each_rank", function)
            torch.manual_seed(0)
            Tracing.has_seen_a_shard = False  # or an earlier test would hold back all hooks
            EVERYONE.clear()  # or its models would count against this one's budget
            result = _run_checked(function, kwargs) if device == SIMULATED else function(**kwargs)
            connection.send((True, result))
        except BaseException:
            connection.send((False, traceback.format_exc()))
        gc.collect()
        gc.freeze()


class Pool:
    def __init__(self, world_size, device=DEVICE):
        self._folder = tempfile.TemporaryDirectory()
        self._connections, self._processes = [], []
        for rank in range(world_size):
            ours, theirs = _context.Pipe()
            args = (rank, world_size, device, f"{self._folder.name}/store", theirs, sys.path)
            self._processes.append(_context.Process(target=_serve, args=args, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._connections.append(ours)

    def run(self, function, may_die=(), **kwargs):
        """Run a module-level function on every rank, and return its results by rank."""
        for other in _pools.values():
            other.signal(signal.SIGSTOP)  # even idle, each gloo group has a thread that polls
        self.signal(signal.SIGCONT)
        for connection in self._connections:
            connection.send((function.__module__, function.__name__, kwargs))
        try:
            return self._results(may_die)
        except BaseException:
            self.close()  # or the next test would find ranks that are still busy with this one
            raise

    def _results(self, may_die):
        results, failures = {}, []
        waiting = {connection: rank for rank, connection in enumerate(self._connections)}
        deadline = time.monotonic() + LIMIT_SECONDS
        while waiting and (ready := wait(list(waiting), deadline - time.monotonic())):
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    succeeded, results[rank] = connection.recv()
                except (EOFError, ConnectionError):
                    succeeded, results[rank] = rank in may_die, "the process died"
                if not succeeded:
                    failures.append(f"rank {rank}: {results[rank]}")
                    deadline = min(deadline, time.monotonic() + 3)
        if failures or waiting:
            failures += [f"rank {rank} did not finish" for rank in waiting.values()]
            pytest.fail("\n".join(failures), pytrace=False)
        return [results[rank] for rank in sorted(results)]

    def signal(self, number):
        for process in self._processes:
            if process.is_alive():
                os.kill(process.pid, number)

    def is_alive(self):
        return all(process.is_alive() for process in self._processes)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def pool(world_size, device=DEVICE):
    key = world_size, device
    if key not in _pools or not _pools[key].is_alive():
        if key in _pools:
            _pools[key].close()
        _pools[key] = Pool(world_size, device)
    return _pools[key]


def close_pools(device=None):
    for key in [key for key in _pools if device in (None, key[1])]:
        _pools.pop(key).close()


def slow(*values):
    """A case of `parametrize` that runs only with --all."""
    return pytest.param(*values, marks=pytest.mark.slow)


def on_ranks(*world_sizes, device=DEVICE):
    """Run a test's body on every rank of each world. Its arguments must be picklable."""

    def decorate(body):
        @functools.wraps(body)
        def test(**kwargs):
            for world_size in world_sizes:
                pool(world_size, device).run(body, **kwargs)

        test.on_each_rank = body
        return test

    return decorate


on_simulated_device = functools.partial(on_ranks, device=SIMULATED)
