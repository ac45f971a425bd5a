"""The outermost thing that a group of ranks is doing: a forward, a backward or the like.

It ends only when it has ended on all ranks, since until then another may need this one's shards.
"""

from __future__ import annotations

import inspect
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import psutil
import torch
from torch import Tensor

from shardpass.errors import ShardpassError

from . import compat
from .consensus.agreement import ASK, END, SETTLE, WRITES_DIFFER, Request
from .consensus.attendance import Claim, Site
from .consensus.group import Group
from .engine import Engine
from .gradients import Mode
from .negotiation import Negotiator
from .shards import Shard
from .signals import SIGNALS
from .staleness import BY_STEPS
from .weights import Role

_FINISHING = "a use of .grad after no_sync (every rank must do it)"
#: The sessions in which `.grad` may lack what earlier microbatches have added up.
#: Each use of `.grad` asks, for which a `WeakSet` is too slow.
ACCUMULATING: set[weakref.ref[Session]] = set()
#: The least time for which a read waits for a rank that may only be late.
PATIENCE_SECONDS = 10.0
_BYTES_PER_SECOND = 1e8
#: How the name of a meeting ends, if it only leads to a gather.
READ = "of a value from sharded tensors (every rank must do it)"
#: It is claimed like a read.
_STEP = "an optimizer's step"


class Alone(Exception):
    """The other ranks are not making the read that was claimed. It never reaches the user."""


def _site_of_call() -> Site:
    """By line numbers alone, which are the same on all hosts."""
    lines, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        lines.append(frame.f_lineno or 0)
    return tuple(reversed(lines))


