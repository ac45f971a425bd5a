"""Checkpoints of Lightning's Trainer under ShardpassStrategy."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from frameworks import RunsCode, alone, eagerly, launched, on_two_ranks
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_models import Regression, ddp, loader, trainer
from ranks import pool
from reference import assert_same_weights, rank, whole

import shardpass
from shardpass import ShardpassError
from shardpass.integrations.lightning import read_checkpoint


@pytest.mark.slow
@pytest.mark.parametrize("last", [True, "link"])
@on_two_ranks
@eagerly()
def test_top_k_last_and_best_are_those_of_ddp(last, tmp_path):
    results = []
    for name, strategy in (("ours", None), ("ddp", ddp())):
        saver = ModelCheckpoint(tmp_path / name, monitor="loss", save_top_k=2, save_last=last)
        each, model = trainer(strategy, max_epochs=4, callbacks=[saver]), Regression()
        each.fit(model, loader(), loader(4))
        dist.barrier()
        results.append([sorted(path.name for path in (tmp_path / name).iterdir())])
        for which in ("best", "last"):
            results[-1] += each.test(model, loader(4), ckpt_path=which, verbose=False)
    assert results[0][0] == results[1][0] and len(results[0][0]) == 3
    torch.testing.assert_close(results[0][1:], results[1][1:])


@pytest.mark.slow
@on_two_ranks
@eagerly()
def test_resuming_continues_ddps_run_and_its_own(tmp_path):
    def fit(strategy, epochs, model=None, **resume):
        model = model or Regression()
        saver = ModelCheckpoint(tmp_path, save_top_k=0, save_last=True)
        trainer(strategy, max_epochs=epochs, callbacks=[saver]).fit(model, loader(), **resume)
        return model

    reference, last = Regression(), tmp_path / "last.ckpt"
    trainer(ddp(), max_epochs=3).fit(reference, loader())
    fit(ddp(), 1)
    assert last.is_file()
    fit(None, 2, ckpt_path=last)
    assert last.is_dir()
    with trainer().init_module(empty_init=True):
        hollow = Regression()  # nothing could initialise its `shift`
    assert_same_weights(fit(None, 3, hollow, ckpt_path="last"), reference)

    other = shardpass.shard_compile(Regression())
    shardpass.load(last, other)
    assert_same_weights(other, reference)
    torch.save(read_checkpoint(last), tmp_path / f"whole{rank()}.ckpt")
    assert_same_weights(
        Regression.load_from_checkpoint(tmp_path / f"whole{rank()}.ckpt"), reference
    )


@launched
@eagerly()
def save_on_two_ranks(path):
    first, reference = trainer(max_epochs=1), Regression()
    first.fit(Regression(), loader(4))
    first.save_checkpoint(path)
    trainer(ddp(), max_epochs=3).fit(reference, loader(4))
    return {name: value.tolist() for name, value in reference.state_dict().items()}


@eagerly()
def resume_alone(path):
    model = Regression()
    trainer(devices=1, max_epochs=3).fit(model, loader(4, batch_size=4), ckpt_path=path)
    return {name: whole(value).tolist() for name, value in model.state_dict().items()}


@pytest.mark.slow
def test_one_process_without_a_launcher_resumes_the_run_of_two(tmp_path):
    expected = pool(2).run(save_on_two_ranks, path=tmp_path / "saved")[0]
    resumed = alone(resume_alone, path=tmp_path / "saved")
    torch.testing.assert_close(resumed, expected, atol=1e-5, rtol=0)


@on_two_ranks
@eagerly()
def test_hooks_may_drop_weights_and_add_sharded_ones(tmp_path):
    class Hooked(Regression):
        def __init__(self, rate=0.5, helper=print):
            super().__init__()
            self.save_hyperparameters()
            self.strict_loading = False

        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["shift"]
            checkpoint["average"] = copy.deepcopy(self.net).state_dict()

        def on_load_checkpoint(self, checkpoint):
            self.seen = checkpoint

    first, model, resumed = trainer(max_epochs=1), Hooked(), Hooked()
    first.fit(model, loader(4))
    model.hparams.net = model.net
    with pytest.warns(match="'net' cannot be pickled") if rank() == 0 else eagerly():
        first.save_checkpoint(tmp_path / f"named by rank {rank()}", weights_only=True)
    assert [path.name for path in tmp_path.iterdir()] == ["named by rank 0"]
    trainer().validate(resumed, loader(4), ckpt_path=tmp_path / "named by rank 0", verbose=False)
    assert torch.equal(whole(resumed.shift), Regression().shift)
    assert resumed.seen["hyper_parameters"]["helper"] is not print
    torch.save(read_checkpoint(tmp_path / "named by rank 0"), file := io.BytesIO())
    converted = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert converted["hyper_parameters"] == {"rate": 0.5, "helper": print}
    for name, value in model.net.state_dict().items():
        assert torch.equal(resumed.seen["average"][name].to_local(), value.to_local())
        assert torch.equal(resumed.net.state_dict()[name].to_local(), value.to_local())


@on_two_ranks
def test_loading_runs_no_code_and_names_a_bad_path(tmp_path):
    if rank() == 0:
        torch.save({"state_dict": RunsCode(tmp_path / "ran")}, tmp_path / "bad.ckpt")
    model = Regression()
    with pytest.raises(ShardpassError, match="could run code"):
        trainer().fit(model, loader(), ckpt_path=tmp_path / "bad.ckpt", weights_only=False)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ShardpassError, match="does not exist"):
        trainer().fit(model, loader(), ckpt_path=tmp_path / "absent")
    shardpass.save(tmp_path / "weights", model)
    with pytest.raises(ShardpassError, match=r"Read its weights with shardpass\.load"):
        trainer().fit(model, loader(), ckpt_path=tmp_path / "weights")
