"""Lets a framework take the pool's ranks for processes that torchrun has started."""

import contextlib
import functools
import io
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from ranks import Pool, on_ranks

EXAMPLES = Path(__file__).parents[1] / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


@contextlib.contextmanager
def as_under_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {
        **dict.fromkeys(["RANK", "LOCAL_RANK"], rank),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], size),
        "TORCHELASTIC_RUN_ID": "test",
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
    try:
        with mock.patch.dict(os.environ, variables):
            yield
    finally:
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(reset_partial_state=True)
            state.GradientState._reset_state()


def launched(body):
    @functools.wraps(body)
    def run(**kwargs):
        with as_under_torchrun():
            return body(**kwargs)

    return run


def on_two_ranks(body):
    return on_ranks(2)(launched(body))


def eagerly():
    """For tests of what a framework does around the model, where tracing would only cost time."""
    return torch.compiler.set_stance("force_eager")


def alone(function, **kwargs):
    """Run a function in one process that has neither a launcher nor a process group."""
    process = Pool(1)
    try:
        process.run(_leave_the_group)
        return process.run(function, **kwargs)[0]
    finally:
        process.close()


def _leave_the_group():
    dist.destroy_process_group()
    del os.environ["LOCAL_RANK"]


@contextlib.contextmanager
def switched_on(**options):
    from shardpass.integrations import accelerate

    accelerate.enable(**options)
    try:
        yield
    finally:
        accelerate.disable()


@contextlib.contextmanager
def as_under_run(**options):
    from shardpass.integrations import switch

    switch.turn_on(options, covers_pytorch=True)
    try:
        yield
    finally:
        switch.turn_off()


def run_example(name, folder, arguments=(), switch=False):
    """On this rank. Returns the script's variables, and the losses that it printed."""
    output, before = io.StringIO(), os.getcwd()
    os.chdir(folder)
    try:
        with (
            contextlib.redirect_stdout(output),
            mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
            switched_on() if switch else contextlib.nullcontext(),
        ):
            variables = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    finally:
        os.chdir(before)
    return variables, _losses(output.getvalue())


def tiny_model_folder(folder, **changes):
    """A Llama and its tokenizer, which knows numbers and a few words. Every rank calls this."""
    import transformers as hf
    from architectures import VOCABULARY, llama
    from tokenizers import Tokenizer, models, pre_tokenizers

    if dist.get_rank() == 0:
        words = ["<pad>", "<s>", "</s>", "plus", "is", *map(str, range(20))]
        words += [f"word{'s' * n}" for n in range(VOCABULARY - len(words))]
        tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(words)}, "<pad>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
        hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
        torch.manual_seed(0)
        model = llama(hidden_size=64, intermediate_size=64, pad_token_id=0, **changes)
        model.save_pretrained(folder)
    dist.barrier()
    return folder


def launch_example(name, folder, launcher=()):
    command = [sys.executable, *launcher, EXAMPLES / name]
    paths = os.pathsep.join([str(EXAMPLES.parent), os.environ.get("PYTHONPATH", "")])
    variables = {**os.environ, "PYTHONPATH": paths}
    done = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return _losses(done.stdout)


def _losses(text):
    return [float(loss) for loss in re.findall(r"loss (\S+)", text)]


class RunsCode:
    """Unpickling this makes a folder."""

    def __init__(self, witness):
        self.witness = str(witness)

    def __reduce__(self):
        return os.mkdir, (self.witness,)
