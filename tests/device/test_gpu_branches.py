"""Unchanged Accelerate and Trainer scripts, where those libraries believe that they have GPUs."""

import copy
import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers as hf
from accelerate import Accelerator, DistributedType, PartialState
from architectures import VOCABULARY, llama
from frameworks import as_under_torchrun, switched_on
from on_device import rows
from ranks import on_simulated_device
from reference import Stack, assert_same_weights, average_gradients
from simulated_device import BACKEND, device, watch


@contextmanager
def as_on_gpus():
    """Both libraries know devices by name, so they are told what they would find out of CUDA."""
    found = BACKEND, DistributedType.MULTI_GPU
    with (
        as_under_torchrun(),
        mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="sim:0"),
        mock.patch.object(PartialState, "_prepare_backend", return_value=found),
        mock.patch("transformers.training_args.is_torch_bf16_gpu_available"),
    ):
        yield


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "dtype"), [("no", None), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
@on_simulated_device(2)
@as_on_gpus()
def test_an_accelerate_loop(precision, dtype, tmp_path):
    with switched_on():
        accelerator = Accelerator(mixed_precision=precision, gradient_accumulation_steps=2)
    model = Stack(depth=2)
    reference = copy.deepcopy(model).to("sim")
    optimizer, theirs = (torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (model, reference))
    model, optimizer = accelerator.prepare(model, optimizer)
    assert accelerator.multi_device
    if dtype == torch.float16:
        accelerator.scaler.load_state_dict({**accelerator.scaler.state_dict(), "scale": 256.0})
    scale = accelerator.scaler.get_scale() if accelerator.scaler else 1

    for step in range(6):
        batch = rows(4, 7)(step)
        with watch(device.synchronizations) as waits, accelerator.accumulate(model):
            accelerator.backward(model(**batch).square().mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        with torch.autocast("sim", dtype, enabled=bool(dtype)):
            output = reference(**batch)
        (output.float().square().mean() / 2 * scale).backward()
        if step % 2:
            average_gradients(reference)
            torch._foreach_div_([param.grad for param in reference.parameters()], scale)
            torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
            theirs.step()
            theirs.zero_grad()
    assert_same_weights(model, reference)
    # A scaler asks whether to skip the step.
    assert waits.total() == (dtype == torch.float16), waits

    accelerator.save_state(tmp_path)
    with torch.no_grad():
        torch._foreach_zero_(list(model.parameters()))
    accelerator.load_state(tmp_path)
    assert_same_weights(model, reference)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"offload": True}])
@on_simulated_device(2)
@as_on_gpus()
def test_a_trainer_trains_evaluates_saves_and_resumes(options, tmp_path):
    ids = torch.randint(3, VOCABULARY, (4, 6))
    texts = [{"input_ids": row, "labels": row} for row in ids]
    initial = llama(num_hidden_layers=1)
    rate = {"learning_rate": 0.01, "lr_scheduler_type": "constant", "adam_epsilon": 1e-3}

    def trainer():
        arguments = hf.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, max_steps=3, save_steps=2, **rate
        )
        with switched_on(**options):
            return hf.Trainer(copy.deepcopy(initial), arguments, None, texts, texts)

    # Each step has all the texts, in whatever order.
    reference, ids = copy.deepcopy(initial).to("sim"), ids.to("sim")
    optimizer = torch.optim.Adam(reference.parameters(), 0.01, eps=1e-3)
    for _ in range(3):
        reference(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    (first := trainer()).train()
    assert first.args.device.type == "sim" and first.accelerator.multi_device
    assert_same_weights(first.model, reference)
    expected = reference(ids, labels=ids).loss.item()
    assert first.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    first.save_model(tmp_path / "saved")
    assert_same_weights(hf.LlamaForCausalLM.from_pretrained(tmp_path / "saved"), reference)
    (second := trainer()).train(str(tmp_path / "checkpoint-2"))
    assert_same_weights(second.model, reference)
