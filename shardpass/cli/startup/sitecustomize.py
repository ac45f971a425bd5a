"""`shardpass exec` puts this folder on PYTHONPATH, so each Python process starts with this file.

It waits for the import of torch. A process that needs none starts as fast as before, and a script
may still set variables first.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).resolve().parent
#: The switch needs these complete, and any of them may be what imports torch.
_WATCHED = {
    "torch",
    "shardpass",
    "accelerate.accelerator",
    "transformers.core_model_loading",
    "transformers.trainer",
    "transformers.training_args",
}


def _run(spec: ModuleSpec | None) -> Any:
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _after_import(module: Any) -> None:
    _finished.add(module.__name__)
    if _words and "torch" in _finished and _WATCHED & sys.modules.keys() <= _finished:
        words = json.loads(_words.pop())  # first, since the import comes back here
        importlib.import_module("shardpass.cli.switching").switch_on_with(words)


_finished: set[str] = set()
_words = [os.environ["SHARDPASS_EXEC"]] if "SHARDPASS_EXEC" in os.environ else []
if _words:
    _imports = _run(PathFinder.find_spec("imports", [str(_FOLDER.parents[1] / "integrations")]))
    for _name in _WATCHED:
        _imports.after_import(_name, _after_import)
# The one that this file hides.
_run(PathFinder.find_spec(__name__, [path for path in sys.path if Path(path).resolve() != _FOLDER]))
