"""First values for a model that was built on the meta device."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import Tensor, nn

from shardpass.errors import ShardpassError

from .adapters import adapter_initializers
from .coordinator import Coordinator, operation
from .meta import Place, install, places_in
from .names import listed
from .placeholders import Materializer

Model = TypeVar("Model", bound=nn.Module)
Init = Callable[[nn.Module], object]


def materialize(model: Model, init: Init | None = None, seed: int = 0) -> Model:
    """Give a sharded model's meta tensors their initial values, and return the model.

    Every rank calls this. Children first, each module runs its `reset_parameters`, the
    `_init_weights(module)` of the model around it if that has one, and then `init(module)`.
    These see unsharded tensors, so the values depend on `seed` alone, not on the ranks. Tensors
    that already have values keep them, and so does the global random state.

    Raises:
        ShardpassError: on every rank, with the model still on meta, if a tensor got no value.
    """
    with operation(model, "materialize", "The model is unchanged.") as coordinator:
        if init is not None and not callable(init):
            raise ShardpassError(f"init is a {type(init).__name__}. Pass a function of a module.")
        if not isinstance(seed, int) or not 0 <= seed < 2**32:
            raise ShardpassError(f"seed is {seed!r}. Pass an integer from 0 to 2**32 - 1.")
        coordinator.require_same(seed, "the seed")
        places = places_in(model)
        wanted = {place.tensor for place in places if place.tensor.is_meta}
        if not wanted:
            raise ShardpassError(
                "No tensor of this model is on the meta device, so all have values already. "
                'Build the model under `with torch.device("meta")`, or leave out this call.'
            )
        modules = _around(model, (place for place in places if place.tensor in wanted))
        parts, unset = _initialize(coordinator, model, places, wanted, modules, init, seed)
        if unset:
            raise ShardpassError(
                f"Nothing gave values to {listed(unset)}. Set them in their module's "
                "reset_parameters(), or in a function that you pass as init=."
            )
        with ExitStack() as undo:
            install(parts, undo)
            coordinator.check()
            undo.pop_all()
    return model


def initialize_the_rest(
    coordinator: Coordinator, model: nn.Module, missing: Collection[int]
) -> dict[Tensor, Tensor]:
    """Values for the meta tensors with the ids in `missing`, and for non-persistent buffers."""
    places = places_in(model)
    saved = {place.tensor for place in places if place.is_saved}
    hollow = [place for place in places if place.tensor.is_meta]
    unsaved = [place for place in hollow if place.tensor not in saved]
    lacking = [place for place in hollow if id(place.tensor) in missing]
    if not (wanted := {place.tensor for place in (*unsaved, *lacking)}):
        return {}
    modules = {place.module for place in unsaved} | _around(model, lacking)
    parts, unset = _initialize(coordinator, model, places, wanted, modules, None, 0)
    if unset:
        raise ShardpassError(
            f"The files do not hold {listed(unset)}, and nothing rebuilds these tensors from "
            "the meta device. Set them in their module's reset_parameters(), create them with "
            'device="cpu", or call shardpass.materialize(model, init=...) before loading.'
        )
    return parts


def _around(model: nn.Module, places: Iterable[Place]) -> set[nn.Module]:
    """A module's initialisation may set its children's tensors."""
    owners = {place.module for place in places}
    return {module for module in model.modules() if not owners.isdisjoint(module.modules())}


def _initialize(
    coordinator: Coordinator,
    model: nn.Module,
    places: list[Place],
    wanted: Collection[Tensor],
    modules: Collection[nn.Module],
    init: Init | None,
    seed: int,
) -> tuple[dict[Tensor, Tensor], list[str]]:
    """This rank's parts of the wanted tensors, and the names of those that got no value."""
    materializer = Materializer(coordinator, model, places, wanted)
    adapters = adapter_initializers(model)
    with materializer.in_place(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        # One stream for the whole model: seeds of their own could collide between modules.
        torch.default_generator.manual_seed(seed)
        for module, init_weights in _children_first(model, None, set()):
            if module not in modules:
                continue
            for function in filter(None, (*adapters.get(module, (_reset, init_weights)), init)):
                function(module)
            materializer.finish(module)
    unset = {tensor for tensor in wanted if tensor not in materializer.finished}
    names = {place.tensor: place.name for place in reversed(places) if place.tensor in unset}
    return materializer.parts, sorted(names.values())


def _reset(module: nn.Module) -> None:
    # Attention and nn.Transformer have the private spelling.
    for name in ("reset_parameters", "_reset_parameters"):
        if _takes(reset := getattr(module, name, None), 0):
            reset()  # type: ignore[misc]
            return


def _children_first(
    module: nn.Module, init_weights: Init | None, seen: set[nn.Module]
) -> Iterator[tuple[nn.Module, Init | None]]:
    """Each module with the nearest `_init_weights`, the convention of transformers and timm."""
    seen.add(module)
    if _takes(own := getattr(module, "_init_weights", None), 1):
        init_weights = own
    for child in module.children():
        if child not in seen:
            yield from _children_first(child, init_weights, seen)
    yield module, init_weights


def _takes(function: object, count: int) -> bool:
    if not callable(function):
        return False
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True
