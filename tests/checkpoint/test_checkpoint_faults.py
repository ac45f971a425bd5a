"""Saves that are cut short, damaged files and bad arguments."""

import argparse
import dataclasses
import errno
import io
import json
import os
import pickle
import shutil
import signal
import time
import zlib
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import Pool, on_ranks, pool
from reference import rank
from saved import Awkward, adam, assert_same, build, first_rank, on_meta, raises, snapshot
from torch import nn

import shardpass
from shardpass.checkpoint import dcp_reader, saving
from shardpass.checkpoint.coordinator import Coordinator

# The rank that dies, the call at which it does, how many such calls pass, and who then is whole.
KILLS = {
    "first rank after the rename": (0, (os, "fsync"), 4, "new"),
    "second rank while writing": (1, (zlib, "crc32"), 10, "old"),
    "first rank before the rename": (0, (os, "replace"), 0, "old"),
    "second rank before the commit": (1, (Coordinator, "_round"), 4, "old"),
    "first rank on entering": (0, (saving, "operation"), 0, "old"),
    "second rank on entering": (1, (saving, "operation"), 0, "old"),
    "first rank before planning": (0, (Coordinator, "_round"), 0, "old"),
    "second rank before planning": (1, (Coordinator, "_round"), 0, "old"),
    "first rank while planning": (0, (Path, "mkdir"), 0, "old"),
    "first rank with an empty file": (0, (zlib, "crc32"), 0, "old"),
    "second rank with an empty file": (1, (zlib, "crc32"), 0, "old"),
    "first rank while writing": (0, (zlib, "crc32"), 10, "old"),
    "first rank before its sync": (0, (os, "fsync"), 0, "old"),
    "second rank before its sync": (1, (os, "fsync"), 0, "old"),
    "second rank after writing": (1, (Coordinator, "_round"), 3, "old"),
    "first rank before the commit": (0, (Coordinator, "_round"), 4, "old"),
    "first rank in the manifest": (0, (os, "fsync"), 1, "old"),
    "first rank in the index": (0, (os, "fsync"), 2, "old"),
    "first rank while cleaning up": (0, (Path, "unlink"), 1, "new"),
    "second rank on leaving": (1, (Coordinator, "_round"), 5, "new"),
}


def failing(owner, name, after, fail):
    """Patches a function to call `fail` instead, once it has been called `after` times."""
    function, calls = getattr(owner, name), iter(range(after))

    def patched(*args, **kwargs):
        return fail() if next(calls, None) is None else function(*args, **kwargs)

    return mock.patch.object(owner, name, patched)


def save_and_die(path, kill):
    victim, (owner, name), after, _ = KILLS[kill]
    shardpass.save(path, *build(seed=0, steps=1), extra="old")
    model, optimizer = build(seed=1, steps=1)
    if rank() == victim:
        failing(owner, name, after, lambda: os.kill(os.getpid(), signal.SIGKILL)).start()
    with raises(f"rank {victim} closed its connection"):
        shardpass.save(path, model, optimizer, extra="new")


def check_whole_and_save_again(path, expected):
    resumed = build(seed=2)
    assert shardpass.load(path, *resumed) == expected
    assert_same(snapshot(*resumed), snapshot(*build(seed=int(expected == "new"), steps=1)))
    shardpass.save(path, *resumed)
    assert len(list(path.iterdir())) == 4


@pytest.mark.slow
@pytest.mark.parametrize("kill", list(KILLS)[: None if os.getenv("SHARDPASS_ALL_KILLS") else 4])
def test_a_killed_rank_leaves_a_whole_checkpoint(tmp_path, kill):
    victim, _, _, expected = KILLS[kill]
    doomed = Pool(2)
    results = doomed.run(save_and_die, may_die=[victim], path=tmp_path, kill=kill)
    doomed.close()
    assert results[victim] == "the process died"
    pool(2).run(check_whole_and_save_again, path=tmp_path, expected=expected)


