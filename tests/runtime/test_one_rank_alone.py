"""One rank saves, samples and logs by itself, and gets what it would from an unsharded model."""

import copy
import io
import os
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from architectures import SIZES, VOCABULARY, text
from meshes import hybrid_mesh
from ranks import LIMIT_SECONDS, Pool, _context, on_ranks, on_simulated_device, slow
from reference import (
    WIDTH,
    Stack,
    assert_close,
    assert_same_weights,
    average_gradients,
    capture,
    data,
    pair,
    rank,
)
from safetensors.torch import load, save
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

import shardpass
from shardpass import ShardpassError
from shardpass.runtime import session, shard_server
from shardpass.runtime.transport import sockets


class Job:
    """A model and its optimizer, sharded or not. The reference's collectives come first."""

    def __init__(self, model, is_sharded):
        self.model, self.is_sharded = model, is_sharded
        self.optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def backward(self, step):
        self.model(data(4, WIDTH, step=step).to(self.device)).square().mean().backward()
        if not self.is_sharded:
            average_gradients(self.model)

    def step(self, step):
        self.backward(step)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @property
    def device(self):
        return self.model.head.weight.device


def assert_alike(script, device=None, **options):
    """`script(job)` returns plain values, on the ranks that read."""
    model, reference = pair(Stack(depth=2), disable=["capture"], **options)
    expected = script(Job(reference.to(device), False))
    torch.testing.assert_close(script(Job(model, True)), expected, check_device=False)
    dist.barrier()
    assert_same_weights(model, reference)


def reopened(value):
    torch.save(value, file := io.BytesIO())
    assert b"shardpass" not in file.getvalue() and b"DTensor" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()))


def read_everything(job):
    model, weight = job.model, job.model.blocks[0].up.weight
    hook = model.head.register_forward_hook(lambda _, x, y: y * weight.sum().item())
    with torch.no_grad(), hook:
        output = model(data(3, WIDTH).to(job.device))
    copies = {name: value.cpu().clone() for name, value in model.state_dict().items()}
    assert not any(isinstance(each, DTensor) for each in copies.values())
    return [
        output,
        copies,
        reopened([model.state_dict(), job.optimizer.state_dict()["state"]]),
        load(save(model.state_dict())),
        [p.norm().item() for p in model.parameters()],
        nn.utils.parameters_to_vector(model.parameters()).detach(),
        [
            weight.t()[1].tolist(),
            weight.detach().cpu().numpy().sum().item(),
            float(f"{weight.max():.3f}"),
        ],
    ]


@pytest.mark.parametrize("others", [slow("train on"), "wait in a collective"])
@on_ranks(3)
def test_any_rank_reads_while_the_others(others):
    def script(job):
        found = []
        for step in range(3):
            job.step(step)
            if rank() == step:
                found += read_everything(job)
            if others == "wait in a collective":
                dist.all_reduce(torch.ones(1))
        return found

    assert_alike(script)


@on_ranks(4)
def test_on_a_hybrid_mesh_and_with_each_rank_at_another_read():
    def script(job):
        job.step(0)
        found = read_everything(job) if rank() == 3 else []
        found.append(list(job.model.parameters())[rank()].abs().max().item())
        job.step(1)
        return found

    assert_alike(script, mesh=hybrid_mesh())


@on_ranks(2)
def test_a_read_waits_for_a_late_step_and_a_step_for_a_late_read():
    def script(job):
        found, delay = [], 0.3 * job.is_sharded
        job.optimizer.register_step_pre_hook(lambda *_: time.sleep(delay * rank()))
        for step in range(2):
            job.backward(step)
            if rank() == 0:
                time.sleep(delay * step)
                found += [(p.grad.norm().item(), p.sum().item()) for p in job.model.parameters()]
            nn.utils.clip_grad_norm_(job.model.parameters(), 0.1)
            job.optimizer.step()
            job.optimizer.zero_grad()
            if rank() == 0:
                found.append(reopened(job.model.state_dict()))
        return found

    assert_alike(script)


