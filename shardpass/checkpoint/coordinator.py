"""All ranks that hold a part of a model, in one operation that fails on all or on none.

PyTorch's own save and load coordinate over the user's process group, where a background save
would cross the collectives of training, and a rank that raises leaves the others waiting. These
have a `Channel` of their own, on which the first rank, the leader, decides.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from shardpass.errors import ShardpassError
from shardpass.execution.model import ShardedModel, state_of
from shardpass.runtime.compat import store_of
from shardpass.runtime.consensus.agreement import WRITES_DIFFER
from shardpass.runtime.consensus.connections import connect
from shardpass.runtime.consensus.control import Channel, Envelope, peers_of
from shardpass.runtime.consensus.group import Group
from shardpass.runtime.consensus.roll_call import Fault, RollCall
from shardpass.runtime.consensus.stores import Meeting
from shardpass.runtime.session import Session
from shardpass.runtime.signals import SIGNALS
from shardpass.runtime.transport.backends import PeerLost

Ranks = tuple[int, ...]
# How long a save waits for the other ranks after a failure, since one of them may be dead.
_RESCUE_SECONDS = 30

_coordinators: WeakKeyDictionary[Session, dict[Ranks, Coordinator]] = WeakKeyDictionary()
_TORN = (
    "The ranks were interrupted at different points of a step, so their shards do not belong "
    "together. Resume from an earlier checkpoint."
)


class _Verdict(Exception):
    """A failure that every rank already knows of."""


class ByRank(list[Any]):
    """A decision that has an entry for each rank. Any other goes to all ranks as it is."""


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
        if self.size > 1:
            self._channel, self._roll_call = _connect(ranks, timeout)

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
                self._round({"error": _describe(error)}, itemgetter(0))
            self.check()
        except _Verdict as verdict:
            message = f"{caller} failed{verdict} {self.aftermath}".strip()
            raise ShardpassError(message) from cause or verdict.__cause__
        except BaseException as interrupt:
            self._group.abandon(f"{caller} was interrupted by {type(interrupt).__name__}")
            raise

    def check(self) -> None:
        """Return only if all ranks have come this far without an error."""
        self.from_leader(None)

    def decide(self, report: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """The leader turns all ranks' reports into a decision. Both must be JSON."""
        return self._round({"report": report}, decide)

    def from_leader(self, value: Any) -> Any:
        return self.decide(value if self.is_leader else None, itemgetter(0))

    def require_same(self, value: Any, what: str) -> None:
        def compare(values: list[Any]) -> None:
            for rank, theirs in zip(self.ranks, values, strict=True):
                if theirs != values[0]:
                    raise ShardpassError(
                        f"The ranks differ in {what}: rank {self.ranks[0]} has {values[0]}, and "
                        f"rank {rank} has {theirs}. It must be the same on all."
                    )

        self.decide(value, compare)

    def _round(self, message: dict[str, Any], decide: Callable[[list[Any]], Any]) -> Any:
        message = {**message, "caller": self._caller}
        cause: Exception | None = None

        def judge(messages: list[Any]) -> Envelope:
            nonlocal cause
            try:
                if verdict := self._verdict_on(messages):
                    return Envelope({"verdict": verdict})
                decision = decide([each["report"] for each in messages])
            except Exception as error:
                cause = error
                return Envelope({"verdict": f": {_describe(error)}"})
            if isinstance(decision, ByRank):
                return Envelope({}, decision)
            return Envelope({"decision": decision})

        answer = self._ask_leader(message, judge) if self.size > 1 else judge([message])
        if "verdict" in answer.for_all:
            raise _Verdict(answer.for_all["verdict"]) from cause
        return answer.by_rank[0] if answer.by_rank else answer.for_all["decision"]

    def _verdict_on(self, messages: list[Any]) -> str | None:
        for rank, message in zip(self.ranks, messages, strict=True):
            if message["caller"] != self._caller:
                return f": rank {rank} called {message['caller']} instead."
            if "error" in message:
                where = "" if all(other == message for other in messages) else f" on rank {rank}"
                return f"{where}: {message['error']}"
        return None

    def _ask_leader(self, message: Any, judge: Callable[[list[Any]], Envelope]) -> Envelope:
        # The leader gives up first. If it has not, then it is the one that holds the others up.
        self._roll_call.waiting_since = None if self.is_leader else time.monotonic()
        try:
            return self._channel.ask_first(message, judge, self.timeout)
        except PeerLost as lost:
            suspect = Fault(self.ranks[lost.rank], lost.timed_out)
            rank, timed_out = self._roll_call.find(suspect) or suspect
        finally:
            self._roll_call.waiting_since = None
        what = f"did not answer within {self.timeout:g} s" if timed_out else "closed its connection"
        verdict = f": rank {rank} {what}. It may have died, or lost another rank."
        self._group.abandon(f"{self._caller} failed{verdict}")
        raise _Verdict(verdict)


@contextmanager
def operation(
    model: nn.Module, caller: str, aftermath: str = "", is_save: bool = False
) -> Iterator[Coordinator]:
    """The span of a public call that every rank makes."""
    state = state_of(model, caller)
    state.reshard()
    if state.slots.unsharded:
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
        state.session.server.log.settle()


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


def _require_one_step(writes: list[int]) -> None:
    if len(set(writes)) > 1:
        raise ShardpassError(_TORN)


def _ranks_of(model: nn.Module, state: ShardedModel) -> Ranks:
    if dist.get_backend() == "fake":  # a large world played by one process
        return (dist.get_rank(),)
    meshes = {state.mesh} | {p.device_mesh for p in model.parameters() if isinstance(p, DTensor)}
    return tuple(sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}))


def _connect(ranks: Ranks, timeout: float) -> tuple[Channel, RollCall]:
    assert dist.group.WORLD is not None
    rank = dist.get_rank()
    store = dist.PrefixStore(f"shardpass/coordinator/{hash(ranks)}", store_of(dist.group.WORLD))
    try:
        meeting = Meeting(store, ranks, rank, timeout)
    except RuntimeError as error:
        raise ShardpassError(
            f"Ranks {list(ranks)} did not all connect within {timeout:g} s. Every rank that "
            "holds a part of the model must make this call."
        ) from error
    gloo = connect(meeting, "control", ranks, peers_of(ranks.index(rank), len(ranks)), timeout)
    return Channel(gloo), RollCall(meeting.store, list(ranks), rank)


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, ShardpassError) else f"{type(error).__name__}: {error}"
    return text if text.endswith(".") else f"{text}."