def lose_one_of_four(path, victim, dies):
    model, _ = build(make=lambda: nn.Linear(2, 4))
    shardpass.save(path, model)
    model._shardpass.settings = dataclasses.replace(model._shardpass.settings, timeout=1)
    if rank() == victim:
        failing(os, "fsync", 0, partial(os._exit, 1) if dies else partial(time.sleep, 3)).start()
    what = "closed its connection" if dies else "did not answer within 1 s"
    with raises(f"save failed: rank {victim} {what}"):
        shardpass.save(path, model)


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "dies"), [(3, False), (2, True)])
def test_all_ranks_name_one_that_is_lost_in_a_save(tmp_path, victim, dies):
    """Rank 3 reports through rank 2."""
    with closing(Pool(4)) as ranks:
        ranks.run(
            lose_one_of_four, [victim] if dies else [], path=tmp_path, victim=victim, dies=dies
        )


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@on_ranks(2)
def test_a_full_disk_leaves_the_previous_checkpoint_and_nothing_else(tmp_path):
    old, new = build(seed=0, steps=1), build(seed=1, steps=1)
    shardpass.save(tmp_path, *old)
    files = sorted(tmp_path.iterdir())

    def save_in_background(*args):
        shardpass.async_save(*args).result()

    for save in (shardpass.save, save_in_background):
        for victim, after in ((1, 0), (0, 0), (0, 1), (0, 2)):
            patch = failing(os, "fsync", after if rank() == victim else 99, disk_full)
            with patch, raises("Cannot write .*No space left on device.* whole"):
                save(tmp_path, *new)
            with first_rank():
                assert sorted(tmp_path.iterdir()) == files
    shardpass.load(tmp_path, *new)
    assert_same(snapshot(*new), snapshot(*old))


def flip(file, position):
    content = bytearray(file.read_bytes())
    content[position] ^= 1
    file.write_bytes(content)


def replace(file, old, new):
    assert old in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old, new))


def newer(file):
    file.write_text(json.dumps({"format_version": 2}))


DAMAGE = [
    ("*-1.distcp", Path.unlink, r"-1\.distcp is missing"),
    ("*-1.distcp", lambda file: os.truncate(file, 900), r"-1\.distcp is truncated"),
    ("*-1.distcp", lambda file: flip(file, 5000), r"rank 1: .*-1\.distcp was altered: 'model"),
    ("*-1.distcp", lambda file: flip(file, -9), r"-1\.distcp was altered: 'optimizer"),
    (".metadata", Path.unlink, r"\.metadata is missing"),
    (".metadata", lambda file: os.truncate(file, 900), r"\.metadata is damaged"),
    (".metadata", lambda file: replace(file, b"head", b"tail"), r"\.metadata was altered"),
    ("*.json", Path.unlink, r"\.json, which .* is missing"),
    ("*.json", lambda file: replace(file, b'_size": 2', b'_size": 3'), r"\.json is damaged"),
    ("*.json", newer, "format version 2, which is newer"),
]


@on_ranks(2)
def test_damage_is_named_on_all_ranks_and_changes_nothing(tmp_path):
    shardpass.save(tmp_path / "good", *build(steps=1))
    target, empty = build(seed=1, steps=2), on_meta()
    before = snapshot(*target)
    for number, (pattern, damage, message) in enumerate(DAMAGE):
        path = tmp_path / str(number)
        with first_rank() as is_first:
            if is_first:
                damage(next(shutil.copytree(tmp_path / "good", path).glob(pattern)))
        for both in (target, (empty, adam(empty))):
            with raises(f"{message}.* unchanged"):
                shardpass.load(path, *both)
    assert_same(snapshot(*target), before)
    assert all(tensor.is_meta for tensor in (*empty.parameters(), *empty.buffers()))


@on_ranks(2)
def test_altered_values_in_pytorchs_own_checkpoint_are_noticed(tmp_path):
    model, _ = build()
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    shardpass.load(tmp_path, model)
    with first_rank() as is_first:
        if is_first:
            values = model.first.weight.to_local().detach().cpu().numpy().tobytes()
            replace(tmp_path / "__0_0.distcp", values, values[::-1])
    with raises(r"__0_0\.distcp was altered"):
        shardpass.load(tmp_path, model)


@on_ranks(2)
def test_a_failure_after_the_checks_says_that_the_model_is_half_loaded(tmp_path):
    model, _ = build()
    shardpass.save(tmp_path, model)
    patch = failing(dcp_reader._ChunkedTensor, "read_into", 3 if rank() else 99, disk_full)
    with patch, raises("on rank 1: OSError.*partly loaded"):
        shardpass.load(tmp_path, model)


