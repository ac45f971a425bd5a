"""Under a budget, tokens that crowd on one rank's experts travel in rounds."""

import pytest
import torch
from ranks import on_ranks, slow
from reference import assert_trains_alike, pair, rank
from tensor_memory import measure_training
from test_expert_parallel import Mixture, language_loss, loss_of, mixture

import shardpass


def favourite(step):
    """All tokens go to the first rank, then to the last, then wherever they like."""
    return 4 * torch.eye(4)[3 * step] if step < 2 else None


@pytest.mark.parametrize("how", ["plain", "frozen input", *map(slow, ["recompute", "checkpoint"])])
@on_ranks(2)
def test_rounds_change_no_number(how):
    options = {"recompute": True} if how == "recompute" else {}
    source = Mixture(depth=1 if how == "frozen input" else 2)
    model, reference = pair(source, expert_parallel=2, memory_budget="1GiB", **options)

    def run(each, step):
        rows, is_checkpointed = 24 - 21 * rank() * (step == 1), how == "checkpoint"
        return loss_of(each, step, rows, favourite=favourite(step), is_checkpointed=is_checkpointed)

    assert_trains_alike(model, reference, run)
    assert "any later rounds" in str(shardpass.explain(model))


@pytest.mark.slow
@on_ranks(2)
def test_experts_with_a_bias_each():
    source = mixture("gpt-oss", num_hidden_layers=1)
    with torch.no_grad():
        source.model.layers[0].mlp.router.bias[:2] += 10
    model, reference = pair(source, expert_parallel=2, memory_budget="1GiB")
    assert_trains_alike(model, reference, language_loss, steps=2)


@on_ranks(2)
def test_the_prediction_holds_when_one_rank_gets_every_token():
    model = shardpass.shard_compile(Mixture(width=32), expert_parallel=2, memory_budget="1GiB")
    peak = measure_training(model, lambda each: loss_of(each, 0, 2048, 32, favourite=favourite(0)))
    assert peak <= 1.02 * shardpass.explain(model).peak_bytes
