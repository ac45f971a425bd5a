"""A plain Accelerate loop around a sharded model, against the same loop with DDP."""

from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from frameworks import on_two_ranks, run_example
from reference import WIDTH, Stack, data, rank, whole
from safetensors.torch import load_file
from saved import assert_same, raises, snapshot, step

import shardpass


@pytest.mark.parametrize(("precision", "tolerance"), [("no", 1e-6), ("bf16", 1e-3)])
@on_two_ranks
def test_the_loop_matches_ddp(precision, tolerance):
    models = []
    for is_sharded in (True, False):
        accelerator = Accelerator(
            cpu=True, gradient_accumulation_steps=2, mixed_precision=precision
        )
        torch.manual_seed(0)
        models.append(model := Stack(depth=2))
        if is_sharded:
            accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
            shardpass.shard_compile(model, fullgraph=True)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        assert (model is models[-1]) == is_sharded
        for number in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(model(data(4, WIDTH, step=number)).square().mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
                optimizer.zero_grad()
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        torch.testing.assert_close(whole(ours), theirs, atol=tolerance, rtol=0)


@pytest.mark.slow
@on_two_ranks
def test_the_example(tmp_path):
    variables, losses = run_example("accelerate_loop.py", tmp_path)
    assert rank() or losses[-1] < losses[0] / 2
    shardpass.load(tmp_path / "accelerate_run", variables["model"], variables["optimizer"])


@on_two_ranks
def test_a_stock_accelerator_saves_and_loads_all_ranks_shards(tmp_path):
    def prepared(seed, is_known=True):
        accelerator = Accelerator(cpu=True)
        torch.manual_seed(seed)
        model = Stack(depth=1)
        if is_known:
            accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        shardpass.shard_compile(model)
        return accelerator, model, accelerator.prepare(torch.optim.AdamW(model.parameters()))

    (first, *saved), (second, *resumed) = prepared(0), prepared(1)
    step(*saved)
    first.save_state(tmp_path / "state")
    second.load_state(tmp_path / "state")
    for pair in (saved, resumed):
        step(*pair)
    assert_same(snapshot(*resumed), snapshot(*saved))
    first.save_model(saved[0], tmp_path)
    assert_same(load_file(tmp_path / "model.safetensors"), snapshot(saved[0])["weights"])
    assert type(first) is Accelerator
    with raises("a model that this Accelerator does not know"):
        prepared(2, is_known=False)[0].save_state(tmp_path / "other")


@on_two_ranks
def test_a_sharded_model_gets_our_advice_on_gpus_too():
    accelerator, model = Accelerator(cpu=True), shardpass.shard_compile(Stack())
    with mock.patch.object(Accelerator, "multi_device", True), raises("shardpass run script.py"):
        accelerator.prepare(model)
