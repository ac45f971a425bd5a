"""The model that `shardpass plan` is asked about, built without weights, with example inputs."""

from __future__ import annotations

import copy
import itertools
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardpass.errors import ShardpassError

from . import limits
from .configs import import_transformers, read_config
from .inputs import guess_inputs

_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
# Without an architecture in the config, the first of these that the model type has.
_TASKS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_CLASSIFICATION")
#: A model, with the arguments and the keyword arguments of a call.
Example = tuple[nn.Module, tuple[Any, ...], Mapping[str, Any]]


@contextmanager
def _quiet() -> Iterator[None]:
    """What libraries log while they are imported would bury a one-line error."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


class Blueprint:
    """Builds the model anew for each variant of a job, since sharding changes it."""

    @_quiet()
    def __init__(self, spec: str) -> None:
        self.spec = spec
        self.config = None if is_reference(spec) else read_config(spec)
        self.factory = resolve(spec) if self.config is None else _factory_for(self.config, spec)
        if not callable(self.factory) or isinstance(self.factory, nn.Module):
            raise ShardpassError(
                f"{spec} is a {type(self.factory).__name__}. Name a function that returns a model."
            )

    @_quiet()
    def build(self, batch: int, seq: int | None, dtype: torch.dtype | None) -> Example:
        with self._failing_as("Building the model of"), _counting_modules(), torch.device("meta"):
            made = self.factory()
        model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        if not isinstance(model, nn.Module):
            raise ShardpassError(
                f"{self.spec} returned a {type(model).__name__}. Return an nn.Module, or one with "
                "a function from batch size and sequence length to its inputs."
            )
        count = sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
        limits.check("The number of parameters", count, limits.PARAMETERS)
        if dtype is not None or self.config is not None:
            model.to(dtype or torch.float32)
        if inputs is None:
            inputs = partial(guess_inputs, model)
        elif not callable(inputs):
            raise ShardpassError(
                f"{self.spec} returned a {type(inputs).__name__} beside the model. Return a "
                "function from batch size and sequence length to the inputs."
            )
        with self._failing_as("Making the inputs of"), torch.device("meta"):
            made = inputs(batch, seq)
        if isinstance(made, Mapping):
            return model, (), made
        if not isinstance(made, (Tensor, tuple, list)):
            raise ShardpassError(
                f"The inputs of {self.spec} are a {type(made).__name__}. Return a tensor, a tuple "
                "of arguments or a dict of keyword arguments."
            )
        return model, (made,) if isinstance(made, Tensor) else tuple(made), {}

    @contextmanager
    def _failing_as(self, doing: str) -> Iterator[None]:
        try:
            yield
        except ShardpassError:
            raise
        except (Exception, SystemExit) as error:
            problem = f"{type(error).__name__}: {error}"
            raise ShardpassError(f"{doing} {self.spec} raised {problem}") from error


def is_reference(spec: str) -> bool:
    return bool(_REFERENCE.fullmatch(spec)) and not os.path.exists(spec)


def resolve(reference: str) -> Any:
    """What package.module:name refers to. As with `python -m`, the working folder is searched."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(reference)
    except (Exception, SystemExit) as error:
        problem = f"{type(error).__name__}: {error}"
        raise ShardpassError(f"Cannot import {reference}: {problem}") from error


def _factory_for(config: Any, spec: str) -> Callable[[], nn.Module]:
    transformers = import_transformers()
    names = config.architectures if isinstance(config.architectures, list) else ()
    named = (getattr(transformers, name, None) for name in names if str(name).isidentifier())
    mappings = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS]
    known = (mapping.get(type(config), None) for mapping in (*mappings, transformers.MODEL_MAPPING))
    for cls in itertools.chain(named, known):
        if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel):
            return lambda: cls(copy.deepcopy(config)).train()
    raise ShardpassError(f"transformers has no model for {spec}. Pass package.module:factory.")


@contextmanager
def _counting_modules() -> Iterator[None]:
    """Stops a factory that would build for hours."""
    count = itertools.count(1)
    hook = nn.modules.module.register_module_module_registration_hook(
        lambda *_: limits.check("The number of modules", next(count), limits.MODULES)
    )
    with hook:
        yield
