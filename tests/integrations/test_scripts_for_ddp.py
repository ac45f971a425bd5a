"""Scripts for `DistributedDataParallel` and Accelerate under `run`, against the same under DDP."""

import copy
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from accelerate import Accelerator
from accelerate.local_sgd import LocalSGD
from frameworks import as_under_run, eagerly, on_two_ranks, tiny_model_folder
from ranks import slow
from reference import WIDTH, Stack, assert_close, assert_same_weights, rank, square_loss
from safetensors.torch import load_file
from saved import raises
from test_trainer import make, numbers, tiny
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP


def both(script):
    """What it returns under `run`, and without."""
    results = []
    for switch in (as_under_run(), nullcontext()):
        torch.manual_seed(0)
        with switch:
            results.append(script())
    return results


def is_sharded(model):
    return all(isinstance(param, DTensor) for param in model.parameters())


@on_two_ranks
def test_a_loop_with_an_early_optimizer_accumulation_and_buffers():
    class Own(DDP):
        def __init__(self, module):
            DDP.__init__(self, module, find_unused_parameters=True)

    def script():
        torch.manual_seed(rank())
        model = nn.Sequential(nn.BatchNorm1d(WIDTH), Stack(depth=1))
        optimizer = torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.1)
        wrapped = Own(model)
        wrapped.register_comm_hook(None, default_hooks.allreduce_hook)
        assert wrapped.module is model and isinstance(wrapped, DDP)
        for step in range(6):
            wrapped.require_backward_grad_sync = step % 3 != 0
            with wrapped.no_sync() if step % 3 == 1 else nullcontext():
                loss = square_loss(wrapped, step)
            loss.backward()
            if step % 3 == 2:
                for param in model.parameters():
                    dist.all_reduce(param.grad)
                optimizer.step()
                optimizer.zero_grad()
        return wrapped

    ours, theirs = both(script)
    assert is_sharded(ours) and not is_sharded(theirs)
    assert_same_weights(ours, theirs)
    with eagerly():
        assert_close(square_loss(copy.deepcopy(ours), 9), square_loss(theirs, 9))


@on_two_ranks
@eagerly()
def test_a_subgroup_and_ignored_parameters():
    groups = [dist.new_group([each]) for each in range(2)]

    def script():
        model = Stack(depth=1)
        model._ddp_params_and_buffers_to_ignore = ["head.bias"]
        square_loss(DDP(model, process_group=groups[rank()]), 0).backward()
        return model

    ours, theirs = both(script)
    assert type(ours.head.bias) is nn.Parameter and isinstance(ours.head.weight, DTensor)
    assert_close(ours.head.weight.grad, theirs.head.weight.grad)


@on_two_ranks
@eagerly()
def test_buffers_that_ddp_leaves_alone_stay_each_ranks_own():
    def script():
        found = []
        for given in ({}, {"broadcast_buffers": False}, {"init_sync": False}):
            model = Stack(depth=1)
            for name in ("ignored", "other"):
                model.register_buffer(name, torch.tensor(rank()))
            model._ddp_params_and_buffers_to_ignore = ["ignored"]
            wrapped = DDP(model, **given)
            found.append(torch.stack([model.ignored, model.other]))
            square_loss(wrapped, 0).backward()
            found.append(torch.stack([model.ignored, model.other]))
        return found

    torch.testing.assert_close(*both(script))


@on_two_ranks
@eagerly()
def test_what_needs_each_ranks_own_weights_is_refused():
    with as_under_run():
        wrapped, accelerator = DDP(Stack(depth=1)), Accelerator(cpu=True)
    with raises("powerSGD_hook"):
        wrapped.register_comm_hook(None, powerSGD_hook.powerSGD_hook)
    with raises("same process group"):
        wrapped.register_comm_hook(dist.new_subgroups(1)[0], default_hooks.allreduce_hook)
    with raises("same number of batches"), wrapped.join():
        pass
    prepared = accelerator.prepare(Stack(depth=1))
    local_sgd = LocalSGD(accelerator, prepared, local_sgd_steps=4)
    for model, unsynced in ((wrapped, wrapped.no_sync()), (prepared, local_sgd)):
        with unsynced:
            square_loss(model, 0).backward()
        with raises("LocalSGD"):
            torch.optim.SGD(model.parameters(), 0.1).step()


