"""Runs a function on gathered copies of its operands, and carries its writes back to the shards."""

from __future__ import annotations

from functools import partial
from itertools import combinations
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardpass import compat
from shardpass.passes.errors import ShardpassError
from shardpass.runtime.compat import local_of, version_of

from . import whole_values as values
from .functions import Kwargs, Traits, call_with, is_recorded, tensors_in
from .gathered_views import base_of, has_no_rows, remember, unsharded
from .owners import session_on
from .rank_scalar import as_rank_scalar

_PICKS = ("__getitem__", "select", "narrow")


def call_unsharded(
    func: Any,
    traits: Traits,
    args: Any,
    kwargs: Kwargs,
    shared: list[DTensor],
    targets: list[DTensor],
    is_own: bool,
) -> Any:
    """Run as if unsharded. With `is_own`, the result may differ by rank, and so is plain."""
    first, mesh = shared[0], shared[0].device_mesh
    bases = {id(base): base for base in map(base_of, shared)}
    is_local = all(map(values.is_replicated, bases.values())) or compat.is_tracing()
    if not is_local and (session := session_on(mesh)):
        action = f".{traits.name}() of a value from sharded tensors"
        if is_recorded(shared) and not is_own and traits.name in _PICKS:
            # The result counts as the same on all ranks, and its gradient too.
            action += f" with {[arg for arg in args if not tensors_in(arg)]}"
        session.meet(f"{action} (a collective: every rank must do it)")
    # A draw that autograd records, as in dropout, is this rank's own.
    is_own |= traits.is_random and traits.name[-5:] != "_like" and is_recorded(shared)
    gather = values.WholeForRank.apply if is_own else values.whole_of
    wholes = {key: gather(base) for key, base in bases.items()}
    versions = {key: version_of(whole) for key, whole in wholes.items()}
    seen = {id(tensor): unsharded(tensor, lambda base: wholes[id(base)]) for tensor in shared}
    result = call_with(lambda each: seen.get(id(each), each), func, args, kwargs)
    # Ranks may be seeded differently, and replicas must stay equal.
    agreed = partial(values.from_first_rank, mesh=mesh) if traits.is_random else lambda each: each
    written = {id(base_of(target)) for target in targets}
    changed = [k for k, whole in wholes.items() if k in written or version_of(whole) != versions[k]]
    parts = [local_of(bases[key]) for key in changed]
    if any(compat.share_memory(*pair) for pair in combinations(parts, 2)):
        raise ShardpassError(
            f"{traits.name} writes to two views of one sharded tensor. Write to one at a time."
        )
    for key in changed:
        values.write_back(bases[key], agreed(wholes[key]))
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
