"""A sharded model as the files that libraries write of it, such as with `save_pretrained`."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from shardpass.capture.shadowing import shadowed
from shardpass.execution.model import state_of
from shardpass.execution.unsharded import gathered
from shardpass.torch_patches.lone_reads import is_alone_with

from . import compat
from .coordinator import operation
from .gathering import fetched_state, gathered_state

_LIBRARIES = ("transformers.", "peft.", "diffusers.")


def by_all(call: str) -> str:
    """The name of a meeting, which the error quotes if a rank is elsewhere."""
    return f"{call} (every rank must call it, not only the main process)"


def has_shards(model: nn.Module) -> bool:
    return any(isinstance(param, DTensor) for param in model.parameters())


def on_first_rank(
    model: nn.Module,
    call: str,
    write: Callable[[], object],
    kept: Mapping[str, Any] | None = None,
    writes_alone: bool = True,
) -> None:
    """The first rank writes, while `state_dict()` is unsharded there. All learn if that worked.

    A rank that calls this alone writes by itself. `kept` is the part of the state that is needed.
    """
    entries = model.state_dict(keep_vars=True) if kept is None else kept
    if is_alone_with(call, entries.values()):
        if writes_alone:
            with _with_state(model, fetched_state(model, entries)):
                write()
        return
    state_of(model, call).session.meet(by_all(call))
    weights, failure = gathered_state(model, kept), None
    with _with_state(model, weights or {}):
        try:
            if weights is not None:
                write()
        except Exception as error:
            failure = error
    with operation(model, "Saving the model"):
        if failure:
            raise failure


@contextmanager
def _with_state(model: nn.Module, weights: Mapping[str, Any]) -> Iterator[None]:
    gathered = model, "state_dict", lambda *args, **kwargs: OrderedDict(weights)
    with _with_prompts(model), shadowed([gathered]):
        yield


def _with_prompts(model: nn.Module) -> AbstractContextManager[None]:
    """PEFT computes a prompt's embeddings from this module, and not from the weights given."""
    prompts = dict(model.named_children()).get("prompt_encoder")
    return nullcontext() if prompts is None else gathered(prompts)


def write_pretrained(model: nn.Module, call: str, write: Callable[[], object]) -> None:
    on_first_rank(model, call, write, _to_be_written(model))


def gather_on_save(model: nn.Module, of_any_class: bool = False) -> None:
    """Make `model.save_pretrained(folder)` write unsharded weights.

    On inner models too, since PEFT's `merge_and_unload` returns one. A user's own method may
    already gather for itself, so only the adapters, whose users expect DDP, take over those too.
    """
    for module in model.modules():
        stock = getattr(type(module), "save_pretrained", None)
        if inspect.isfunction(stock) and (of_any_class or stock.__module__.startswith(_LIBRARIES)):
            method = vars(module)["save_pretrained"] = partial(_save_pretrained, module)
            # A diffusers pipeline passes on the arguments that it finds in the signature.
            vars(method)["__wrapped__"] = stock.__get__(module)


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    stock = partial(type(model).save_pretrained, model, *args, **kwargs)
    given = kwargs.get("state_dict")
    state = model.state_dict() if given is None else given
    if not any(isinstance(value, DTensor) for value in state.values()):
        with _with_prompts(model):
            return stock()
    writes = kwargs.get("is_main_process", True)
    if given is None:
        return on_first_rank(model, "save_pretrained", stock, _to_be_written(model), writes)
    return on_first_rank(
        model, "save_pretrained", lambda: stock(state_dict=model.state_dict()), given, writes
    )


def _to_be_written(model: Any) -> dict[str, Any]:
    """A model's state without the frozen matrices that PEFT would not write anyway."""
    entries = model.state_dict(keep_vars=True)
    if not compat.saves_adapters_alone(model):
        return entries
    adapters = set(model.peft_config)
    # PEFT saves the embeddings too if they were resized or adapted.
    getters = ("get_input_embeddings", "get_output_embeddings")
    layers = [getattr(model, name, lambda: None)() for name in getters]
    embeddings = {id(p) for layer in layers if layer is not None for p in layer.parameters()}
    return {
        name: value
        for name, value in entries.items()
        if not (isinstance(value, nn.Parameter) and value.ndim > 1)
        or value.requires_grad
        or id(value) in embeddings
        or adapters & set(name.split("."))
    }
