"""ShardpassStrategy in Lightning's Trainer, against the same Trainer with DDP."""

import importlib
import os
import sys
from unittest import mock

import pytest
import torch
from frameworks import eagerly, launch_example, on_two_ranks
from lightning.pytorch import Callback, callbacks, utilities
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning_models import Regression, ddp, loader, trainer
from reference import WIDTH, Stack, assert_no_buffer_is_held, assert_same_weights, rank, whole
from torch import nn
from torch.distributed.tensor import DTensor

import shardpass
from shardpass import ShardpassError
from shardpass.integrations.lightning import ShardpassStrategy, grad_norm, read_checkpoint


def fit_both(build=Regression, strategy=None, **settings):
    model, reference = build(), build()
    trainers = trainer(strategy, **settings), trainer(ddp(), **settings)
    for each, module in zip(trainers, (model, reference), strict=True):
        each.fit(module, loader(), loader(4))
    assert any(isinstance(param, DTensor) for param in model.parameters())
    return model, reference, trainers


@pytest.mark.slow
@on_two_ranks
def test_fit_validate_test_and_predict_match_ddp():
    model, reference, (ours, theirs) = fit_both(accumulate_grad_batches=3, gradient_clip_val=0.5)
    assert ours.global_step == theirs.global_step == 4  # so each rank got half of the data
    assert_same_weights(model, reference)
    assert shardpass.explain(model).graphs
    for stage in ("validate", "test"):
        (results,) = getattr(ours, stage)(model, loader(4), verbose=False)
        (expected,) = getattr(theirs, stage)(reference, loader(4))
        # Lightning gives the float32 loss as a Python float.
        torch.testing.assert_close(torch.tensor(results["loss"]), torch.tensor(expected["loss"]))
    predictions = ours.predict(model, loader(5))
    assert len(predictions) == 2 - rank()  # one rank has a batch less
    torch.testing.assert_close(predictions, theirs.predict(reference, loader(5)))
    assert_no_buffer_is_held(model)


@on_two_ranks
def test_evaluation_in_inference_mode_before_and_after_training():
    class Watched(Regression):
        def validation_step(self, batch):
            assert torch.is_inference_mode_enabled()
            super().validation_step(batch)

    model, reference, ours = Watched(), Regression(), trainer()
    expected = trainer(ddp()).validate(reference, loader(4))
    trainer(ddp()).fit(reference, loader())
    # Lightning avoids inference mode on gloo alone.
    with mock.patch("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False):
        torch.testing.assert_close(ours.validate(model, loader(4)), expected)
        ours.fit(model, loader())
        assert ours.validate(model, loader(4))[0]["loss"] != expected[0]["loss"]
    assert_same_weights(model, reference)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed"])
@on_two_ranks
def test_precision_matches_ddp(precision):
    class Plain(Regression):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    models, scalers = (Plain(), Plain()), []
    for model, strategy in zip(models, (None, ddp()), strict=True):
        settings = {"precision": precision}
        if precision == "16-mixed":  # on a CPU, the string alone would mean bf16
            scalers.append(torch.amp.GradScaler("cpu", init_scale=2.0**18))
            settings = {"plugins": MixedPrecision(precision, "cpu", scalers[-1])}
        trainer(strategy, gradient_clip_val=0.5, **settings).fit(model, loader())
    tolerance = 0.02 if precision == "bf16-true" else 1e-3
    for ours, theirs, first in zip(*(m.parameters() for m in (*models, Plain())), strict=True):
        torch.testing.assert_close(whole(ours), theirs, atol=tolerance, rtol=0)
        assert not torch.equal(theirs, first.to(theirs))
    if scalers:  # some steps overflowed, and the same ones
        assert scalers[0].get_scale() == scalers[1].get_scale() < 2.0**18


@pytest.mark.parametrize("algorithm", ["norm", "value"])
@on_two_ranks
def test_clipping_on_a_hybrid_mesh_with_a_module_from_configure_model(algorithm):
    class Late(Regression):
        def configure_model(self):
            if not hasattr(self, "frozen"):
                self.net, self.frozen = Stack(depth=1), nn.Linear(2, 2).requires_grad_(False)

    strategy = ShardpassStrategy(mesh=(2, 1), ignore=lambda model: model.frozen)
    settings = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm}
    with eagerly():
        model, reference = Late(), Late()
        for module, each in ((model, strategy), (reference, ddp())):
            torch.manual_seed(1)
            trainer(each, **settings).fit(module, loader())
    assert model.shift.device_mesh.shape == (2, 1)
    assert type(model.frozen.weight) is nn.Parameter
    assert_same_weights(model, reference)


@on_two_ranks
def test_several_optimizers_by_hand_match_ddp():
    class Alternating(Regression):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.critic = nn.Linear(2, 1)

        def training_step(self, batch):
            for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
                with self.toggled_optimizer(optimizer):
                    loss = sign * self.critic(self.net(batch[0])).tanh().mean()
                    self.zero_grad()
                    self.manual_backward(loss)
                    self.clip_gradients(optimizer, 0.1, "norm")
                    optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters(), 0.02) for part in (self.net, self.critic)]

    with eagerly():
        assert_same_weights(*fit_both(Alternating)[:2])


