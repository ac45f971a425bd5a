"""`shard_compile`: check, agree with the other ranks, and only then change the model."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from . import libraries
from .capture.rewrites import checked_switches
from .checkpoint.pretrained import gather_on_save
from .errors import ShardpassError, unit_label
from .execution.controls import add_controls
from .execution.edits import allow_edits
from .execution.model import ShardedModel
from .execution.neighbours import EVERYONE
from .options import Settings, checked, is_auto, settings_from
from .passes.ir.plan import Plan, Recompute, UnitOptions
from .passes.pipeline import StepPass, name_of
from .runtime.compat import timeout_of
from .runtime.consensus.rendezvous import Rendezvous
from .runtime.session import Session
from .sharding.capacity import allocated_beside, automatic_budget, expand_segments
from .sharding.casts import add_casts
from .sharding.experts import with_expert_parallel
from .sharding.mesh import device_of, resolve_mesh, shard_dim
from .sharding.parameters import shard_parameters, shared_buffers
from .sharding.placement import PlacementFn
from .sharding.quantized import taken_apart
from .sharding.structure import check_splits, ignored_tensors, plan_with_casts
from .torch_patches.digests import label
from .torch_patches.optimizers import retire
from .torch_patches.process_groups import named_group
from .torch_patches.shard_tensor import as_shard_tensor

Model = TypeVar("Model", bound=nn.Module)

#: Added by the layers above, for libraries that would mishandle shards.
AFTER_SHARDING: list[Callable[[], None]] = []
_sessions: WeakKeyDictionary[dist.ProcessGroup, dict[str, Session]] = WeakKeyDictionary()


def shard_compile(
    model: Model,
    *,
    policy: Any = None,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | None = None,
    prefetch: int | None = None,
    recompute: Recompute = None,
    memory_budget: int | str | None = None,
    optimizer_slots: int = 2,
    mixed_precision: Any = None,
    offload: bool = False,
    ignore: Iterable[nn.Module | nn.Parameter] = (),
    backend: str = "eager",
    fullgraph: bool = False,
    timeout: float | None = None,
    passes: Sequence[StepPass] | None = (),
    shard_placement_fn: PlacementFn | None = None,
    expert_parallel: int | Literal["auto"] | None = None,
    context_parallel: int | None = None,
    disable: Collection[str] | None = (),
) -> Model:
    """Shard a model's parameters in place, and return it. Every rank of the mesh calls this.

    The first call of the model captures its graphs and inserts the collectives.

    Args:
        model: a module, or as for FSDP2 a list of modules, which become one unit.
        policy: which modules are shard units: a callback, a module class, a name pattern, a
            collection of those, `by_size(n)`, or an FSDP wrap policy. `None`: the planner decides.
        mesh: the ranks to shard over, or with two dimensions (replicate, shard). `None`: all; a
            process group is started if there is none.
        reshard_after_forward: free unsharded weights after forward, and gather again for backward.
        prefetch: how many gathers may run ahead.
        recompute: run each unit but the root again in backward, instead of saving activations.
            "cheap": keep what matmuls and attention make, and run a wide loss in chunks.
        memory_budget: a rank's peak tensor memory, in bytes or as text such as "12GiB".
            "auto": what the device has free, less a reserve; the least over the ranks.
        optimizer_slots: the copies of each trainable shard that the optimizer keeps.
        mixed_precision: a `torch.distributed.fsdp.MixedPrecisionPolicy`.
        offload: keep shards and their gradients in host memory.
        ignore: modules or parameters that are neither sharded nor reduced.
        backend: what runs the compute between communication nodes.
        fullgraph: raise instead of running any part eagerly.
        timeout: seconds after which a wait for other ranks is an error. `None`: the group's.
        passes: functions `fn(graph, context)` that edit each step graph; see `shardpass.ir`.
        shard_placement_fn: gives a parameter's `Shard(dim)`, as for FSDP2. For `None`, the
            dimension is 0 unless that would need much padding.
        expert_parallel: how many ranks divide each layer's experts among them, so that tokens
            travel instead of weights. "auto": wherever that moves fewer bytes.
        context_parallel: how many neighbouring ranks pass the same batch, and share its positions.
        disable: the names of rewrites to turn off, or "capture" to run the model eagerly.

    Raises:
        ShardpassError: on every rank if any has bad input, with the model left as it was.
    """
    arguments = dict(locals())
    if isinstance(model, list) and model and all(isinstance(m, nn.Module) for m in model):
        shard_compile(**arguments | {"model": nn.ModuleList(model), "policy": policy or [model]})
        return model
    if not isinstance(model, nn.Module):
        raise ShardpassError(f"shard_compile takes an nn.Module, not a {type(model).__name__}.")
    checked({"timeout": timeout}, "shard_compile")
    mesh = resolve_mesh(mesh, model)
    process_group, device = mesh.get_group(shard_dim(mesh)), device_of(mesh)
    timeout = timeout or timeout_of(process_group, device)
    rendezvous = Rendezvous(mesh, device, timeout, named_group)
    changes = ExitStack()
    try:
        place = process_group.rank(), process_group.size()
        settings = settings_from(arguments | {"timeout": timeout}, *place)
        disabled = checked_switches(disable, settings)
        options = UnitOptions(reshard_after_forward, prefetch, recompute, mixed_precision, offload)
        left_alone = ignored_tensors(model, ignore)
        ignored = {id(tensor) for tensor in left_alone}
        changes.enter_context(taken_apart(model, ignored))
        plan, casts = plan_with_casts(
            model, policy, options, ignored, process_group.size(), shard_placement_fn, mesh
        )
        check_splits(model, plan, mesh)
        libraries.check(model, plan)
        plan = replace(plan, replicas=mesh.size() // process_group.size(), disabled=disabled)
        plan = with_expert_parallel(plan, expert_parallel or 1)
    except Exception as error:
        with changes:
            rendezvous.exchange("plan", {"error": str(error)})
            raise

    with changes:
        sessions = _sessions.setdefault(rendezvous.home, {})
        session = sessions.get(rendezvous.key)
        is_connected = session is not None and not session.group.failure
        summary = _summary(model, plan, settings, ignored, is_auto(memory_budget))
        if not _agree(rendezvous, summary, is_connected) or session is None:
            session = sessions[rendezvous.key] = Session(rendezvous.connect())
        session.group.admit(timeout)
        if memory_budget is not None:
            expand_segments(device)
        if is_auto(memory_budget):
            others = (shard.param for other in EVERYONE for shard in other.engine.shards.values())
            tensors = set(chain(model.parameters(), model.buffers(), others))
            budget = automatic_budget(device, tensors, session.group)
            beside = allocated_beside(device, tensors)
            settings = replace(settings, memory_budget=budget, beside_budget=beside)
        shards = shard_parameters(model, plan, mesh, session.group, ignored)
    for module, precision in casts.items():
        add_casts(module, precision)
    name = str(rendezvous.number)
    state = ShardedModel(model, name, plan, settings, mesh, session, shards.values(), left_alone)
    state.take_over()
    add_controls(state)
    retire(shards)
    allow_edits(model)
    libraries.adapt(model)
    gather_on_save(model)
    for adapt in AFTER_SHARDING:
        adapt()
    for shard in shards.values():
        label(as_shard_tensor(shard.param), shard.name)
    return model


def _summary(
    model: nn.Module, plan: Plan, settings: Settings, ignored: set[int], has_auto_budget: bool
) -> list[str]:
    """What must be the same on all ranks, as lines that an error can quote."""
    # Budgets may differ, but only a model with one measures the link, which is a collective.
    budget = "a memory_budget" if settings.memory_budget else "no memory_budget"
    lines = ['memory_budget="auto"' if has_auto_budget else budget]
    lines.append(f"the passes {[name_of(run) for run in settings.passes]}")
    lines.append(f"disable={sorted(plan.disabled)}")
    lines.append(f"expert_parallel={plan.expert_parallel!r}")
    lines.append(f"context_parallel={settings.context_parallel}")
    for unit in plan.units:
        label = f"unit {unit_label(unit.name)!r}"
        lines.append(f"{label} with {unit.options}")
        lines += [f"{w.name} of shape {w.shape} and {w.dtype} in {label}" for w in unit.weights]
    weights = [weight for unit in plan.units for weight in unit.weights]
    lines += [f"{w.name} split on dimension {w.dim}" for w in weights]
    lines += [f"{w.name} placed on {w.parts} ranks" for w in weights if w.parts > 1]
    lines += [f"{name} on the meta device" for name, p in model.named_parameters() if p.is_meta]
    buffers = shared_buffers(model, ignored).items()
    return lines + [f"buffer {n} of shape {tuple(b.shape)} and {b.dtype}" for n, b in buffers]


def _agree(rendezvous: Rendezvous, summary: list[str], is_connected: bool) -> bool:
    """Raise unless all ranks have the same plan. Returns whether all are still connected."""
    fingerprint = hashlib.sha256("\n".join(summary).encode()).hexdigest()
    messages = rendezvous.exchange("plan", {"plan": fingerprint, "connected": is_connected})
    for rank, message in messages.items():
        if "error" in message:
            raise ShardpassError(f"shard_compile failed on rank {rank}: {message['error']}")
    if any(message["plan"] != fingerprint for message in messages.values()):
        (first, expected), *others = rendezvous.exchange("summary", summary).items()
        for rank, lines in others:
            for ours, theirs in zip_longest(expected, lines, fillvalue="nothing more"):
                if ours != theirs:
                    raise ShardpassError(
                        f"The ranks differ: rank {first} has {ours}, where rank {rank} has "
                        f"{theirs}. Use the same model, policy and options on every rank."
                    )
    return all(message["connected"] for message in messages.values())
