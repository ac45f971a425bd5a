"""A sharded model as the files that `from_pretrained` opens."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from shardpass.checkpoint.coordinator import operation
from shardpass.checkpoint.gathering import full_state_dict
from shardpass.execution.whole import gathered

from . import compat


def write_whole(model: nn.Module, write: Callable[[dict[str, Any]], object]) -> None:
    """The first rank gets the weights on its host and writes; all learn whether that worked."""
    weights = full_state_dict(_Saved(model))
    failure = None
    # PEFT computes a prompt's embeddings from this module, instead of reading the weights given.
    prompts = dict(model.named_children()).get("prompt_encoder")
    with nullcontext() if prompts is None else gathered(prompts):
        if dist.get_rank() == 0:
            try:
                write(weights)
            except Exception as error:
                failure = error
    with operation(model, "Saving the model"):
        if failure:
            raise failure


def gather_on_save(model: nn.Module) -> None:
    """Make `model.save_pretrained(folder)` work when every rank calls it.

    On inner models too, since PEFT's `merge_and_unload` returns one.
    """
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = partial(_save_pretrained, module)


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    stock = partial(type(model).save_pretrained, model, *args)
    is_whole = not any(isinstance(param, DTensor) for param in model.parameters())
    if is_whole or kwargs.get("state_dict") is not None:
        stock(**kwargs)
    else:
        write_whole(model, lambda weights: stock(**{**kwargs, "state_dict": weights}))


class _Saved(nn.Module):
    """A model's state without the frozen matrices that PEFT would not write anyway."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        entries = self.model.state_dict(keep_vars=True)
        if not compat.saves_adapters_alone(self.model):
            return entries
        adapters = set(self.model.peft_config)
        # PEFT saves the embeddings too if they were resized or adapted.
        getters = ("get_input_embeddings", "get_output_embeddings")
        layers = [getattr(self.model, name, lambda: None)() for name in getters]
        embeddings = {id(p) for layer in layers if layer is not None for p in layer.parameters()}
        return {
            name: value
            for name, value in entries.items()
            if not (isinstance(value, nn.Parameter) and value.ndim > 1)
            or value.requires_grad
            or id(value) in embeddings
            or adapters & set(name.split("."))
        }
