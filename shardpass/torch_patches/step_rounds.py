"""The step of an optimizer that needs unsharded tensors, such as Muon, on a few at a time.

In each round every rank is sent the parameter, gradient and state of some tensors, runs the stock
step on them, and sends the results back. Between steps, state of a parameter's shape is sharded as
the parameter is, and all other state is the same on every rank. So it is saved like any other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardpass import compat
from shardpass.errors import ShardpassError
from shardpass.runtime.consensus.agreement import WRITE, Request
from shardpass.runtime.consensus.group import Group
from shardpass.runtime.session import Session
from shardpass.runtime.shards import Shard, own_slice
from shardpass.runtime.staleness import TO_WEIGHTS, announce
from shardpass.runtime.transport.backends import Message
from shardpass.sharding.boxes import local_box, local_part

from .compat import same_layout
from .shard_tensor import as_shard_tensor
from .twins import groups_with, twin_of
from .unsharded_values import unsharded_of

_ROWS, _COPY, _VALUE = "rows", "copy", "value"
# Optimizers keep this on the host, wherever the parameter is.
_COUNTER = "step"


@dataclass
class _Task:
    shard: Shard
    #: The rank that steps it.
    rank: int
    #: On that rank: the unsharded parameter, with its gradient, and its state.
    param: Any = None
    state: dict[str, Any] = field(default_factory=dict)


@torch.no_grad()
def step_in_rounds(
    optimizer: Optimizer,
    stock_step: Callable[[Optimizer], Any],
    session: Session,
    shards: list[Shard],
    grads: Mapping[int, Tensor],
) -> None:
    """`grads` has each gradient under the id of its parameter."""
    group, name = session.group, type(optimizer).__name__
    size = sum(shard.param.numel() for shard in shards)
    session.meet(f"a step of {name} with {size} gradient elements (every rank must take it)")
    for tasks in rounds(shards, group.link.size):
        own = [task for task in tasks if task.rank == group.link.rank]
        _collect(group, tasks, grads, optimizer.state)
        report: dict[str, Any] = {}
        try:
            state = defaultdict(dict, {task.param: task.state for task in own})
            groups = groups_with(optimizer, {id(task.shard.param): task.param for task in own})
            stock_step(twin_of(optimizer, groups, state))
            report = {
                str(at): _describe(task) for at, task in enumerate(tasks) if task.param is not None
            }
        except Exception as error:
            report = {"error": f"{type(error).__name__}: {error}"}
        reports = {k: v for each in group.share(report, Request(WRITE)) for k, v in each.items()}
        if "error" in reports:
            raise ShardpassError(f"The step of {name} raised {reports['error']}")
        _hand_back(group, tasks, [reports[str(at)] for at in range(len(tasks))], optimizer.state)
    announce(TO_WEIGHTS)


def rounds(shards: Sequence[Shard], ranks: int) -> Iterator[list[_Task]]:
    """Tensors of like size go together, and no rank has more than the largest tensor's worth."""
    ordered = sorted(shards, key=lambda shard: -shard.param.numel())
    tasks, loads = list[_Task](), [0] * ranks
    for shard in ordered:
        if min(loads) + shard.param.numel() > ordered[0].param.numel():
            yield tasks
            tasks, loads = [], [0] * ranks
        rank = loads.index(min(loads))
        loads[rank] += shard.param.numel()
        tasks.append(_Task(shard.with_all_experts(), rank))
    if tasks:
        yield tasks


