"""`check`: compares a job's compiled and planned step with the same step run eagerly."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardpass import compat
from shardpass.capture.rewrites import CAPTURE, switches
from shardpass.capture.state import Numerics
from shardpass.errors import ShardpassError, unit_label
from shardpass.execution.entries import Entry
from shardpass.execution.model import ShardedModel, sharded_models_in, state_of
from shardpass.execution.outputs import tensors_in
from shardpass.runtime.consensus.agreement import SETTLE, Request

from .trials import Forward, Trial, Trials, without

# A model with graph breaks is planned from its second call, or its third if Dynamo changes course.
_MOST_CALLS = 3


def check(model: nn.Module, loss_fn: Callable[[], Tensor]) -> None:
    """Raise unless the compiled step gives the loss and gradients of the eager one.

    Every rank calls this. Weights, gradients, buffers and random state stay as they were. The
    eager step saves no activation memory, so it may need a smaller batch than training.

    Args:
        loss_fn: runs a forward and returns a loss. It is called several times, and must use the
            same batch each time.

    Raises:
        ShardpassError: on every rank, with the unit that differs and the rewrite to turn off.
    """
    state_of(model, "check")
    if not callable(loss_fn) or isinstance(loss_fn, Tensor):
        raise ShardpassError("check takes a function that returns a loss, as in lambda: model(x).")

    def forward() -> dict[str, Tensor]:
        loss = loss_fn()
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise ShardpassError("check's loss_fn must return one number that requires grad.")
        return {"the loss": loss}

    _Comparison(model, forward).run()


def check_call(model: ShardedModel, entry: Entry, args: Any, kwargs: Any) -> None:
    """The same for one call of a module, whose loss may be computed elsewhere."""

    def forward() -> dict[str, Tensor]:
        given = compat.tree_map_only(Tensor, _copy_of, (args, kwargs))
        output = entry(*given[0], **given[1])
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if isinstance(loss, Tensor) and loss.requires_grad:
            return {"the loss": loss}
        outputs = (tensor for tensor in tensors_in(output) if tensor.requires_grad)
        return {f"output {at}": tensor for at, tensor in enumerate(outputs)}

    worst = _Comparison(model.root, forward, (args, kwargs)).run()
    if not model.session.group.position:
        print(
            f"shardpass: check passed for {type(model.root).__name__}. The compiled step differs "
            f"from the eager one by {worst:.1e} at most.",
            file=sys.stderr,
        )


def _copy_of(tensor: Tensor) -> Tensor:
    """The call may write to it, and backward must not reach what made it."""
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


class _Comparison:
    def __init__(self, root: nn.Module, forward: Forward, inputs: Any = None) -> None:
        self._models = sharded_models_in(root)
        for model in self._models:
            model.reshard()
            if model.slots.unsharded or model.runner.calls:
                raise ShardpassError("check runs between steps, outside gathered() and any call.")
        self._run = partial(Trials(root, self._models, forward).run, inputs)
        units = {id(s.param): s.unit for m in self._models for s in m.engine.shards.values()}
        self._units = {n: units[id(p)] for n, p in root.named_parameters() if id(p) in units}

    def run(self) -> float:
        """Returns the largest relative difference."""
        self._eager, worst = self._eager_trial(), 0.0
        # One rank's loss may be NaN for want of labels.
        values = self._eager.results.values()
        if not any(self._from_all(any(not each.isnan().all() for each in values))):
            raise ShardpassError(
                "check has nothing to compare: on every rank the eager step's loss is NaN, or no "
                "output requires grad. Use shardpass.check with a loss that is a number."
            )
        for _ in range(_MOST_CALLS):
            error, faults = self._compare(self._run())
            if faults:
                raise ShardpassError(f"check failed. {self._explain(faults)}")
            worst = max(worst, error)
            if all(self._from_all(all(m.runner.planner.was_planned for m in self._models))):
                break
        return worst

    def _eager_trial(self) -> Trial:
        with ExitStack() as stack:
            for model in self._models:
                stack.enter_context(without(model, model.plan, switches(model.settings)))
            return self._run()

    def _explain(self, faults: list[str]) -> str:
        plans = [model.runner.planner.latest_plan for model in self._models]
        if self._compare(self._eager_trial())[1]:
            return (
                "Two eager steps differ from each other, so there is nothing to compare with. Use "
                "the same batch in each call, and no state that check cannot restore, such as a "
                "generator of your own."
            )
        found = f"The compiled step differs from the eager one in {'; and in '.join(faults)}."
        for name in dict.fromkeys(n for model in self._models for n in switches(model.settings)):
            with ExitStack() as stack:
                for model, plan in zip(self._models, plans, strict=True):
                    stack.enter_context(without(model, plan, [name]))
                # The first call is unplanned, and would hide a fault of the plan.
                if not any(self._compare(self._run())[1] for _ in range(2)):
                    return f"{found} They agree with {_option(name)}."
        return f"{found} No single rewrite causes it: pass {_option(CAPTURE)}, and no passes."

    def _compare(self, ours: Trial) -> tuple[float, list[str]]:
        """The largest relative difference on any rank, and what is beyond rounding, in words."""
        theirs, eps = self._eager, _coarsest_eps(self._eager.dtypes)
        results = dict(_differences(ours.results, theirs.results, {}, eps))
        gradients = dict(_differences(ours.gradients, theirs.gradients, self._units, eps))
        errors = {**results, **gradients}
        beyond = {name: error for name, error in errors.items() if not error <= eps**0.5}
        reports = self._from_all([max(errors.values(), default=0.0), beyond])
        errors = {name: error for _, each in reports for name, error in each.items()}
        faults = [f"{name}, by {errors[name]:.1e}" for name in results if name in errors][:1]
        # A fault in backward spreads to the units before it, so the last that differs comes first.
        names = [n for n in reversed([*self._units, *errors]) if n in errors and n not in results]
        names.sort(key=lambda name: not self._units.get(name))
        if units := list(dict.fromkeys(unit_label(self._units.get(name, "")) for name in names)):
            more = f" and of {len(units) - 1} more" if units[1:] else ""
            faults.append(
                f"the gradients of unit {units[0]!r}{more} ({names[0]!r} by {errors[names[0]]:.1e})"
            )
        return max(worst for worst, _ in reports), faults

    def _from_all(self, message: Any) -> list[Any]:
        model = max(self._models, key=lambda each: len(each.session.group.ranks))
        with model.phase("check"):
            model.session.agree(request := Request(SETTLE))
            return model.session.group.share(message, request)


def _option(name: str) -> str:
    return f"disable={[name]!r} (for run: --disable {name})"


def _coarsest_eps(dtypes: set[torch.dtype]) -> float:
    """A tensor of one byte has a scale beside it, and rounds alike in both steps."""
    floats = {dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1}
    if Numerics.current().precisions[0] != "highest":
        floats.add(torch.bfloat16)
    # Autograd does not see all: a float64 model may take its softmax in float32.
    return max(torch.finfo(dtype).eps for dtype in (*floats, torch.float32))


def _differences(
    ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], units: Mapping[str, str], eps: float
) -> Iterator[tuple[str, float]]:
    """Relative to each tensor's size, but one that should be zero holds only rounding errors.

    So a tensor counts as no smaller than a share of the largest in its unit.
    """
    sizes, largest = {name: _size(value) for name, value in theirs.items()}, dict[str, float]()
    for name, size in sizes.items():
        largest[units.get(name, "")] = max(largest.get(units.get(name, ""), 0.0), size)
    for name in {**theirs, **ours}:
        if name not in ours or name not in theirs or ours[name].shape != theirs[name].shape:
            yield name, 1.0
        elif error := _size(_finite(ours[name]) - _finite(theirs[name])):
            size = max(sizes[name], eps**0.25 * largest[units.get(name, "")])
            yield name, error / (size or error)


def _finite(tensor: Tensor) -> Tensor:
    """Infinite values, as of masked logits, must not drown the others."""
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return values.double().nan_to_num(1e3, 2e3, -2e3)


def _size(tensor: Tensor) -> float:
    return float(_finite(tensor).norm()) / max(tensor.numel(), 1) ** 0.5
