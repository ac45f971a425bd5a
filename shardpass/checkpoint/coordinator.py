"""All ranks that hold a part of a model, in one operation that fails on all or on none.

PyTorch's own save and load coordinate over the user's process group, where a background save
would cross the collectives of training, and a rank that raises leaves the others waiting. These
are private connections on the host, in a tree whose root, the first rank, decides.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardpass.errors import ShardpassError
from shardpass.execution.model import ShardedModel, state_of
from shardpass.runtime.compat import store_of
from shardpass.runtime.consensus.agreement import WRITES_DIFFER
from shardpass.runtime.consensus.connections import connect
from shardpass.runtime.consensus.group import Group
from shardpass.runtime.consensus.stores import exchange, unused_part
from shardpass.runtime.session import Session
from shardpass.runtime.signals import SIGNALS
from shardpass.runtime.transport.backends import Messages, PeerLost, decode, encode

Ranks = tuple[int, ...]
#: A rank's connections are its children and its parent. Two levels serve 4,096 ranks.
MOST_CHILDREN = 64
# How long a save waits for the other ranks after a failure, since one of them may be dead.
_RESCUE_SECONDS = 30

_coordinators: WeakKeyDictionary[Session, dict[Ranks, Coordinator]] = WeakKeyDictionary()
_connections_made: WeakKeyDictionary[dist.ProcessGroup, Counter[Ranks]] = WeakKeyDictionary()
_TORN = (
    "The ranks were interrupted at different points of a step, so their shards do not belong "
    "together. Resume from an earlier checkpoint."
)


class _Verdict(Exception):
    """A failure that every rank already knows of."""


class Coordinator:
    def __init__(self, ranks: Ranks, group: Group, timeout: float) -> None:
        self.ranks, self.size, self.index = ranks, len(ranks), ranks.index(dist.get_rank())
        self.is_leader = self.index == 0
        self.timeout = timeout
        #: What a failure from now on leaves behind; it ends the error's message.
        self.aftermath = ""
        #: A save that is still using the connections from another thread.
        self.pending: Future[None] | None = None
        self._group = group
        self._caller = ""
        self._lost: dict[int, str] = {}
        self._parent, self._branches = family(self.index, self.size)
        peers = [*(branch.start for branch in self._branches), *self._parent]
        self._gloo = _connect(ranks, peers, timeout) if peers else None

    @contextmanager
    def together(self, caller: str, aftermath: str) -> Iterator[None]:
        """An exception in the body, on any rank, becomes a `ShardpassError` on every rank."""
        self._caller, self.aftermath = caller, aftermath
        cause = None
        try:
            try:
                yield
            except _Verdict:
                raise
            except Exception as error:
                cause = error
                self._round({"error": _describe(error)}, None)
            self.check()
        except _Verdict as verdict:
            message = f"{caller} failed{verdict} {self.aftermath}".strip()
            raise ShardpassError(message) from cause or verdict.__cause__
        except BaseException as interrupt:
            self._group.abandon(f"{caller} was interrupted by {type(interrupt).__name__}")
            raise

    def check(self) -> None:
        """Return only if all ranks have come this far without an error."""
        self._round({"report": None}, None)

    def decide(self, report: Any, decide: Callable[[list[Any]], list[Any]]) -> Any:
        """The leader turns all ranks' reports into a reply for each. Both must be JSON."""
        return self._round({"report": report}, lambda reports: {"replies": decide(reports)})

    def from_leader(self, value: Any) -> Any:
        report = value if self.is_leader else None
        return self._round({"report": report}, lambda reports: {"reply": reports[0]})

    def require_same(self, value: Any, what: str) -> None:
        def compare(values: list[Any]) -> list[Any]:
            for rank, theirs in zip(self.ranks, values, strict=True):
                if theirs != values[0]:
                    raise ShardpassError(
                        f"The ranks differ in {what}: rank {self.ranks[0]} has {values[0]}, and "
                        f"rank {rank} has {theirs}. It must be the same on all."
                    )
            return [None] * self.size

        self.decide(value, compare)

    def _round(self, message: Any, decide: Callable[[list[Any]], Any] | None) -> Any:
        """Messages go up the tree in the order of the ranks, and one answer comes down."""
        messages, cause = [{**message, "caller": self._caller}], None
        for branch in self._branches:
            messages += self._receive_json(branch.start) or [self._loss(branch.start)] * len(branch)
        for parent in self._parent:
            self._send_json(messages, parent)
            answer = self._receive_json(parent) or self._loss(parent)
        if self.is_leader:
            try:
                answer = self._answer(messages, decide)
            except Exception as error:
                cause, answer = error, {"verdict": f": {_describe(error)}"}
        replies = answer.get("replies")
        for branch in self._branches:
            start, stop = branch.start - self.index, branch.stop - self.index
            self._send_json({"replies": replies[start:stop]} if replies else answer, branch.start)
        if answer.get("is_fatal"):
            self._group.abandon(f"{self._caller} failed{answer['verdict']}")
        if "verdict" in answer:
            raise _Verdict(answer["verdict"]) from cause
        return replies[0] if replies else answer["reply"]

    def _answer(self, messages: list[Any], decide: Callable[[list[Any]], Any] | None) -> Any:
        for loss in (message for message in messages if "is_fatal" in message):
            return loss
        for rank, message in zip(self.ranks, messages, strict=True):
            if message["caller"] != self._caller:
                raise ShardpassError(f"rank {rank} called {message['caller']} instead.")
            if "error" in message:
                where = "" if all(other == message for other in messages) else f" on rank {rank}"
                return {"verdict": f"{where}: {message['error']}"}
        return decide([message["report"] for message in messages]) if decide else {"reply": None}

    def _loss(self, peer: int) -> dict[str, Any]:
        what = f"rank {self.ranks[peer]} {self._lost[peer]}"
        return {"verdict": f": {what}. It may have died, or lost another rank.", "is_fatal": True}

    def _send_json(self, message: Any, peer: int) -> None:
        payload = encode(message)
        self._transfer(Messages.send, torch.tensor([len(payload)], device="cpu"), peer)
        self._transfer(Messages.send, payload, peer)

    def _receive_json(self, peer: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._transfer(Messages.receive, length, peer)
        payload = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        self._transfer(Messages.receive, payload, peer)
        return None if peer in self._lost else decode(payload)

    def _transfer(
        self, post: Callable[[Messages, Tensor, int], None], tensor: Tensor, peer: int
    ) -> None:
        if peer in self._lost:
            return
        messages = Messages(self._gloo)
        # A silent rank's parent must be the first to give up, since it knows whom it waits for.
        below = next((len(b) for b in self._branches if b.start == peer), self.size)
        levels = math.ceil(math.log(below, MOST_CHILDREN))
        timeout = self.timeout * (1 + (levels + (peer in self._parent)) / 2)
        try:
            post(messages, tensor, peer)
            messages.wait(timeout)
        except PeerLost as lost:
            silent = f"did not answer within {timeout:g} s"
            self._lost[peer] = silent if lost.timed_out else "closed its connection"


def family(index: int, size: int) -> tuple[list[int], list[range]]:
    """A place's parent, if it has one, and the places under each child, which is their first."""
    parent, own = list[int](), range(size)
    while True:
        step = max(-(-(len(own) - 1) // MOST_CHILDREN), 1)
        branches = [own[start : start + step] for start in range(1, len(own), step)]
        if own.start == index:
            return parent, branches
        parent, own = [own.start], next(branch for branch in branches if index in branch)


@contextmanager
def operation(
    model: nn.Module, caller: str, aftermath: str = "", is_save: bool = False
) -> Iterator[Coordinator]:
    """The span of a public call that every rank makes."""
    state = state_of(model, caller)
    state.reshard()
    if state.slots.whole:
        raise ShardpassError(f"{caller} works on shards. Call it outside shardpass.gathered.")
    # Those of other models too, which may be writing to the same folder.
    wait([c.pending for each in _coordinators.values() for c in each.values() if c.pending])
    coordinators, group = _coordinators.setdefault(state.session, {}), state.session.group
    is_rescue, ranks = _meet(state, caller, is_save), _ranks_of(model, state)
    if is_rescue or ranks not in coordinators:  # an interrupt may have cut a message in two
        timeout = min(group.timeout, _RESCUE_SECONDS) if is_rescue else group.timeout
        coordinators[ranks] = Coordinator(ranks, group, timeout)
    coordinator = coordinators[ranks]
    coordinator.timeout, writes = group.timeout, group.read_writes()
    try:
        with coordinator.together(caller, aftermath), torch.no_grad():
            if is_rescue:
                coordinator.decide(writes, _require_one_step)
            yield coordinator
    finally:  # a load that fails on one rank says so itself, and may be tried again
        group.writes = writes
        state.session.server.settle()


def _meet(state: ShardedModel, caller: str, is_save: bool) -> bool:
    """On the model's own connections, which notice at once a rank that is dead or elsewhere.

    Returns whether a save has to do without them. The shards outlast an interrupted call.
    """
    group = state.session.group
    if is_save and SIGNALS.is_handling and state.session in SIGNALS.busy:
        group.abandon(f"a signal's handler called {caller} during {group.phase}")
    was_interrupted = SIGNALS.has_handled or group.failure
    try:
        with state.phase(f"setup of {caller}"):
            return False
    except ShardpassError as error:
        if is_save and was_interrupted and WRITES_DIFFER in str(error):
            raise ShardpassError(_TORN) from None
        if not (is_save and was_interrupted and group.failure):
            raise
    group.hang_up()
    state.slots.install(None)
    return True


def _require_one_step(writes: list[int]) -> list[None]:
    if len(set(writes)) > 1:
        raise ShardpassError(_TORN)
    return [None] * len(writes)


def _ranks_of(model: nn.Module, state: ShardedModel) -> Ranks:
    if dist.get_backend() == "fake":  # a large world played by one process
        return (dist.get_rank(),)
    meshes = {state.mesh} | {p.device_mesh for p in model.parameters() if isinstance(p, DTensor)}
    return tuple(sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}))


def _connect(ranks: Ranks, peers: list[int], timeout: float) -> Any:
    world = dist.group.WORLD
    assert world is not None
    made = _connections_made.setdefault(world, Counter())
    made[ranks] += 1
    store: dist.Store
    store = dist.PrefixStore(f"shardpass/coordinator/{hash(ranks)}/{made[ranks]}", store_of(world))
    try:
        store = unused_part(store, ranks, dist.get_rank(), timeout)
    except RuntimeError as error:
        raise ShardpassError(
            f"Ranks {list(ranks)} did not all connect within {timeout:g} s. Every rank that "
            "holds a part of the model must make this call."
        ) from error
    tell = partial(exchange, store, ranks, dist.get_rank(), timeout)
    return connect(dist.PrefixStore("gloo", store), ranks, peers, timeout, tell)


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, ShardpassError) else f"{type(error).__name__}: {error}"
    return text if text.endswith(".") else f"{text}."