@on_ranks(2)
def test_averages_and_copies_of_one_rank_and_of_all():
    def script(job):
        model, found = job.model, []
        everyones = [p.detach().clone() for p in model.parameters()]
        assert all(isinstance(each, DTensor) == job.is_sharded for each in everyones)
        if rank() == 0:
            averaged = torch.optim.swa_utils.AveragedModel(model)
            own = [p.detach().clone() for p in model.parameters()]
        for step in range(3):
            job.step(step)
            for mean, param in zip(everyones, model.parameters(), strict=True):
                mean.sub_(0.5 * (mean - param.detach()))
                norm = (param.detach() * 2).norm()  # which rank 1 soon lets go of
                if rank() == 0:
                    found.append(norm.item())
            if rank() == 0:
                averaged.update_parameters(model)
                for mean, param in zip(own, model.parameters(), strict=True):
                    mean.lerp_(param.detach(), 0.5)
        if rank() == 0:
            plain = reopened(averaged.state_dict())
            found += [own, reopened(everyones), plain, averaged(data(3, WIDTH))]
            torch.save(averaged, file := io.BytesIO())
            assert b"shardpass" not in file.getvalue()
        return found

    assert_alike(script)


@contextmanager
def counting_fetches():
    with mock.patch.object(
        sockets.Sockets, "ask", autospec=True, side_effect=sockets.Sockets.ask
    ) as ask:
        yield lambda: sum(call.args[2] == "rows" for call in ask.call_args_list)


@on_ranks(2)
def test_ranks_that_read_together_fetch_nothing_and_ask_only_once():
    model, reference = pair(Stack(depth=1))
    group, rounds = model._shardpass.session.group, []
    job = Job(model, True)
    with counting_fetches() as fetches, capture("eager"):
        for step in range(3):
            time.sleep(0.3 * rank() * (step == 0))
            before = group.rounds
            with torch.no_grad():
                assert_close(model(data(3, WIDTH)), reference(data(3, WIDTH)))
                assert isinstance(model.head.weight * 2, DTensor)
            rounds.append(group.rounds - before)
        assert_close(reopened(job.model.state_dict())["head.bias"], reference.head.bias)
        assert not fetches()
    assert rounds[2] == rounds[1] <= rounds[0] - 2


@on_ranks(2)
def test_a_call_that_all_ranks_used_to_make_may_be_made_alone():
    precision = MixedPrecisionPolicy(torch.bfloat16)
    model = nn.Sequential(nn.Embedding(500, WIDTH), Stack(depth=2))
    model, outputs = shardpass.shard_compile(model, mixed_precision=precision), []
    for is_called in (True, True, rank() == 0, True):
        if is_called:
            outputs.append(torch.no_grad()(model)(torch.tensor([1, 499, rank()])))
        dist.barrier()
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@on_ranks(2)
def test_an_idle_rank_is_waited_for_only_once(tmp_path):
    model, reference = pair(Stack(depth=1))
    if rank():
        while not (tmp_path / "done").exists():
            time.sleep(0.01)
    else:
        with mock.patch.object(session, "PATIENCE_SECONDS", 0.1):
            assert_close(model.head.bias.full_tensor(), reference.head.bias)
        with mock.patch.object(session, "PATIENCE_SECONDS", 1000), shardpass.gathered(model):
            assert_same_weights(model, reference)
        (tmp_path / "done").touch()
    dist.barrier()
    assert_same_weights(model, reference)


@on_ranks(3)
def test_a_write_waits_for_late_ranks_that_a_read_has_given_up_on():
    model, reference = pair(Stack(depth=1))
    time.sleep(0.3 * rank())
    with mock.patch.object(session, "PATIENCE_SECONDS", 0.05), torch.no_grad():
        for param in (*model.parameters(), *reference.parameters()):
            param.div_(1 + param.abs().max().item())
        sums = []
        for params in (list(model.parameters()), list(reference.parameters())):
            # The first rank has the fewest reads, and so comes to the write first.
            sums.append([param.sum().item() for param in params[rank() : 2 * rank() + 1]])
            torch._foreach_mul_(params, 2)
    assert sums[0] == pytest.approx(sums[1], abs=1e-5)
    assert_same_weights(model, reference)


@on_ranks(2)
def test_a_copy_of_one_rank_is_not_paired_with_a_later_one_of_all():
    model = shardpass.shard_compile(Stack(depth=1))
    if rank() == 0:
        own = copy.deepcopy(model)
        assert not isinstance(own.head.weight, DTensor)
    assert isinstance(copy.deepcopy(model).head.weight, DTensor)
    if rank() == 0:
        assert not isinstance(model.head.weight.clone(), DTensor)
    assert isinstance(model.head.weight.clone(), DTensor)


