"""A job that gets Ctrl-C or a preemption signal saves its last finished step."""

import signal
import time
from contextlib import closing

import pytest
import torch
import torch.distributed as dist
from ranks import Pool, on_ranks, slow
from reference import WIDTH, data, rank
from saved import assert_same, build, raises, snapshot

import shardpass
from shardpass.runtime import signals

UNTRACED = {"disable": ["capture"]}


class Job:
    def __init__(self, places, number=signal.SIGINT, times=1, **options):
        """Each rank signals itself at its place in the second step."""
        self.model, self.optimizer = build(**options)
        self.done, self._place, self._signals = 0, places[rank()], [number] * times
        self.model.block.register_forward_hook(self._in_forward)
        self.optimizer.register_step_pre_hook(lambda *_: self._pass("in the step"))

    @torch.compiler.disable
    def _in_forward(self, module, args, output):
        self._pass("in forward")
        output.register_hook(lambda grad: self._pass("in backward"))

    def _pass(self, place):
        if self.done == 1 and place == self._place:
            for number in self._signals:
                signal.raise_signal(number)

    def train(self, steps):
        while self.done < steps:
            self._pass("before forward")
            self.model(data(3, WIDTH, step=self.done)).sum().backward()
            self._pass("before the step")
            self.optimizer.step()
            self.optimizer.zero_grad()
            self._pass("after the step")
            self.done += 1

    def save(self, path):
        shardpass.save(path, self.model, self.optimizer, extra=self.done)


def assert_holds(path, steps):
    resumed, expected = build(seed=1), Job([None, None], **UNTRACED)
    assert shardpass.load(path, *resumed) == steps
    expected.train(steps)
    assert_same(snapshot(*resumed), snapshot(expected.model, expected.optimizer), exactly=False)


@pytest.fixture
def own_ranks():
    with closing(Pool(2)) as ranks:
        yield ranks


@pytest.mark.parametrize(
    ("places", "steps"),
    [
        (("before the step", "after the step"), 3),
        slow(("in forward", "in the step"), 2),
        slow(("in backward", "before forward"), 2),
    ],
)
@on_ranks(2)
def test_all_ranks_stop_between_the_same_steps(tmp_path, places, steps):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    job = Job(places)
    with pytest.raises(KeyboardInterrupt):
        job.train(9)
    job.save(tmp_path)
    assert_holds(tmp_path, steps)
    job.train(4)
    assert job.done == 4


@pytest.mark.slow
@on_ranks(2)
def test_a_handler_may_save_and_training_goes_on(tmp_path):
    job = Job(("in forward", "in backward"), signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, lambda *_: job.save(tmp_path))
    job.train(4)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert_holds(tmp_path, 2)


def stop_at_once(path, places, handler_saves=False, error=None):
    # Only a signal within a call meets a graph.
    is_in_a_call = {"in forward", "in backward"} & {*places}
    job = Job(places, times=2, **({} if is_in_a_call else UNTRACED))

    def handler(*_):
        if handler_saves:
            job.save(path)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handler)
    with pytest.raises((KeyboardInterrupt, shardpass.ShardpassError)):
        job.train(9)
    if error:
        with raises(error):
            job.save(path)
        return
    if not handler_saves:
        job.save(path)
    assert_holds(path, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "places",
    [
        ("in forward", "in backward"),
        slow(("before forward", "in forward")),
        slow(("in backward", None)),
    ],
)
def test_a_second_signal_stops_at_once_and_the_shards_are_still_saved(own_ranks, tmp_path, places):
    own_ranks.run(stop_at_once, path=tmp_path, places=places)


@pytest.mark.slow
def test_a_handler_may_save_in_the_middle_of_a_call(own_ranks, tmp_path):
    own_ranks.run(stop_at_once, path=tmp_path, places=("in forward",) * 2, handler_saves=True)


@pytest.mark.slow
@pytest.mark.parametrize("other", ["after the step", None])
def test_shards_of_different_steps_are_not_saved(own_ranks, tmp_path, other):
    places = ("before the step", other)
    own_ranks.run(stop_at_once, path=tmp_path, places=places, error="belong together")
    assert not list(tmp_path.iterdir())


def wait_for_a_held_signal():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    Job([None, None], **UNTRACED).train(1)
    dist.barrier()
    signals.PATIENCE_SECONDS = 1
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
        time.sleep(200)


@pytest.mark.slow
def test_a_signal_arrives_without_a_further_call(own_ranks):
    own_ranks.run(wait_for_a_held_signal)


def interrupt_twice_from_a_hook():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, stepped = build()[0], []

    def step(param):
        stepped.append(param)
        if len(stepped) == 1:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    params = [*model.block.parameters(), *model.head.parameters()]
    for param in params:
        param.register_post_accumulate_grad_hook(step)
    with pytest.raises((KeyboardInterrupt, shardpass.ShardpassError)):
        model(data(3, WIDTH)).sum().backward()
        time.sleep(200)
    assert len(stepped) == len(params)


@pytest.mark.slow
def test_a_second_signal_waits_for_the_hooks_that_may_be_stepping(own_ranks):
    own_ranks.run(interrupt_twice_from_a_hook)
