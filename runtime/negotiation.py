"""Gets all ranks to agree on each collective, and takes part in those that only others need."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from shardpass.errors import ShardpassError

from .collectives.gather_reduce import Reduce
from .consensus.agreement import (
    ALL_REDUCE,
    COPY,
    END,
    FETCH_ROWS,
    GATHER,
    REDUCE,
    SCHEDULE,
    SETTLE,
    VOTE,
    Request,
    choose,
    grouped_differently,
)
from .consensus.attendance import Attendance
from .consensus.control import digest
from .consensus.group import Group
from .engine import SERVERS, Engine
from .gradients import Mode
from .shard_server import ShardServer
from .signals import SIGNALS

Verdict = Callable[[list[Any]], bool]


def _is_one(claims: list[Any]) -> bool:
    return len(claims) == 1


class Negotiator:
    def __init__(self, group: Group) -> None:
        self.group = group
        #: Those of all models on these ranks.
        self.engines: WeakValueDictionary[str, Engine] = WeakValueDictionary()
        #: What is left of a schedule that all ranks have agreed on.
        self.due: deque[Request] = deque()
        #: How often another request has cut such a schedule short.
        self.interruptions = 0
        self.server = ShardServer(group, self.engines)
        self.attendance = Attendance(group, self.server.log.progress)
        #: Whether the latest round has granted a schedule.
        self._is_on_schedule = False

    @property
    def is_alone(self) -> bool:
        """Whether this rank is in a read that the others are not making."""
        return self.group.fetch is not None

    def agree(self, request: Request) -> Request:
        """Serve the other ranks until all are ready for `request`.

        Returns it with the weights that others want of the same unit added.
        """
        if request.kind in (SETTLE, END):
            self._start_all_reduces()
        else:
            self.group.last_unit = request.unit
        if self.due and self.due[0] == request:
            return self.due.popleft()
        self._serve_what_is_due()
        while True:
            if not (proposals := self._round(request)):
                return self._granted_alone(request)
            if (chosen := choose(proposals)) is None:
                continue
            if chosen.is_like(request):
                return chosen
            if chosen.kind != SETTLE:
                self._serve(chosen)

    def objection(self, request: Request, claim: Any, grants: Verdict = _is_one) -> str | None:
        """`None` if every rank is at this vote with this claim. Else any rank's error, or "".

        A rank that merely serves has no graph to run, and so cannot take tokens or run hooks.
        `grants` may judge the different claims in another way.
        """
        # A rank that has served the rest of a schedule may still be on its way here.
        if self.due and self.due[0] == request and self._poll(self.agree(request), claim, grants):
            return None
        self._serve_what_is_due()
        chosen = self.agree(request)
        return None if not self.is_alone and self._poll(chosen, claim, grants) else chosen.note

    def agree_on_schedule(self, first: Request, requests: Sequence[Request]) -> bool:
        """Ask once for all that a step graph will do. If any rank differs, each request asks anew.

        Returns whether every rank has a graph. If one has none, all must do without: a prefetch
        would wait for a rank that is waiting in one of the model's own collectives.
        """
        self._serve_what_is_due()
        fingerprint = str(digest(repr(requests).encode()))
        proposals = self._round(first._replace(kind=SCHEDULE, note=fingerprint))
        if proposals and all(p.kind == SCHEDULE and p.note == fingerprint for p in proposals):
            self.due.extend(requests)
            self._is_on_schedule = True
        return all(proposal.kind == SCHEDULE for proposal in proposals)

    def settle(self, engine: Engine) -> None:
        """Return when every rank has sent all its gradients for a model, and ours have arrived."""
        self.reduce_unsharded_sums(engine)
        self._start_all_reduces()
        gradients = engine.gradients
        # What a rank adds beyond a common schedule, the end of backward hands over in good time.
        may_be_late = gradients.mode is Mode.SYNC and gradients.fills_grad and not SIGNALS.has_hooks
        if self.due or not (self._is_on_schedule and may_be_late):
            self.agree(Request(SETTLE, model=engine.model))
        gradients.wait_all()

    def reduce_unsharded_sums(self, engine: Engine) -> None:
        gradients = engine.gradients
        while gradients.mode is Mode.SYNC and (request := gradients.next_request(REDUCE)):
            engine.reduce(self.agree(request), {})

    def _start_all_reduces(self) -> None:
        """Each rank sees its own reduces through, so none is left when all have stopped asking."""
        for engine in list(self.engines.values()):
            if self.group.replicas and engine.gradients.mode in (Mode.SYNC, Mode.RETURN):
                engine.gradients.wait(Reduce)
                while request := engine.gradients.next_request(ALL_REDUCE):
                    engine.all_reduce(self.agree(request))

    def _poll(self, request: Request, claim: Any, grants: Verdict = _is_one) -> bool:
        return grants(self.group.share(claim, request))

    def _serve(self, request: Request) -> None:
        if request.kind == VOTE:
            self._poll(request, None)
        else:
            SERVERS[request.kind](self._engine_of(request), request)

    def _serve_what_is_due(self) -> None:
        """The other ranks may be counting on every collective of the schedule."""
        self.group.check()
        self.interruptions += bool(self.due)
        while self.due:
            request = self.due.popleft()
            try:
                if request.kind == REDUCE:
                    engine = self._engine_of(request)
                    engine.gradients.note_unasked(engine.shards_in(request))
                self._serve(request)
            except Exception as error:  # as after a device-side assert
                place = self.group.describe(request)
                self.group.fail(self.group.failure or f"{place} raised {error!r}")

    def _round(self, request: Request) -> list[Request]:
        """What the ranks propose, once each. Nothing, if this rank is alone."""
        if self.is_alone:
            return []
        unasked, self._is_on_schedule = {}, False
        if request.kind in (SETTLE, END):
            sums = {model: engine.gradients.unasked for model, engine in self.engines.items()}
            unasked = {model: sorted(names) for model, names in sums.items() if names}
        if (heard := self.attendance.propose(request, unasked)) is None:
            self.group.fetch = self.server.fetch_unsharded
            return []
        proposals, everyones = zip(*heard, strict=True)
        if len(proposals) > 1:
            for model in grouped_differently(proposals) & set(self.engines):
                self.engines[model].buckets_differ = True
        if all(proposal.kind in (SETTLE, END) for proposal in proposals):
            for model, names in unasked.items():  # a weight that all only served keeps no gradient
                unwanted = set(names).intersection(*(each.get(model, ()) for each in everyones))
                self.engines[model].gradients.retract(unwanted)
        return list(proposals)

    def _granted_alone(self, request: Request) -> Request:
        if request.kind not in (GATHER, FETCH_ROWS, COPY, VOTE, SETTLE, END):
            raise ShardpassError(
                f"Rank {self.group.ranks[self.group.position]} is calling the model alone, and "
                f"may only read, but it has come to {self.group.describe(request)}. Make this "
                "call on every rank, or inside shardpass.gathered(model)."
            )
        return request

    def _engine_of(self, request: Request) -> Engine:
        if (engine := self.engines.get(request.model)) is None:
            self.group.fail(
                f"Another rank is at {request.describe()}, of a model that rank "
                f"{self.group.ranks[self.group.position]} does not have. Make and keep each "
                "sharded model, and each copy of one, on every rank."
            )
        return engine
