import math
import re
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from ranks import DEVICE, on_ranks, pool, slow
from reference import Block, BreakingBlock, Stack, assert_trains_alike, data, link_of, pair, rank
from tensor_memory import Regression, measure_training
from torch.distributed.device_mesh import init_device_mesh

import shardpass
from shardpass import ShardpassError

DEPTH, WIDTH, ROWS = 4, 192, 256


class Deep(Block):
    def forward(self, x):
        return x + self.down(self.up(x).tanh().sin().sin())


def build():
    return Regression(DEPTH, WIDTH, Deep)


def loss(model, step=0, rows=ROWS):
    return model(data(rows, WIDTH, step=step))


def smallest_budget(model, run=loss):
    with pytest.raises(ShardpassError, match="too small") as refused:
        run(model)
    return int(re.search(r"smallest that fits is (\d+) bytes", str(refused.value))[1])


def chosen(model, option):
    return [unit.options[option] for unit in shardpass.explain(model).units if unit.name]


@pytest.mark.slow
@on_ranks(2)
def test_each_budget_holds_and_buys_speed():
    refusing = shardpass.shard_compile(build(), policy=Block, memory_budget="1 kB")
    moved = link_of(refusing).bytes_gathered
    least = smallest_budget(refusing)
    assert link_of(refusing).bytes_gathered == moved
    assert (
        smallest_budget(shardpass.shard_compile(build(), policy=Block, memory_budget=least - 1))
        == least
    )

    saving = shardpass.shard_compile(build(), policy=Block, prefetch=0, reshard_after_forward=True)
    plain = shardpass.explain(saving, args=(data(ROWS, WIDTH),)).peak_bytes
    recomputed, kept, model = [], [], saving
    del saving
    for budget in (least, plain - 1, least * 10):
        del model
        torch.manual_seed(0)
        model, reference = pair(build(), policy=Block, memory_budget=budget)
        assert_trains_alike(model, reference, loss, steps=1)
        assert measure_training(model, loss) <= budget
        assert shardpass.explain(model).peak_bytes <= budget
        recomputed.append(sum(map(bool, chosen(model, "recompute"))))
        kept.append(chosen(model, "reshard_after_forward").count(False))
    assert recomputed[0] > recomputed[1] > recomputed[2] == 0
    assert kept == [0, 0, DEPTH]
    reasons = shardpass.explain(model).units[1].reasons
    assert reasons["reshard_after_forward"] == "the budget has room for it"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "splitting"), [((2,), (0, 1)), ((2,), (1,)), slow((2, 2), (0, 3))]
)
def test_a_tight_budget_splits_the_planners_units_on_any_of_the_ranks(shape, splitting):
    pool(math.prod(shape)).run(train_split, shape=shape, splitting=splitting)


def train_split(shape, splitting):
    def small(model, step=0):
        return loss(model, step, rows=4)

    def accumulate(model, step):
        with getattr(model, "no_sync", nullcontext)():
            small(model, step + 5).backward()
        return small(model, step)

    def least(**options):
        model = shardpass.shard_compile(Regression(2, WIDTH), memory_budget=1, mesh=mesh, **options)
        for param in model.parameters():
            param.grad = torch.zeros_like(param)
        return smallest_budget(model, small)

    mesh = init_device_mesh(DEVICE, shape)
    budget, unsplit = least(), least(policy=Block)
    assert budget < unsplit
    is_split = rank() in splitting
    model, reference = pair(
        Regression(2, WIDTH), memory_budget=budget if is_split else "1GiB", mesh=mesh
    )
    assert_trains_alike(model, reference, accumulate, steps=2)
    report = shardpass.explain(model)
    assert ("blocks.0.up" in [unit.name for unit in report.units]) == is_split
    assert ("all_gather     blocks.0.up" in str(report)) == is_split
    assert ("counted in blocks.0" in report._repr_html_()) == is_split
    if len(splitting) == dist.get_world_size():
        assert measure_training(model, small, microbatches=2) <= budget


@on_ranks(2)
def test_room_for_some_units_keeps_those_that_backward_needs_first():
    ample = shardpass.shard_compile(build(), policy=Block, memory_budget="1GiB", prefetch=0)
    everything = shardpass.explain(ample, args=(data(8, WIDTH),))
    budget = everything.peak_bytes - everything.units[1].nbytes // 2
    del ample  # or it would count against the budget
    model = shardpass.shard_compile(build(), memory_budget=budget, prefetch=0)
    assert measure_training(model, lambda m: loss(m, rows=8)) <= budget
    freed = chosen(model, "reshard_after_forward")
    assert freed[0] and not freed[-1] and freed == sorted(freed, reverse=True)


