"""All ranks that hold a part of a model, in one operation that fails on all or on none.

PyTorch's own save and load coordinate over the user's process group, where a background save
would cross the collectives of training, and a rank that raises leaves the others waiting. These
are private connections on the host, from each rank to the first, which decides.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardpass.execution.model import ShardedModel, state_of
from shardpass.execution.session import Session
from shardpass.passes.errors import ShardpassError
from shardpass.runtime.compat import private_gloo_group, store_of
from shardpass.runtime.consensus.group import Group
from shardpass.runtime.consensus.stores import unused_part
from shardpass.runtime.transport.backends import Messages, PeerLost

Ranks = tuple[int, ...]

_coordinators: WeakKeyDictionary[Session, dict[Ranks, Coordinator]] = WeakKeyDictionary()
_connections_made: WeakKeyDictionary[dist.ProcessGroup, Counter[Ranks]] = WeakKeyDictionary()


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
        self._gloo = _connect(ranks, timeout) if self.size > 1 else None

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
            self._group.failure = f"{caller} was interrupted by {type(interrupt).__name__}"
            raise

    def check(self) -> None:
        """Return only if all ranks have come this far without an error."""
        self._round({"report": None}, None)

    def decide(self, report: Any, decide: Callable[[list[Any]], list[Any]]) -> Any:
        """The leader turns all ranks' reports into a reply for each. Both must be JSON."""
        return self._round({"report": report}, decide)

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

    def send(self, tensor: Tensor, peer: int) -> None:
        """Between the leader and another rank. A loss is raised by the next round."""
        self._transfer(Messages.send, tensor, peer)

    def receive(self, tensor: Tensor, peer: int) -> None:
        self._transfer(Messages.receive, tensor, peer)

    def _round(self, message: Any, decide: Callable[[list[Any]], list[Any]] | None) -> Any:
        message["caller"] = self._caller
        cause = None
        if self.is_leader:
            messages = [message, *map(self._receive_json, range(1, self.size))]
            try:
                answers = self._answers(messages, decide)
            except Exception as error:
                cause, answers = error, [{"verdict": f": {_describe(error)}"}] * self.size
            for peer in range(1, self.size):
                self._send_json(answers[peer], peer)
            answer = answers[0]
        else:
            self._send_json(message, 0)
            answer = self._receive_json(0) or self._loss()
        if answer.get("is_fatal"):
            self._group.failure = f"{self._caller} failed{answer['verdict']}"
        if "verdict" in answer:
            raise _Verdict(answer["verdict"]) from cause
        return answer["reply"]

    def _answers(
        self, messages: list[Any], decide: Callable[[list[Any]], list[Any]] | None
    ) -> list[dict[str, Any]]:
        if self._lost:
            return [self._loss()] * self.size
        for rank, message in zip(self.ranks, messages, strict=True):
            if message["caller"] != self._caller:
                raise ShardpassError(f"rank {rank} called {message['caller']} instead.")
            if "error" in message:
                where = "" if all(other == message for other in messages) else f" on rank {rank}"
                return [{"verdict": f"{where}: {message['error']}"}] * self.size
        replies = decide([m["report"] for m in messages]) if decide else [None] * self.size
        return [{"reply": reply} for reply in replies]

    def _loss(self) -> dict[str, Any]:
        peer, what = next(iter(self._lost.items()))
        verdict = f": rank {self.ranks[peer]} {what}. It may have died, or lost another rank."
        return {"verdict": verdict, "is_fatal": True}

    def _send_json(self, message: Any, peer: int) -> None:
        payload = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
        self.send(torch.tensor([len(payload)], device="cpu"), peer)
        self.send(payload, peer)

    def _receive_json(self, peer: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.receive(length, peer)
        payload = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        self.receive(payload, peer)
        return None if peer in self._lost else json.loads(payload.numpy().tobytes())

    def _transfer(
        self, post: Callable[[Messages, Tensor, int], None], tensor: Tensor, peer: int
    ) -> None:
        if peer in self._lost:
            return
        messages = Messages(self._gloo)
        # The leader must be the first to give up, since it knows whom it is waiting for.
        timeout = self.timeout if self.is_leader else 2 * self.timeout
        try:
            post(messages, tensor, peer)
            messages.wait(timeout)
        except PeerLost as lost:
            silent = f"did not answer within {timeout:g} s"
            self._lost[peer] = silent if lost.timed_out else "closed its connection"


@contextmanager
def operation(model: nn.Module, caller: str, aftermath: str = "") -> Iterator[Coordinator]:
    """The span of a public call that every rank makes."""
    state = state_of(model, caller)
    if state.slots.whole:
        raise ShardpassError(f"{caller} works on shards. Call it outside shardpass.gathered.")
    # Those of other models too, which may be writing to the same folder.
    wait([c.pending for each in _coordinators.values() for c in each.values() if c.pending])
    coordinators = _coordinators.setdefault(state.session, {})
    # On the model's own connections, which notice at once a rank that is dead or elsewhere.
    with state.session.phase(f"the start of {caller}", state):
        pass
    ranks, timeout = _ranks_of(model, state), state.session.group.timeout
    if ranks not in coordinators:
        coordinators[ranks] = Coordinator(ranks, state.session.group, timeout)
    coordinator = coordinators[ranks]
    coordinator.timeout = timeout
    with coordinator.together(caller, aftermath), torch.no_grad():
        yield coordinator


def _ranks_of(model: nn.Module, state: ShardedModel) -> Ranks:
    if dist.get_backend() == "fake":  # a large world played by one process
        return (dist.get_rank(),)
    meshes = {state.mesh} | {p.device_mesh for p in model.parameters() if isinstance(p, DTensor)}
    return tuple(sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}))


def _connect(ranks: Ranks, timeout: float) -> Any:
    world = dist.group.WORLD
    assert world is not None
    made = _connections_made.setdefault(world, Counter())
    made[ranks] += 1
    store: dist.Store
    store = dist.PrefixStore(f"shardpass/coordinator/{hash(ranks)}/{made[ranks]}", store_of(world))
    try:
        store = unused_part(store, ranks, dist.get_rank(), timeout)
        return private_gloo_group(store, ranks.index(dist.get_rank()), len(ranks), timeout)
    except RuntimeError as error:
        raise ShardpassError(
            f"Ranks {list(ranks)} did not all connect within {timeout:g} s. Every rank that "
            "holds a part of the model must make this call."
        ) from error


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, ShardpassError) else f"{type(error).__name__}: {error}"
    return text if text.endswith(".") else f"{text}."