def _collect(group: Group, tasks: list[_Task], grads: Mapping[int, Tensor], states: Any) -> None:
    link, device = group.link, group.link.pool.device
    sends: list[Message] = []
    receives: list[Message] = []
    views = []

    def fetch(task: _Task, value: Any, is_counter: bool = False) -> Any:
        if isinstance(value, DTensor) and not (value.ndim and _follows(value, task.shard)):
            value = unsharded_of(value)
        if not isinstance(value, DTensor):
            is_moved = isinstance(value, Tensor) and task.rank == link.rank and not is_counter
            return value.to(device) if is_moved else value
        sends.append((task.rank, local_part(value).to(device).contiguous()))
        if task.rank != link.rank:
            return None
        full = torch.empty(task.shard.shape, dtype=value.dtype, device=device)
        for peer in range(link.size):
            views.append(view := own_slice(full, task.shard.dim, peer, link.size))
            receives.append((peer, view.contiguous()))
        return full

    fetched = []
    for task in tasks:
        param = task.shard.param
        state = {k: fetch(task, v, k == _COUNTER) for k, v in states.get(param, {}).items()}
        fetched.append((task, fetch(task, param), fetch(task, grads[id(param)]), state))
    _exchange(group, sends, receives)
    for view, (_, arrived) in zip(views, receives, strict=True):
        if arrived is not view:
            view.copy_(arrived)
    for task, param, grad, state in fetched:
        if task.rank == link.rank:
            task.param = _joined(task.shard, param).detach()
            task.param.grad = _joined(task.shard, grad)
            for key, value in state.items():
                was_sharded = _follows(states[task.shard.param][key], task.shard)
                task.state[key] = _joined(task.shard, value) if was_sharded else value


def _follows(value: Any, shard: Shard) -> bool:
    return isinstance(value, DTensor) and same_layout(value, shard.param)


def _joined(shard: Shard, part: Tensor) -> Tensor:
    """The ranks of a tensor-parallel mesh have the same task, and each does all of it."""
    if shard.split_spec is None or not part.ndim:
        return part
    return unsharded_of(compat.dtensor_with(part, shard.split_spec)).contiguous()


def _describe(task: _Task) -> dict[str, Any]:
    def describe(value: Any) -> list[Any]:
        if not isinstance(value, Tensor):
            return [_VALUE, value]
        kind = _ROWS if value.ndim and value.shape == task.param.shape else _COPY
        return [kind, list(value.shape), str(value.dtype).removeprefix("torch.")]

    return {key: describe(value) for key, value in task.state.items()}


def _hand_back(group: Group, tasks: list[_Task], reports: list[Any], states: Any) -> None:
    link, device = group.link, group.link.pool.device
    sends: list[Message] = []
    receives: list[Message] = []

    def fetch(task: _Task, value: Any, kind: str, shape: Sequence[int], dtype: Any) -> Tensor:
        shard = task.shard
        if task.rank == link.rank:
            value = value.detach().to(device)
            if kind == _ROWS and shard.split_spec is not None and value.ndim:
                like = compat.dtensor_with(value.new_empty(shard.shape), shard.split_spec)
                value = local_box(like).view(value)
            for peer in range(link.size):
                part = own_slice(value, shard.dim, peer, link.size) if kind == _ROWS else value
                sends.append((peer, part.contiguous()))
        shape = shard.own_shape if kind == _ROWS else shape
        receives.append((task.rank, torch.empty(shape, dtype=dtype, device=device)))
        return receives[-1][1]

    arrived = []
    for task, report in zip(tasks, reports, strict=True):
        rows = fetch(task, task.param, _ROWS, (), task.shard.local.dtype)
        state = {
            key: fetch(task, task.state.get(key), kind, about[0], getattr(torch, about[1]))
            for key, (kind, *about) in report.items()
            if kind != _VALUE
        }
        arrived.append((task.shard, rows, state))
    _exchange(group, sends, receives)
    for (shard, rows, state), report in zip(arrived, reports, strict=True):
        local_part(shard.param).copy_(rows)
        increment_version(shard.param)
        for key, (kind, *about) in report.items():
            value = about[0] if kind == _VALUE else state[key]
            if kind != _VALUE:
                value = value.to("cpu" if key == _COUNTER else shard.local.device)
            if kind == _ROWS:
                value = as_shard_tensor(compat.dtensor_with(value, compat.spec_of(shard.param)))
            states[shard.param][key] = value


def _exchange(group: Group, sends: list[Message], receives: list[Message]) -> None:
    flat = ([(peer, tensor.view(-1)) for peer, tensor in each] for each in (sends, receives))
    with group.awaiting(Request(WRITE)) as timeout:
        group.link.exchange(*flat)(timeout)