@on_ranks(2)
def test_copies_that_ranks_have_made_at_different_times_cannot_train_apart():
    model = shardpass.shard_compile(Stack(depth=1))
    for turn in range(2):
        if rank() == turn:
            own = copy.deepcopy(model)
        dist.barrier()
    with pytest.raises(ShardpassError, match="not averaged over the ranks"):
        Job(own, True).step(0)
    Job(copy.deepcopy(own), True).step(0)


@on_ranks(2)
def test_what_one_rank_cannot_do_alone_is_refused():
    model = shardpass.shard_compile(nn.Embedding(4, 3, max_norm=0.1), disable=["capture"])
    if rank() == 0:
        with pytest.raises(ShardpassError, match="may only read"), torch.no_grad():
            model(torch.tensor([1]))
        with pytest.raises(ShardpassError, match="gradient cannot be averaged"):
            model.weight.sum().backward()
    dist.barrier()
    if rank() == 0:  # the other rank has gone on to a write
        with pytest.raises(ShardpassError, match="'weight' alone, but rank 1 has it in another"):
            torch.save(model.state_dict(), io.BytesIO())
    model.weight.data.mul_(2)
    dist.barrier()
    model(torch.tensor([1]))


@on_ranks(2)
def test_a_saved_optimizer_resumes_with_sharded_state():
    def script(job):
        job.step(0)
        job.optimizer.load_state_dict(reopened(job.optimizer.state_dict()))
        job.step(1)
        states = job.optimizer.state.values()
        assert all(isinstance(s["momentum_buffer"], DTensor) == job.is_sharded for s in states)
        return []

    assert_alike(script)


@pytest.mark.parametrize("budget", [None, slow("1GiB")])
@on_ranks(2)
def test_generate_and_save_pretrained(budget, tmp_path):
    config = hf.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **SIZES)
    model, reference = pair(hf.LlamaForCausalLM(config), memory_budget=budget)
    if rank() == 0:
        prompt, options = text(0)["input_ids"], {"max_new_tokens": 3, "do_sample": False}
        assert torch.equal(model.generate(prompt, **options), reference.generate(prompt, **options))
        model.save_pretrained(tmp_path)
        assert_same_weights(hf.LlamaForCausalLM.from_pretrained(tmp_path), reference)
    assert_same_weights(model, reference)


@on_ranks(2)
def test_a_client_without_the_secret_gets_nothing():
    ours = shardpass.shard_compile(Stack(depth=1))._shardpass.session.group.sockets
    wire = sockets._Wire(socket.create_connection(ours.card[:2], 30))
    with pytest.raises(AuthenticationError):
        answer_challenge(wire, b"a guess")
    with pytest.raises((EOFError, ConnectionError)):
        wire.receive()


@pytest.mark.slow
@on_simulated_device(2)
def test_on_a_device_the_answer_needs_no_other_stream_and_no_memory():
    from simulated_device import device

    def script(job):
        job.step(0)
        job.model.head.bias.data.mul_(2)
        found = read_everything(job) if rank() == 0 else []
        dist.all_reduce(torch.ones(1, device="sim"))
        return found

    def watched(call):
        def method(*args):
            if "_serve" in threading.current_thread().name:
                calls.append((call.__name__, *args))
            return call(*args)

        return method

    calls, order = [], device.order
    with (
        mock.patch.object(device.allocator, "take", watched(device.allocator.take)),
        mock.patch.multiple(order, issue=watched(order.issue), record=watched(order.record)),
        mock.patch("torch.distributed.barrier", lambda: None),
    ):
        assert_alike(script, "sim")
    work = [call for call in calls if call[0] == "issue"]
    assert not [call for call in calls if call[0] == "take"]
    assert (work or rank() == 0) and all(stream != 0 for _, stream, *_ in calls)


def die_before_a_read():
    model = shardpass.shard_compile(Stack(depth=1), timeout=20)
    dist.barrier()
    if rank() == 1:
        os._exit(1)
    with pytest.raises(ShardpassError, match="rank 1 closed its connection"):
        torch.save(model.state_dict(), io.BytesIO())


