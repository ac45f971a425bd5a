"""ShardpassStrategy in Fabric, against the same loop with DDP."""

import pytest
import torch
from frameworks import TORCHRUN, eagerly, launch_example, on_two_ranks
from lightning import Fabric
from lightning_models import Regression, loader
from reference import WIDTH, Stack, assert_same_weights, data, rank, whole
from torch import nn

import shardpass
from shardpass import ShardpassError
from shardpass.integrations.lightning import ShardpassStrategy, read_checkpoint


def started(strategy=None, **settings):
    strategy = strategy or ShardpassStrategy()
    fabric = Fabric(strategy=strategy, accelerator="cpu", devices=2, **settings)
    fabric.launch()
    return fabric


def set_up(fabric, seed=0):
    torch.manual_seed(seed)
    model = Stack(depth=2)
    # Built before sharding, and with state from the start.
    optimizer = torch.optim.Adagrad(model.parameters(), 0.05, initial_accumulator_value=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    model, optimizer = fabric.setup(model, optimizer)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epochs": 0}


def train(fabric, state, **clipping):
    model, optimizer, norms = state["model"], state["optimizer"], []
    for index, (x, y) in enumerate(fabric.setup_dataloaders(loader())):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            fabric.backward((model(x) - y).square().mean())
        if index % 2:
            norms.append(fabric.clip_gradients(model, optimizer, **clipping or {"max_norm": 0.5}))
            optimizer.step()
            optimizer.zero_grad()
            state["scheduler"].step()
    state["epochs"] += 1
    return norms


@pytest.mark.parametrize("clipping", [{"max_norm": 0.5}, {"clip_val": 0.05}])
@on_two_ranks
def test_an_optimizer_from_before_sharding_trains_as_with_ddp(clipping):
    fabrics = started(), started("ddp")
    ours, theirs = map(set_up, fabrics)
    norms = train(fabrics[0], ours, **clipping)
    assert len(norms) == 2
    torch.testing.assert_close(norms, train(fabrics[1], theirs, **clipping))
    assert_same_weights(ours["model"], theirs["model"])
    assert shardpass.explain(ours["model"]).graphs


@on_two_ranks
@eagerly()
def test_steps_and_marked_methods_get_fabrics_precision():
    outputs = []
    for strategy in (None, "ddp"):
        fabric = started(strategy, precision="bf16-mixed")
        model = fabric.setup(Regression())
        model.mark_forward_method("loss")
        batch = data(2, WIDTH), data(2, 2)
        outputs.append([model.predict_step(batch), model.loss(batch)])
        fabric.backward(outputs[-1][1])
        outputs[-1].append(whole(model.shift.grad))
    torch.testing.assert_close(*outputs)


@on_two_ranks
@eagerly()
def test_save_and_load_continue_ddps_run_and_their_own(tmp_path):
    fabric, theirs = started(), started("ddp")
    reference = set_up(theirs)
    train(theirs, reference)
    theirs.save(tmp_path / "run", reference)
    for seed in (1, 2):
        state = set_up(fabric, seed)
        assert fabric.load(tmp_path / "run", state) == ({"note": "x"} if seed == 2 else {})
        train(fabric, state)
        train(theirs, reference)
        fabric.save(tmp_path / "run", {**state, "note": "x"})
    assert state["epochs"] == 3
    assert_same_weights(state["model"], reference["model"])
    torch.testing.assert_close(
        fabric.load(tmp_path / "run")["model"], reference["model"].state_dict()
    )
    with pytest.raises(ShardpassError, match="lacks 'absent'"):
        fabric.load(tmp_path / "run", {"absent": 0})


@on_two_ranks
def test_two_models_a_filter_and_raw_weights(tmp_path):
    fabric = started()
    first, second = fabric.setup(Stack(depth=1)), fabric.setup(nn.Linear(3, 5))
    only_bias = {"second": lambda name, _: name == "bias"}
    fabric.save(tmp_path / "both", {"first": first, "second": second}, only_bias)
    with fabric.init_module(empty_init=True):
        hollow = Stack(depth=1), nn.Linear(3, 5)
    assert hollow[1].weight.is_meta
    state = {"second": fabric.setup(hollow[1]), "first": fabric.setup(hollow[0])}
    fabric.load(tmp_path / "both", state, strict=False)
    assert torch.equal(whole(state["first"].head.weight), whole(first.head.weight))
    assert torch.equal(whole(state["second"].bias), whole(second.bias))
    assert not torch.equal(whole(state["second"].weight), whole(second.weight))

    plain = Stack(depth=1)
    if rank() == 0:
        torch.save(plain.state_dict(), tmp_path / "raw.pt")
    fabric.load_raw(tmp_path / "raw.pt", first)
    assert_same_weights(first, plain)
    fabric.load_raw(tmp_path / "both", first)
    assert torch.equal(whole(state["first"].head.weight), whole(first.head.weight))


@pytest.mark.slow
def test_the_example_under_torchrun(tmp_path):
    losses = launch_example("lightning_fabric.py", tmp_path, [*TORCHRUN, "--nproc-per-node", "2"])
    assert losses[-1] < losses[0] / 2
    assert read_checkpoint(tmp_path / "fabric_run")["step"] == 49
