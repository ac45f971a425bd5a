"""Lets optimizers that need whole tensors, such as Muon, step on a few at a time.

In each round every rank is sent the parameter, gradient and state of some tensors, runs the stock
step on them, and sends the results back. Between steps, state of a parameter's shape is sharded as
the parameter is, and all other state is the same on every rank. So it is saved like any other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from inspect import isfunction
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardpass import compat
from shardpass.passes.errors import ShardpassError
from shardpass.runtime.consensus.agreement import WRITE, Request
from shardpass.runtime.consensus.group import Group
from shardpass.runtime.shards import Shard, own_slice
from shardpass.runtime.transport.backends import Message
from shardpass.sharding.boxes import local_box, local_part

from .compat import same_layout
from .owners import Owner, Touches, session_on
from .shard_tensor import ShardTensor, mark
from .whole_values import whole_of

#: Steps that treat each parameter on its own. Of an unknown one, that cannot be assumed.
_STEPS = {
    ("torch", "Muon.step"),
    ("torch", "Adafactor.step"),
    ("transformers", "Adafactor.step"),
    ("bitsandbytes", "Optimizer8bit.step"),
}
_ROWS, _COPY, _VALUE = "rows", "copy", "value"
# Optimizers keep this on the host, wherever the parameter is.
_COUNTER = "step"


def known_base(kind: type) -> Any:
    """The nearest class whose step needs whole tensors, if there is one."""
    for base in kind.__mro__:
        step = getattr(base, "step", None)
        if isfunction(step) and (step.__module__.partition(".")[0], step.__qualname__) in _STEPS:
            return base
    return None


def _stock_step(optimizer: Optimizer) -> Any:
    """Without the hooks, which have run."""
    step = known_base(type(optimizer)).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


@cache
def _with_inner_step(kind: type) -> type:
    """For a subclass with a step of its own, whose `super().step()` then leads here."""

    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return _stock_step(self)(*_arguments(self, (self, *args), kwargs))

    inner = type("WholeSteps", (known_base(kind),), {"step": step})
    return type(kind.__name__, (kind, inner), {})


def with_whole_steps(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments that the step is to have instead."""
    kind: Any = type(optimizer)
    if known_base(kind) is kind:
        return _arguments(optimizer, args, kwargs), {}
    twin: Any = object.__new__(_with_inner_step(kind))
    twin.__dict__ = vars(optimizer)
    return (twin, *args[1:]), kwargs


def _arguments(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """For a stock step that leaves the shards to its closure, which runs after all hooks."""
    closure = kwargs.get("closure", args[1] if args[1:] else None)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    by_session = _shards_of(params)
    sharded = {id(shard.param) for shards in by_session.values() for shard in shards}

    def step_shards() -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        # bitsandbytes finds the parameters that keep 32-bit state by their identity.
        getattr(optimizer, "check_overrides", lambda: None)()
        with torch.no_grad():
            for session, shards in by_session.items():
                _step(optimizer, session, [s for s in shards if s.param.grad is not None])
        Touches.count += 1
        twin.param_groups = _twin(optimizer, rest, None).param_groups  # hooks may have changed them
        return loss

    rest = {id(param): param for param in params if id(param) not in sharded}
    twin = _twin(optimizer, rest, optimizer.state)
    return twin, step_shards


def _shards_of(params: list[Tensor]) -> dict[Owner, list[Shard]]:
    meshes = dict.fromkeys(p.device_mesh for p in params if type(p) is ShardTensor)
    found = {}
    for session in dict.fromkeys(filter(None, map(session_on, meshes))):
        known = {id(s.param): s for engine in session.engines() for s in engine.shards.values()}
        found[session] = [known[id(param)] for param in params if id(param) in known]
    return found


def _twin(optimizer: Optimizer, params: Mapping[int, Tensor], state: Any) -> Optimizer:
    """Has `params` in place of those with these ids, and no gradient in all other places."""
    twin, idle = object.__new__(type(optimizer)), torch.empty(0, 0)
    groups = [
        {**group, "params": [params.get(id(param), idle) for param in group["params"]]}
        for group in optimizer.param_groups
    ]
    vars(twin).update(vars(optimizer), param_groups=groups, state=state)
    return twin


@dataclass
class _Task:
    shard: Shard
    #: The rank that steps it.
    rank: int
    #: On that rank: the whole parameter, with its gradient, and its state.
    param: Any = None
    state: dict[str, Any] = field(default_factory=dict)


def _step(optimizer: Optimizer, session: Owner, shards: list[Shard]) -> None:
    group, name = session.group, type(optimizer).__name__
    size = sum(shard.param.numel() for shard in shards)
    session.meet(f"a step of {name} with {size} gradient elements (every rank must take it)")
    for tasks in rounds(shards, group.link.size):
        own = [task for task in tasks if task.rank == group.link.rank]
        _collect(group, tasks, optimizer.state)
        report: dict[str, Any] = {}
        try:
            state = defaultdict(dict, {task.param: task.state for task in own})
            twin = _twin(optimizer, {id(task.shard.param): task.param for task in own}, state)
            _stock_step(optimizer)(twin)
            report = {
                str(at): _describe(task) for at, task in enumerate(tasks) if task.param is not None
            }
        except Exception as error:
            report = {"error": f"{type(error).__name__}: {error}"}
        reports = {k: v for each in group.share(report, Request(WRITE)) for k, v in each.items()}
        if "error" in reports:
            raise ShardpassError(f"The step of {name} raised {reports['error']}")
        _hand_back(group, tasks, [reports[str(at)] for at in range(len(tasks))], optimizer.state)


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


def _collect(group: Group, tasks: list[_Task], states: Any) -> None:
    link, device = group.link, group.link.pool.device
    sends: list[Message] = []
    receives: list[Message] = []
    views = []

    def fetch(task: _Task, value: Any, is_counter: bool = False) -> Any:
        if isinstance(value, DTensor) and not (value.ndim and _follows(value, task.shard)):
            value = whole_of(value)
        if not isinstance(value, DTensor):
            is_moved = isinstance(value, Tensor) and task.rank == link.rank and not is_counter
            return value.to(device) if is_moved else value
        sends.append((task.rank, local_part(value).to(device).contiguous()))
        if task.rank != link.rank:
            return None
        whole = torch.empty(task.shard.shape, dtype=value.dtype, device=device)
        for peer in range(link.size):
            views.append(view := own_slice(whole, task.shard.dim, peer, link.size))
            receives.append((peer, view.contiguous()))
        return whole

    fetched = []
    for task in tasks:
        param = task.shard.param
        state = {k: fetch(task, v, k == _COUNTER) for k, v in states.get(param, {}).items()}
        fetched.append((task, fetch(task, param), fetch(task, param.grad), state))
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
    return whole_of(compat.dtensor_with(part, shard.split_spec)).contiguous()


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
            is_rows = kind == _ROWS
            states[shard.param][key] = (
                mark(compat.dtensor_like(value, shard.param)) if is_rows else value
            )


def _exchange(group: Group, sends: list[Message], receives: list[Message]) -> None:
    flat = ([(peer, tensor.view(-1)) for peer, tensor in each] for each in (sends, receives))
    with group.awaiting(Request(WRITE)) as timeout:
        group.link.exchange(*flat)(timeout)
