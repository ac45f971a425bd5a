import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from shardpass.demo.launch import Launcher

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
RANKS_OF = {"python": 1, "torchrun --standalone --nproc-per-node 2": 2}


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_page_on_passes_shows_the_example_as_it_is():
    page = (ROOT / "docs/passes.md").read_text()
    (shown,) = re.findall(r"```python\n(norms = .*?)```", page, flags=re.DOTALL)
    assert shown in (ROOT / "examples/custom_node.py").read_text()


def figures_in(output):
    found = re.search(r"loss (\S+) -> (\S+)\npeak (\S+) MiB", output)
    return [float(figure) for figure in found.groups()]


def nodes_in(output):
    return set(re.findall(r"^  ([a-z_]+) +(\S+)  \[", output, flags=re.MULTILINE))


def run_as_a_rank(words):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    sys.argv = words
    has_a_group = dict.fromkeys(("init_process_group", "destroy_process_group"), mock.DEFAULT)
    with mock.patch.multiple(dist, **has_a_group), redirect_stdout(io.StringIO()) as output:
        runpy.run_module(words[0], run_name="__main__")
    return output.getvalue()


def output_of(command):
    """The command with a budget starts as a user's does. Forks spare the others their imports."""
    if "--memory-budget" in command:
        words = TORCHRUN + shlex.split(command.removeprefix("torchrun"))
        done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout
    start, module = command.split(" -m ")
    launcher = Launcher(RANKS_OF[start], limit=600, start_method="forkserver")
    return launcher.run(partial(run_as_a_rank, shlex.split(module)))[0]


@pytest.mark.slow
def test_the_commands_of_the_tutorial_print_what_it_shows():
    page = (ROOT / "docs/tutorial.md").read_text()
    sessions = re.findall(r"```console\n\$ ([^\n]*)\n(.*?)```", page, flags=re.DOTALL)
    assert len(sessions) == 4
    for command, shown in sessions:
        output = output_of(command)
        (*losses, peak), (*shown_losses, shown_peak) = map(figures_in, (output, shown))
        assert losses == pytest.approx(shown_losses, abs=2e-4)
        assert nodes_in(shown) <= nodes_in(output)
        if budget := re.search(r"--memory-budget (\d+)MiB", command):
            # Which plan is fastest depends on the machine.
            assert peak <= int(budget[1]) and "in 16 tiles of rows" in output
        else:
            assert peak == pytest.approx(shown_peak, rel=0.1)