@on_two_ranks
def test_ranks_may_skip_other_modules_before_a_synced_log():
    class Skipping(Regression):
        def loss(self, batch):
            return (self.net(batch[0], skip=[rank()]) - batch[1]).square().mean()

    with eagerly():
        assert_same_weights(*fit_both(Skipping, ShardpassStrategy(timeout=20))[:2])


@pytest.mark.slow
@on_two_ranks
def test_hooks_see_the_parameters_and_their_gradients():
    class Logging(Regression):
        def on_before_optimizer_step(self, optimizer):
            self.log("one", torch.ones(()))
            assert self.shift is optimizer.param_groups[0]["params"][0]
            measure = grad_norm if isinstance(self.shift, DTensor) else utilities.grad_norm
            self.norms = {**measure(self, 2), **measure(self, "inf")}
            self.log_dict(self.norms)

    with eagerly():
        model, reference, _ = fit_both(Logging, enable_model_summary=True)
    torch.testing.assert_close(model.norms, reference.norms)
    with pytest.raises(ShardpassError, match="positive number"):
        grad_norm(model, 0)


@on_two_ranks
def test_a_part_that_the_user_has_sharded_and_a_model_on_the_meta_device():
    class Own(Regression):
        def configure_model(self):
            if self.trainer.strategy.__class__ is ShardpassStrategy:
                shardpass.shard_compile(self.net, prefetch=0)

    with eagerly():
        assert_same_weights(*fit_both(Own)[:2])
        ours = trainer(
            ShardpassStrategy(init=lambda m: [p.data.fill_(0.1) for p in m.parameters()])
        )
        with ours.init_module(empty_init=True):
            model = Regression()
        assert model.shift.is_meta
        ours.validate(model, loader(4), verbose=False)
    assert torch.equal(whole(model.shift), torch.full((WIDTH,), 0.1))


@on_two_ranks
def test_the_sampler_counts_all_hosts_on_any_accelerator():
    class Vendors(CPUAccelerator):
        pass

    with mock.patch.dict(os.environ, NODE_RANK=str(rank()), LOCAL_RANK="0"), eagerly():
        model, hosts = Regression(), {"devices": 1, "num_nodes": 2}
        ours = trainer(accelerator=Vendors(), plugins=LightningEnvironment(), **hosts)
        ours.fit(model, loader())
    assert list(ours.train_dataloader.sampler) != list(range(16))
    assert (ours.train_dataloader.sampler.num_replicas, ours.global_rank) == (2, rank())
    assert ours.global_step == 8


@on_two_ranks
def test_an_exception_in_one_ranks_evaluation_reaches_both():
    class Failing(Callback):
        def on_predict_batch_start(self, trainer, module, batch, index):
            if rank() == 1 and index == 1:
                raise ValueError("a bad batch")

    model = Regression()
    with eagerly():
        with pytest.raises((ShardpassError, ValueError)[rank()], match="a bad batch"):
            trainer(callbacks=[Failing()]).predict(model, loader(8))
        assert len(trainer().predict(model, loader(8))) == 2


@on_two_ranks
def test_what_cannot_work_is_refused():
    with pytest.raises(ShardpassError, match="no option 'auto_wrap_policy'"):
        ShardpassStrategy(auto_wrap_policy=None)
    with pytest.raises(ShardpassError, match="prefetch=-1"):
        ShardpassStrategy(prefetch=-1)
    refusals = {
        "unsharded copy": {"callbacks": [callbacks.WeightAveraging()]},
        "would ignore AsyncCheckpointIO": {"plugins": AsyncCheckpointIO()},
        r"mesh=\(2, 2\), and there are 2 ranks": {"strategy": ShardpassStrategy(mesh=(2, 2))},
    }
    for message, settings in refusals.items():
        with pytest.raises(ShardpassError, match=message):
            trainer(**settings).fit(Regression(), loader())


@pytest.mark.parametrize(
    ("extra", "package"), [("lightning", "lightning"), ("transformers", "accelerate")]
)
def test_a_missing_extra_is_named(extra, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"shardpass.integrations.{extra}", raising=False)
    with pytest.raises(ShardpassError, match=rf"pip install 'shardpass\[{extra}\]'") as raised:
        importlib.import_module(f"shardpass.integrations.{extra}")
    assert isinstance(raised.value, ImportError)


@pytest.mark.slow
def test_the_example_launched_by_lightning(tmp_path):
    losses = launch_example("lightning_trainer.py", tmp_path)
    assert losses[-1] < losses[0] / 4
    (checkpoint,) = tmp_path.glob("lightning_logs/*/checkpoints/*")
    assert read_checkpoint(checkpoint)["global_step"] == 20