@on_ranks(2)
def test_room_keeps_units_gathered_across_microbatches_until_a_write():
    model, reference = pair(build(), policy=Block, memory_budget="1GiB")
    gathered = []

    def accumulate(each, step):
        for part in range(3):
            before = link_of(model).bytes_gathered
            with model.no_sync() if part < 2 else nullcontext():
                last = loss(each, 3 * step + part, rows=4)
                last.backward()
            if each is model:
                gathered.append(link_of(model).bytes_gathered - before)
            if (step, part) == (1, 0):
                with torch.no_grad():
                    each.blocks[0].up.weight.mul_(0.5)
        return last.detach()

    assert_trains_alike(model, reference, accumulate, steps=2)
    everything = gathered[0]
    assert everything and gathered == [everything, 0, 0, everything, everything, 0]
    assert all(unit.stays_across_microbatches for unit in shardpass.explain(model).units)


@on_ranks(2)
def test_the_users_options_win():
    def policy(name, module):
        return isinstance(module, Block) and {"recompute": name == "blocks.0"}

    options = {"policy": policy, "reshard_after_forward": True, "prefetch": 3}
    model = shardpass.shard_compile(build(), memory_budget="1GiB", **options)
    loss(model).backward()
    assert chosen(model, "recompute") == [True, False, False, False]
    assert chosen(model, "reshard_after_forward") == [True] * DEPTH
    assert chosen(model, "prefetch") == [3] * DEPTH
    report = shardpass.explain(model)
    assert set(report.units[1].reasons.values()) == {"set by the user"}
    tight = shardpass.shard_compile(build(), memory_budget=report.peak_bytes - 1, **options)
    assert smallest_budget(tight) > report.peak_bytes


@pytest.mark.slow
@on_ranks(2)
def test_longer_inputs_tighten_the_plan_even_on_one_rank_alone():
    budget = smallest_budget(shardpass.shard_compile(build(), memory_budget=1))
    model, reference = pair(build(), memory_budget=budget)

    def growing(each, step):
        return loss(each, step, rows=[4, 6, ROWS if rank() else 8][step])

    assert_trains_alike(model, reference, growing)
    assert any(chosen(model, "recompute")) == bool(rank())
    assert measure_training(model, loss) <= budget

    with pytest.raises(ShardpassError, match="too small"):
        loss(model, rows=4 * ROWS if rank() else 8)
    loss(model).backward()


@on_ranks(2)
def test_all_ranks_plan_with_the_same_measured_hardware():
    model = shardpass.shard_compile(build(), memory_budget="1GiB")
    everyone = [None, None]
    dist.all_gather_object(everyone, model._shardpass.runner.planner.hardware)
    assert everyone[0] == everyone[1] != type(everyone[0])()


@pytest.mark.slow
@on_ranks(2)
def test_the_budget_holds_with_a_break_in_each_block():
    def broken():
        torch.manual_seed(0)
        return Stack(DEPTH, WIDTH, BreakingBlock)

    def run(model, step=0):
        return loss(model, step, rows=2).square().mean()

    least = smallest_budget(shardpass.shard_compile(broken(), memory_budget=1), run)
    for budget, is_freed in [(least, True), (10 * least, False)]:
        model, reference = pair(broken(), memory_budget=budget)
        assert_trains_alike(model, reference, run, steps=2)
        assert measure_training(model, run) <= budget
        assert set(chosen(model, "reshard_after_forward")) == {is_freed}
        assert "not counted" not in str(shardpass.explain(model))


@pytest.mark.slow
@on_ranks(2)
def test_evaluation_between_steps_and_replicas_work_under_a_budget():
    for shape in [(2, 1), (1, 2)]:
        torch.manual_seed(0)
        mesh = init_device_mesh(DEVICE, shape)
        model, reference = pair(Regression(2, WIDTH), mesh=mesh, memory_budget="1GiB")

        def run(each, step):
            with torch.no_grad():
                validation = loss(each, step + 9, rows=4)
            return loss(each, step, rows=4) + validation

        assert_trains_alike(model, reference, run, steps=2)
