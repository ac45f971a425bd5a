"""Lets a forward parametrize a weight for a while, as PEFT does for `target_parameters`."""

from __future__ import annotations

import inspect
import traceback
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import eval_frame
from torch.nn.utils import parametrize

from shardpass.compat import parameter_table

from .compat import never_compile, to_replace
from .function_state import is_library_code


def keep_when_parametrized(kind: type) -> None:
    """For tensors of this class, which stand for parameters although they may be no leaves."""
    stock_set = to_replace(parametrize, "_maybe_set")
    stock_register = to_replace(parametrize, "_register_parameter_or_buffer")

    @torch.compiler.disable
    def set_in_place(dest: Tensor, src: Tensor) -> None:
        if not isinstance(dest, kind):
            stock_set(dest, src)
        elif src is not dest:  # PyTorch would swap the two, and so lose what `dest` stands for
            dest.data = src

    @torch.compiler.disable
    def register(module: nn.Module, name: str, tensor: Tensor) -> None:
        if isinstance(tensor, kind):
            parameter_table(module)[name] = tensor
            _stop_capturing_the_caller()
        else:
            stock_register(module, name, tensor)

    parametrize._maybe_set = set_in_place
    parametrize._register_parameter_or_buffer = register


def _stop_capturing_the_caller() -> None:
    """The module gets a new class each time, for which Dynamo would compile anew in each call."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_locals.get("self")
        if isinstance(module, nn.Module) and not is_library_code(type(module)):
            if hasattr(type(module).forward, "__code__"):
                _run_eagerly(type(module).forward)
            return


@cache
def _run_eagerly(forward: Any) -> None:
    eval_frame.reset_code(forward.__code__)  # or what Dynamo has decided for it would come first
    never_compile(forward)
