"""Before the ranks of a group share a graph's work, they make sure that it is the same work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardpass.capture.stand_in import StandIn
from shardpass.errors import ShardpassError
from shardpass.passes.ir.rng import get_rng_state
from shardpass.runtime.consensus.control import digest
from shardpass.runtime.consensus.group import Group
from shardpass.runtime.positions import claims_of, neighbours

# A large tensor is read in this many pieces, so that the casts need little memory.
_PIECES, _SMALLEST_PIECE = 32, 2**11
# Some kernels add in an order of their own, so ranks may differ by rounding.
_LEAST_TOLERANCE = 1e-5
_LARGEST = 1e9


@dataclass
class Ballot:
    """The payload of the vote before a graph that shares positions."""

    group: Group
    ranks: int
    #: What the ranks of a group must have in common, and what all must, if tokens travel too.
    claim: str
    everyones: str | None
    #: The graph's inputs, or the gradients of its results.
    values: Iterable[Any]
    #: In forward: where it runs.
    device: torch.device | None = None

    def __call__(self, objection: Callable[..., str | None]) -> bool:
        tensors = (v for v in self.values if isinstance(v, Tensor) and not isinstance(v, StandIn))
        state = digest(get_rng_state(self.device).numpy().tobytes()) if self.device else 0
        # Dynamo puts an integer into the graph's code at first, and makes it an input later.
        graph = f"{self.claim} {[v for v in self.values if isinstance(v, int)]}"
        claim = [self.everyones, graph, state, sorted(map(_fingerprint, tensors))]
        return objection([self.group.position, claim], self._is_granted) is None

    def _is_granted(self, messages: Sequence[Any]) -> bool:
        group, own = self.group, neighbours(self.group.position, self.ranks)
        claims = [each for each in claims_of(messages, own) if isinstance(each, list)]
        if len(claims) < self.ranks:
            return False
        _, graphs, states, batches = zip(*claims, strict=True)
        if not all(_are_alike(batches[0], other) for other in batches[1:]):
            raise ShardpassError(self._refusal([group.ranks[at] for at in own]))
        if self.everyones is not None and not self._are_all_ready(messages):
            return False
        if self.device and len(set(states)) > 1:
            _seed(states[0], self.device)
        return len(set(graphs)) == 1

    def _are_all_ready(self, messages: Sequence[Any]) -> bool:
        """Tokens travel among all ranks, so each has to come to the same answer."""
        ballots = [m for m in messages if isinstance(m, list) and isinstance(m[1], list)]
        graphs = {(position // self.ranks, claim[1]) for position, claim in ballots}
        is_complete = len(ballots) == len(graphs) * self.ranks == len(self.group.ranks)
        return is_complete and all(claim[0] == self.everyones for _, claim in ballots)

    def _refusal(self, ranks: list[int]) -> str:
        start = f"With context_parallel={self.ranks}, ranks {ranks} share one batch, but "
        if self.device is None:
            return f"{start}their gradients differ. Compute the same loss on each of them."
        return (
            f"{start}they have different inputs. Give each of them the same batch: split the data "
            f"by rank // {self.ranks}, over world_size // {self.ranks}. Seed them alike too, if "
            "they draw random numbers for the batch, or with Python's or NumPy's generator."
        )


def _seed(seed: int, device: torch.device) -> None:
    """What runs unsplit has to draw the same numbers on each rank of the group."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@torch.no_grad()
def _fingerprint(tensor: Tensor) -> list[Any]:
    """Its type, a sum with a weight for each element, and by how much that may be off."""
    kind = f"{tensor.dtype}{list(tensor.shape)}"
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    tensor = torch.atleast_1d(tensor)
    count = max(min(tensor.numel() // _SMALLEST_PIECE, _PIECES), 1)
    pieces = tensor.chunk(count, max(range(tensor.ndim), key=tensor.size))
    weights = torch.arange(1, pieces[0].numel() + 1, device=tensor.device)
    weights = weights.mul_(48271).remainder_(2**31 - 1).square_().remainder_(65521).sub_(32760)
    if not tensor.is_floating_point():
        sums = [(each.flatten().long() * weights[: each.numel()]).sum() for each in pieces]
        return [kind, hash(tuple(torch.stack(sums).tolist())), 0]
    scales, sums = weights / 32760, []
    for at, piece in enumerate(pieces):
        flat = piece.flatten().float().nan_to_num(0).clamp_(-_LARGEST, _LARGEST)
        sums += [(flat * scales[: len(flat)]).sum() * (1 + at / count), flat.square_().sum()]
    total, squares = torch.stack(sums).view(-1, 2).sum(0).tolist()
    return [kind, total, squares**0.5 * max(torch.finfo(tensor.dtype).eps, _LEAST_TOLERANCE)]


def _are_alike(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(
        a[0] == b[0] and abs(a[1] - b[1]) <= a[2] for a, b in pairs
    )