def with_another_head():
    model = Awkward()
    model.other = model._modules.pop("head")
    return model


@on_ranks(2)
def test_a_model_or_optimizer_that_does_not_fit(tmp_path):
    model, optimizer = build(steps=1)
    shardpass.save(tmp_path, model, optimizer)
    with raises(r"'block.up.weight' has the shape \(11, 7\) in .*, and \(11, 5\) in the model"):
        shardpass.load(tmp_path, build(make=lambda: Awkward(5))[0])
    other, _ = build(seed=1, make=with_another_head)
    with raises("lacks 'other.weight', 'other.bias', and has 'head.weight', 'head.bias'"):
        shardpass.load(tmp_path, other)
    shardpass.load(tmp_path, other, strict=False)
    assert torch.equal(other.first.weight.full_tensor(), model.first.weight.full_tensor())
    shardpass.load(tmp_path, other := on_meta(with_another_head), strict=False)
    assert torch.equal(other.first.weight.full_tensor(), model.first.weight.full_tensor())
    assert 0 < other.other.weight.full_tensor().abs().max() < 1

    first, *rest = model.parameters()
    for wrong, message in (
        (torch.optim.SGD(model.parameters()), "another kind than this SGD"),
        (torch.optim.AdamW(rest), "whether a group has 'scale'"),
        (torch.optim.AdamW([{"params": first}, {"params": rest}]), "2 parameter groups"),
        (adam(other), "that the model does not"),
        ({"step": 1}, "optimizer is a dict"),
    ):
        with raises(message):
            shardpass.load(tmp_path, model, wrong)
    shardpass.save(tmp_path, model)
    with raises("holds no optimizer state"):
        shardpass.load(tmp_path, model, optimizer)


@on_ranks(2)
def test_bad_calls_raise_on_all_ranks_and_the_model_stays_usable(tmp_path):
    model, optimizer = build(steps=1)
    (tmp_path / "file").touch()
    for call, message in (
        (lambda: shardpass.save(tmp_path, Awkward()), "has not"),
        (lambda: shardpass.save(None, model), "The path is None"),
        (lambda: shardpass.save("s3://bucket/run", model), "is a URL"),
        (lambda: shardpass.save(tmp_path / "file", model), "is a file"),
        (lambda: shardpass.save(tmp_path, on_meta()), "Still on the meta device: 'scale'"),
        (lambda: shardpass.full_state_dict(on_meta()), "Still on the meta device"),
        (lambda: shardpass.save(tmp_path, model, extra=lambda: 0), "extra cannot be stored"),
        (lambda: shardpass.save(tmp_path, model, extra=model.head.weight.sum()), "like none of"),
        (lambda: shardpass.save(tmp_path, model, [optimizer][: rank()]), "Only one of ranks"),
        (lambda: shardpass.save(tmp_path / str(rank()), model), "file system that they share"),
        (lambda: shardpass.load(tmp_path / "absent", model), "absent does not exist"),
        (lambda: shardpass.load(tmp_path, model), "holds no checkpoint"),
        (lambda: shardpass.load(tmp_path / "file", model), "not a safetensors file"),
    ):
        with raises(message):
            call()
    with raises(r"on rank 1: extra holds argparse\.Namespace"):
        shardpass.save(tmp_path, model, extra=argparse.Namespace() if rank() else None)
    with shardpass.gathered(model), raises("outside shardpass.gathered"):
        shardpass.load(tmp_path, model)
    for name in "ab":
        shardpass.save(tmp_path / name, model)
    with raises("The ranks differ in the checksum"):
        shardpass.load(tmp_path / "ab"[rank()], model)


class Touch:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return io.open, (str(self.file), "w")


@on_ranks(1)
def test_loading_runs_no_code_from_extra_or_the_index(tmp_path):
    model, _ = build(make=lambda: nn.Linear(2, 2))
    marker = tmp_path / "ran"
    dcp.save({"model": model.state_dict(), "extra": Touch(marker)}, checkpoint_id=tmp_path)
    with raises("extra holds .* could run code"):
        shardpass.load(tmp_path, model)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touch(marker)))
    with raises("asks to run"):
        shardpass.load(tmp_path, model)
    assert not marker.exists()
