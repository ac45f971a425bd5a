"""Runs a function on gathered copies of its operands, and carries its writes back to the shards."""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardpass import compat
from shardpass.errors import ShardpassError
from shardpass.runtime.compat import local_of, version_of
from shardpass.sharding.common_start import meshes_of_copies

from . import digests
from . import unsharded_values as values
from .functions import Kwargs, Traits, call_with, is_recorded, tensors_in
from .gathered_views import base_of, has_no_rows, remember, unsharded
from .rank_scalar import as_rank_scalar


def call_unsharded(
    func: Any,
    traits: Traits,
    args: Any,
    kwargs: Kwargs,
    shared: list[DTensor],
    targets: list[DTensor],
    is_own: bool,
    fetch: Callable[[DTensor], Tensor] | None = None,
) -> Any:
    """Run as if unsharded. With `is_own`, the result may differ by rank, and so is plain.

    `fetch` gives the operands to a rank that is alone.
    """
    first, mesh = shared[0], shared[0].device_mesh
    bases = {id(base): base for base in map(base_of, shared)}
    is_local = all(map(values.is_replicated, bases.values()))
    if not (is_local or fetch):
        digests.meet(mesh, f".{traits.name}()", bases.values())
    # A draw that autograd records, as in dropout, is this rank's own.
    is_own |= traits.is_random and traits.name[-5:] != "_like" and is_recorded(shared)
    gather = fetch or (values.UnshardedForRank.apply if is_own else values.unsharded_of)
    sources = bases
    if is_own and is_recorded(shared) and not fetch:
        # Autograd has a thread for the host too, and collectives from two threads have no order.
        sources = {key: values.on_mesh(base) for key, base in bases.items()}
    gathered = {key: gather(source) for key, source in sources.items()}
    if traits.is_collective:
        gathered = {key: full.contiguous() for key, full in gathered.items()}
    state_of = digests.checksum if traits.is_opaque else version_of
    before = {key: state_of(full) for key, full in gathered.items()}
    seen = {id(tensor): unsharded(tensor, lambda base: gathered[id(base)]) for tensor in shared}
    result = call_with(lambda each: seen.get(id(each), each), func, args, kwargs)
    after = {key: state_of(full) for key, full in gathered.items()}

    def agreed(value: Tensor) -> Tensor:
        """Ranks may be seeded differently, and replicas must stay equal."""
        if traits.is_random:
            for each in (mesh, *meshes_of_copies(base_of(first))):
                value = values.from_first_rank(value, each)
        return value

    written = {id(base_of(target)) for target in targets}
    changed = [key for key in bases if key in written or after[key] != before[key]]
    parts = [local_of(bases[key]) for key in changed]
    if any(compat.share_memory(*pair) for pair in combinations(parts, 2)):
        raise ShardpassError(
            f"{traits.name} writes to two views of one sharded tensor. Write to one at a time."
        )
    if traits.is_opaque:  # it may have changed an operand on some ranks only
        _check_alike(traits, [(bases[key], after[key]) for key in bases])
    elif changed:
        digest = digests.digest_of(traits.name, args, kwargs)
        _check_alike(traits, [(bases[key], digest) for key in changed])
    for key in changed:
        values.write_back(bases[key], agreed(gathered[key]))
    given = {id(tensor): tensor for tensor in tensors_in(*args, *kwargs.values())}
    given |= {id(seen[id(tensor)]): tensor for tensor in shared}
    indices = {id(tensor): index for index, tensor in enumerate(tensors_in(result))}

    def wrap(value: Tensor) -> Tensor:
        if id(value) in given:
            return given[id(value)]
        if compat.share_memory(value, seen[id(first)]):
            view = DTensor.from_local(value, mesh)
            remember(view, first, func, args, kwargs, indices[id(value)])
            return view
        if is_own:
            return as_rank_scalar(value)
        if value.requires_grad:
            return DTensor.from_local(value, mesh)
        if value.shape == first.shape and not has_no_rows(first):
            return values.rows_of(agreed(value), first)
        return DTensor.from_local(agreed(value), mesh)

    return compat.tree_map_only(Tensor, wrap, result)


def _check_alike(traits: Traits, writes: list[tuple[DTensor, digests.Digest]]) -> None:
    """Before any write goes back. A partial sum becomes a copy, which may differ by rank."""
    mesh = None
    for target, digest in writes:
        if values.is_partial(target) or values.is_replicated(target):
            digests.carry(target, digest)
        else:
            digests.note(mesh := target.device_mesh, digest)
    if mesh is not None:
        digests.meet(mesh, f"write by .{traits.name}()")
