"""Where the ranks meet in Lightning's loops: at the end of a step, or of an evaluation."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn

from shardpass.execution.entries import CALLS
from shardpass.execution.model import ShardedModel, sharded_models_in
from shardpass.runtime.consensus.agreement import SETTLE, Request

STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def free_hooks(module: nn.Module) -> None:
    """Lightning's own methods are no ways into the model, although its author inherits them.

    Otherwise `optimizer_step` or `log` would hide the parameters from every hook that they run.
    """
    for model in sharded_models_in(module):
        for entry in list(model.entries):
            is_hook = entry.name not in (*CALLS, *STEPS) and hasattr(LightningModule, entry.name)
            if is_hook and isinstance(entry.module, LightningModule):
                model.entries.remove(entry)
                if vars(entry.module).get(entry.name) is entry:
                    del vars(entry.module)[entry.name]
                    if entry.shadowed is not None:
                        vars(entry.module)[entry.name] = entry.shadowed


@contextmanager
def no_sync(module: nn.Module) -> Iterator[None]:
    """The context for a microbatch that a later one adds to."""
    with ExitStack() as stack:
        for model in sharded_models_in(module):
            stack.enter_context(model.no_sync())
        yield


class Spans:
    """The stretches in which a rank that is ahead may still have to serve the others."""

    def __init__(self) -> None:
        self._open: list[ShardedModel] = []

    @contextmanager
    def step(self, models: list[ShardedModel]) -> Iterator[None]:
        """Steps bypass `__call__`, and may read a weight before they call any module."""
        with self._within(models) as stack:
            for model in models:
                if not model.slots.unsharded:
                    stack.enter_context(model.unsharded_weights())
            yield

    @contextmanager
    def evaluation(self, models: list[ShardedModel]) -> Iterator[None]:
        with self._within(models) as stack:
            for model in models:
                if not model.slots.unsharded:
                    stack.enter_context(model.phase("evaluation"))
            yield

    @torch.compiler.disable
    def settle(self) -> None:
        """Before a collective of Lightning's, in which this rank could serve nobody."""
        for session in dict.fromkeys(m.session for m in self._open if not m.slots.unsharded):
            session.agree(Request(SETTLE, model="~collective"))

    @contextmanager
    def _within(self, models: list[ShardedModel]) -> Iterator[ExitStack]:
        outer, self._open = self._open, models
        try:
            with ExitStack() as stack:
                yield stack
        finally:
            self._open = outer


class UnevenBatches(Callback):
    """Makes one span of each evaluation, since `predict` gives some ranks a batch less.

    It must be the first callback, so that the span has ended before any other waits for a rank.
    """

    def __init__(self, spans: Spans) -> None:
        self._spans, self._stack = spans, ExitStack()

    def _begin(self, trainer: Any, pl_module: nn.Module) -> None:
        self._stack.enter_context(self._spans.evaluation(sharded_models_in(pl_module)))

    def _end(self, trainer: Any, pl_module: nn.Module) -> None:
        self._stack.close()

    def on_exception(self, trainer: Any, pl_module: nn.Module, exception: BaseException) -> None:
        self._stack.__exit__(type(exception), exception, exception.__traceback__)

    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _begin
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end