@on_two_ranks
def test_models_that_share_a_weight_or_a_module():
    def script():
        first, second, accelerator = Stack(depth=1), Stack(depth=1), Accelerator(cpu=True)
        second.head.weight, second.blocks[0].up = first.head.weight, first.blocks[0].up
        together = nn.ModuleList([first, second])
        optimizer = torch.optim.SGD(together.parameters(), 0.1)
        *models, optimizer = accelerator.prepare(first, second, optimizer)
        for step in range(4):
            accelerator.backward(square_loss(models[step % 2], step))
            optimizer.step()
            optimizer.zero_grad()
        return together

    ours, theirs = both(script)
    assert is_sharded(ours) and ours[0].head.weight is ours[1].head.weight
    assert_same_weights(ours, theirs)


@on_two_ranks
@eagerly()
def test_adapters_that_are_added_after_the_trainer_is_built(tmp_path):
    def script():
        trainer = make(hf.Trainer, tmp_path, logging_steps=1)
        trainer.model.add_adapter(peft.LoraConfig(target_modules=["v_proj"]))
        trainer.train()
        return trainer

    ours, theirs = both(script)
    assert is_sharded(ours.model) and ours.model_wrapped.module is ours.model
    assert numbers(ours) == pytest.approx(numbers(theirs), abs=1e-5)
    for found, expected in zip(ours.model.parameters(), theirs.model.parameters(), strict=True):
        torch.testing.assert_close(found.full_tensor(), expected, atol=1e-4, rtol=0)


PROMPTS = {
    "p-tuning": (peft.PromptEncoderConfig, {"encoder_hidden_size": 8}),
    "lstm": (
        peft.PromptEncoderConfig,
        {"encoder_hidden_size": 8, "encoder_reparameterization_type": "LSTM"},
    ),
    "prefix": (peft.PrefixTuningConfig, {"prefix_projection": True, "encoder_hidden_size": 8}),
    "prompt": (peft.PromptTuningConfig, {}),
}


@pytest.mark.parametrize("method", ["p-tuning", "prefix", slow("lstm"), slow("prompt")])
@on_two_ranks
@eagerly()
def test_pefts_prompt_methods_train_and_save(method, tmp_path):
    def script():
        kind, settings = PROMPTS[method]
        config = kind(task_type="CAUSAL_LM", num_virtual_tokens=3, **settings)
        accelerator, model = Accelerator(cpu=True), peft.get_peft_model(tiny(), config)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
        ids = torch.arange(5)[None] + rank()
        accelerator.backward(model(input_ids=ids, labels=ids).loss)
        optimizer.step()
        folder, state = tmp_path / type(accelerator).__name__, accelerator.get_state_dict(model)
        if accelerator.is_main_process:
            model.module.to(accelerator.device).save_pretrained(folder, state_dict=state)
        accelerator.wait_for_everyone()
        return load_file(folder / "adapter_model.safetensors")

    torch.testing.assert_close(*both(script))


@pytest.mark.parametrize("kind", [slow("full"), "lora", slow("four-bit")])
@on_two_ranks
@eagerly()
def test_trl_sends_unsharded_weights_to_vllm(kind, tmp_path):
    from trl.generation import vllm_generation

    path = tiny_model_folder(tmp_path / "model")

    def script():
        bits = hf.BitsAndBytesConfig(load_in_4bit=True) if kind == "four-bit" else None
        model = hf.AutoModelForCausalLM.from_pretrained(path, quantization_config=bits)
        if kind != "full":
            config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
            model = peft.get_peft_model(model, config)
        accelerator, received = Accelerator(cpu=True), {}
        accelerator.prepare(model)
        server = SimpleNamespace(
            update_named_params=lambda metadata, weights: received.update(weights),
            init_communicator=lambda device: None,
            reset_prefix_cache=lambda: None,
            reset_encoder_cache=lambda: None,
            get_server_info=lambda: {"lora_config": None},
        )
        names = {
            "VLLMClient": lambda **_: server,
            "is_vllm_available": lambda min_version=None: min_version is None,
        }
        with mock.patch.multiple(vllm_generation, **names):
            vllm_generation.VLLMGeneration(model, accelerator, None, "server").sync_weights()
        return received

    ours, theirs = both(script)
    assert bool(ours) == (rank() == 0) and all(type(w) is torch.Tensor for w in ours.values())
    torch.testing.assert_close(ours, theirs)