@pytest.mark.slow
def test_a_dead_rank_is_named():
    ranks = Pool(2)
    try:
        ranks.run(die_before_a_read, may_die=[1])
    finally:
        ranks.close()


def read_after_the_end(place, folder):
    """The other rank returns from here, and so lets go of its model and its optimizer."""
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=place)
    model, reference = pair(Stack(depth=1), disable=["capture"])
    jobs = Job(model, True), Job(reference, False)
    for job in jobs:
        job.step(0)
    dist.destroy_process_group()
    if place == 0:
        time.sleep(0.5)
        with mock.patch("reference.rank", lambda: 0):
            torch.testing.assert_close(*map(read_everything, jobs), check_device=False)


def exit_early(place, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=place)
    shardpass.shard_compile(Stack(depth=1))
    if not place:
        with pytest.raises(RuntimeError):
            dist.barrier()


def fail_early(place, folder):
    """As under `mp.spawn`, which learns of an exception only when the child has exited."""
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=place)
    shardpass.shard_compile(Stack(depth=1))
    dist.all_reduce(failing := torch.tensor(place * os.getpid()))
    if place:
        sys.exit(3)
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(int(failing)).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)


@pytest.mark.parametrize(
    ("script", "codes"),
    [(read_after_the_end, [0, 0]), slow(exit_early, [0, 0]), slow(fail_early, [0, 3])],
)
def test_a_rank_stays_for_a_reader_but_not_for_one_that_waits_for_it(script, codes, tmp_path):
    processes = [_context.Process(target=script, args=(r, tmp_path)) for r in range(2)]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(LIMIT_SECONDS)
        assert [process.exitcode for process in processes] == codes
    finally:
        for process in processes:
            process.kill()


@on_ranks(2)
def test_a_write_through_to_local_is_not_mixed_into_a_read():
    model, reference = pair(Stack(), timeout=20)
    weight = model.head.weight

    @torch.no_grad()
    def double():
        weight.to_local().mul_(2)

    if rank():
        double()
    dist.barrier()
    if not rank():
        with pytest.raises(ShardpassError, match="another state"):
            weight.detach().sum().item()
        double()
        assert_close(weight.detach().sum(), 2 * reference.head.weight.sum(), "the sum")
    dist.barrier()


@on_ranks(2)
def test_nor_is_one_through_rows_that_were_taken_before_the_step():
    job = Job(shardpass.shard_compile(Stack(depth=1), disable=["capture"]), True)
    rows = job.model.head.weight.to_local()
    job.step(0)
    if not rank():
        with pytest.raises(ShardpassError, match="another state"):
            job.model.head.weight.full_tensor()
    with torch.no_grad():
        rows.mul_(2)
    dist.barrier()
    alone = None if rank() else job.model.head.weight.full_tensor()
    dist.barrier()
    together = job.model.head.weight.full_tensor()
    assert rank() or torch.equal(alone, together)


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, shardpass.clip_grad_norm_])
@on_ranks(2)
def test_a_norm_from_before_clipping_is_never_computed_from_clipped_gradients(clip):
    job = Job(shardpass.shard_compile(Stack(depth=1), disable=["capture"]), True)
    job.backward(0)
    for _ in range(2):  # the second time, the ranks do not ask each other
        norm = job.model.head.weight.grad.norm()
    clip(job.model.parameters(), 1e-6)
    if rank():
        del norm
    else:
        with pytest.raises(ShardpassError, match="does not have it"):
            norm.item()
    dist.barrier()


@on_ranks(2)
def test_the_search_for_a_name_is_linear_with_an_optimizer_for_each_parameter():
    job = Job(shardpass.shard_compile(Stack(depth=2), disable=["capture"]), True)
    optimizers = [torch.optim.Adam([param]) for param in job.model.parameters()]
    job.backward(0)
    for optimizer in optimizers:
        optimizer.step()
    state = optimizers[-1].state[job.model.head.bias]["exp_avg"]
    with mock.patch.object(shard_server, "_state_of", wraps=shard_server._state_of) as look:
        state.full_tensor()
    assert [call.args[1] is job.model.head.bias for call in look.call_args_list].count(True) == 1
