"""A call is traced only once that is likely to pay."""

from unittest import mock

import pytest
import torch
from ranks import on_ranks
from reference import WIDTH, Block, Stack, assert_trains_alike, data, pair, rank
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardpass
from shardpass.capture import payoff


def patience(calls):
    return mock.patch.object(payoff, "CALLS_BEFORE_A_TRACE", calls)


def is_captured(model, rows):
    model(data(rows, WIDTH))
    return shardpass.explain(model).is_fully_captured


@on_ranks(2)
def test_new_shapes_and_kinds_wait_for_their_trace():
    model = shardpass.shard_compile(Stack())
    with patience(2):
        with torch.no_grad():
            assert is_captured(model, 4)
        assert [is_captured(model, rows) for rows in (4, 5, 4, 6)] == [True, False, True, False]
        assert payoff.RARE in str(shardpass.explain(model))
        assert is_captured(model, 7) and is_captured(model, 5)
        with torch.no_grad():
            assert [is_captured(model.eval(), 4) for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize("options", [{"recompute": "cheap"}, {"memory_budget": "1GiB"}], ids=str)
@on_ranks(2)
def test_options_that_need_graphs_always_get_them(options):
    model = shardpass.shard_compile(Stack(1), **options)
    with patience(100):
        assert is_captured(model, 4) and is_captured(model, 5)


@on_ranks(2)
def test_a_call_that_explain_has_shown_runs_as_shown():
    model = shardpass.shard_compile(Stack(1))
    with patience(100):
        assert is_captured(model, 4)
        assert shardpass.explain(model, (data(9, WIDTH),)).is_fully_captured
        assert is_captured(model, 9)


@pytest.mark.parametrize("options", [{}, {"memory_budget": "1GiB"}], ids=str)
@on_ranks(1)
def test_a_stack_with_many_weights_is_one_graph_only_for_a_budget(options):
    model = Stack(6, block=lambda width: nn.Sequential(Block(), Block(), Block()))
    shardpass.shard_compile(model, policy=nn.Sequential, **options)
    assert is_captured(model, 4) == bool(options)


@pytest.mark.slow
@on_ranks(2)
def test_ranks_of_which_only_one_traces():
    def run(model, step):
        return model(data(4 + step * rank(), WIDTH, step=step)).square().mean()

    with patience(3):
        assert_trains_alike(*pair(Stack(8)), run, steps=7)


@on_ranks(2)
def test_a_checkpoint_around_a_usual_and_a_rare_call():
    def run(model, step):
        def both(x):
            return model(x).square().mean() + model(x[:3]).square().mean()

        return checkpoint(both, data(4, WIDTH, step=step), use_reentrant=False)

    with patience(100):
        assert_trains_alike(*pair(Stack(1)), run, steps=2)