class Session(Negotiator):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.depth = 0
        #: During a backward pass: what has to end with it, and autograd's number for it.
        self.backward: ExitStack | None = None
        self.backward_task = -1
        #: Work with collectives that gradient hooks have left for its end. Each item is told
        #: whether all has gone well.
        self.deferred: list[tuple[Shard, Callable[[bool], None]]] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Session:
        return self  # a copy of a model lives on the same ranks

    def begin(self, phase: str, timeout: float | None = None) -> None:
        self.notice_failed_backward()
        self.group.check()
        if not self.depth:
            self.group.phase, self.group.timeout = phase, timeout or self.group.timeout
            self.group.fetch_writes()
            SIGNALS.busy.add(self)
            if phase != "backward":  # which autograd runs in threads of its own
                self.attendance.thread, BY_STEPS.is_running = threading.current_thread(), False
        self.depth += 1

    def begin_forward(self, engine: Engine, kind: str, timeout: float | None) -> None:
        """Without gradients it is a read. The first from a site asks before anything is traced."""
        self.notice_failed_backward()
        is_read = not (self.depth or torch.is_grad_enabled()) and engine.can_be_read_alone
        is_new = is_read and not self.claim(f"a {kind}", engine.model, timeout)
        is_alone = is_new and not self.ask("forward")
        self.begin("forward", timeout)
        if is_alone:
            # The host keeps the weights if it easily can, or each token would fetch them again.
            is_on_host = self.group.link.pool.device.type == "cpu"
            keeps = not is_on_host and engine.nbytes < psutil.virtual_memory().available / 4
            fetch = self.server.fetch_unsharded
            self.group.fetch = cache(fetch) if keeps else fetch

    def rejoin(self) -> None:
        """A method that began without gradients goes on to train, and so needs all ranks."""
        if self.depth == 1:
            self.group.fetch = None

    def claim(self, read: str, operands: Any, timeout: float | None = None) -> bool:
        """Let the next round find that this rank is alone. Returns whether the read is usual."""
        group, attendance = self.group, self.attendance
        if not group.sockets or group.failure:
            return True
        site = () if read == _STEP else _site_of_call()
        is_usual = read == _STEP or (site, read) in attendance.usual
        if attendance.has_no_collectives:
            operands, is_usual = (operands, group.position), read == _STEP
        attendance.claim = Claim(self.server.log.progress(), is_usual, site, read, str(operands))
        group.timeout = timeout or group.timeout
        attendance.patience = group.timeout / 2
        if not is_usual:  # a rank that is late costs no more than it would to fetch all weights
            nbytes = sum(engine.nbytes for engine in self.engines.values())
            seconds = max(PATIENCE_SECONDS, nbytes / _BYTES_PER_SECOND)
            attendance.patience = min(attendance.patience, seconds)
        return is_usual

    def ask(self, place: str) -> bool:
        """Whether all ranks are making the read that has been claimed."""
        if self.attendance.claim is None:
            return True
        self.group.phase, self.depth = place, self.depth + 1
        SIGNALS.busy.add(self)
        try:
            with compat.outside_transforms():
                return self.attendance.propose(Request(ASK), None) is not None
        except KeyboardInterrupt:  # in the middle of a round
            self.group.abandon(f"{place} was interrupted by KeyboardInterrupt")
            raise
        finally:
            self.depth -= 1
            SIGNALS.busy.discard(self)

    def wait_for_readers(self) -> None:
        """Before a write, so that no rank changes what another has yet to read."""
        self.claim(_STEP, "")
        self.ask(_STEP)

    @compat.outside_transforms()
    def end(self, error: BaseException | None = None) -> bool:
        """Returns whether this rank was alone."""
        self.depth -= 1
        if self.depth:
            return False
        try:
            if error is None:
                self._end_everywhere(None)
            elif isinstance(error, Exception) or len(self.group.ranks) == 1:
                with suppress(ShardpassError):  # the user's own exception matters more
                    self._end_everywhere(error)
            else:  # Ctrl-C must not wait for the other ranks
                self.group.abandon(f"{self.group.phase} was interrupted by {type(error).__name__}")
            return self.is_alone
        finally:
            if self.group.sockets and not (self.is_alone or self.group.failure):
                self.server.start_over(self.attendance.last_round, self.group.phase.endswith(READ))
            self.group.fetch = self.attendance.claim = None
            SIGNALS.busy.discard(self)
            SIGNALS.last_call = time.monotonic()

    @contextmanager
    def phase(self, name: str, timeout: float | None = None) -> Iterator[None]:
        self.begin(name, timeout)
        try:
            yield
        except BaseException as error:
            self.end(error)
            raise
        self.end()

    def meet(self, phase: str) -> None:
        """Before a collective that is not ours: raise if other ranks have gone elsewhere."""
        self.begin(phase)
        if self.end():
            raise Alone

    def complete_gradient(self, param: Tensor) -> None:
        """`.grad` is being read or set between microbatches, so what has been added up is due."""
        pending = [engine for engine in self.engines.values() if engine.gradients.is_pending]
        if not pending or self.group.failure:
            ACCUMULATING.discard(weakref.ref(self))
            return
        self.notice_failed_backward()
        for engine in pending:
            is_idle = engine.gradients.mode is Mode.IDLE and self.backward is None
            if is_idle and any(shard.param is param for shard in engine.shards.values()):
                self.finish_microbatches(engine)

    def finish_microbatches(self, engine: Engine) -> None:
        """What a last microbatch would do, where none is coming."""
        gradients, succeeded = engine.gradients, False
        gradients.begin(Mode.SYNC)
        engine.is_carrying = False
        try:
            if gradients.needs_collectives:
                with self.phase(_FINISHING):
                    self.settle(engine)
            engine.weights.drop(Role.IN_USE, Role.RECENT, Role.KEPT)
            gradients.accumulate(list(gradients.sums.averages))
            succeeded = True
        finally:
            gradients.end(succeeded)

    def release(self, engine: Engine, *but: Role) -> None:
        """Let go of a model's unsharded weights, unless the next microbatch is to find them."""
        if engine.is_carrying and self.group.phase in ("forward", "backward", _FINISHING):
            but += (Role.CARRIED,)
        engine.weights.drop(*but)

    def join_backward(self, timeout: float | None) -> ExitStack:
        """Called from anything of ours that autograd runs, since any of it may be the first."""
        if self.backward is None:
            self.begin("backward", timeout)
            self.backward, self.backward_task = ExitStack(), compat.graph_task_id()
            self.deferred = []
            if not compat.is_plain_backward() or torch.is_grad_enabled():
                for engine in self.engines.values():
                    engine.gradients.begin(Mode.RETURN)

            @torch.compiler.disable  # a backward within forward runs under Dynamo
            def finish() -> None:
                self._end_backward(None)

            compat.after_backward(finish)
            # When backward raises, autograd drops its callbacks uncalled, and gives no other sign.
            on_drop = weakref.finalize(finish, self._fail_backward)
            on_drop.atexit = False
            self.backward.callback(on_drop.detach)
        return self.backward

    def notice_failed_backward(self) -> None:
        """Autograd's threads may hold on to the callbacks of a pass that has raised."""
        if self.backward is not None and compat.graph_task_id() == -1:
            self._fail_backward()

    def _fail_backward(self) -> None:
        with suppress(ShardpassError):
            self._end_backward(ShardpassError("an exception in backward"))

    @compat.outside_transforms()
    def _end_backward(self, error: BaseException | None) -> None:
        calls, self.backward = self.backward, None
        engines, succeeded = list(self.engines.values()), False
        assert calls is not None
        try:
            calls.__exit__(error and type(error), error, None)  # type: ignore[arg-type]
            if not self.group.failure:
                for engine in engines:
                    if engine.gradients.mode is not Mode.IDLE and error is None:
                        self.reduce_unsharded_sums(engine)  # if this rank's loss used no weight
                if self.depth > 1:  # within a forward or a method, which ends the session
                    self.agree(Request(SETTLE, model="~all"))  # sorts after every model
                    self._hand_over(succeeded=error is None)
        except BaseException as raised:
            error = error or raised
            raise
        finally:
            try:
                self.end(error)
                succeeded = error is None
            finally:
                for engine in engines:
                    engine.gradients.end(succeeded)
                    if engine.gradients.is_pending:
                        ACCUMULATING.add(weakref.ref(self, ACCUMULATING.discard))
                try:
                    self._run_deferred(succeeded and not self.group.failure)
                finally:
                    SIGNALS.has_hooks = False

    def _run_deferred(self, succeeded: bool) -> None:
        """In the order of the shards, since that of the hooks may differ by rank."""
        deferred, self.deferred = self.deferred, None
        if deferred:
            shards = (s for engine in self.engines.values() for s in engine.shards.values())
            places = {shard: place for place, shard in enumerate(shards)}
            due = deque(sorted(deferred, key=lambda item: places[item[0]]))
            try:
                while due:
                    due.popleft()[1](succeeded)
            finally:
                for _, work in due:
                    work(False)

    def _end_everywhere(self, error: BaseException | None) -> None:
        if self.group.failure:
            return
        rank, succeeded = self.group.ranks[self.group.position], False
        note = f"rank {rank} raised {type(error).__name__}: {str(error)[:500]}" if error else ""
        try:
            # Hooks may write, and a rank whose loss used no weight runs them after this round.
            writes = 0 if self.group.phase == "backward" else self.group.read_writes()
            ours = Request(END, note=note, writes=writes, is_signalled=bool(SIGNALS.held))
            outcome = self.agree(ours)
            SIGNALS.are_due |= outcome.is_signalled and not self.is_alone
            if outcome.note == WRITES_DIFFER:
                self.group.writes = 0  # the error has been told
                self.server.log.forget_writes()
            if outcome.note and not error:
                raise ShardpassError(f"This {self.group.phase} is void, since {outcome.note}")
            succeeded = error is None
        except KeyboardInterrupt:  # in the middle of a round
            self.group.abandon(f"{self.group.phase} was interrupted by KeyboardInterrupt")
            raise
        finally:
            if not self.group.failure:
                kept = [Role.KEPT] if succeeded else []
                for engine in list(self.engines.values()):
                    self.release(engine, *kept)
                self._hand_over(succeeded)

    def _hand_over(self, succeeded: bool) -> None:
        """The gradients that no graph has handed over, such as those that others asked for."""
        for engine in list(self.engines.values()):
            gradients = engine.gradients
            gradients.wait_all()
            if succeeded:
                gradients.accumulate(gradients.due(list(gradients.sums.averages)))
