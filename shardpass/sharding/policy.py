"""Every form of policy, turned into the modules that are units and their options."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.fsdp.wrap import CustomPolicy, ModuleWrapPolicy

from shardpass.errors import ShardpassError, unit_label
from shardpass.options import override
from shardpass.passes.ir.plan import UnitOptions
from shardpass.passes.planning.units import UnitChoice

_FORMS = "a callback, a module class, a name pattern, a collection of those, or by_size(n)"


@dataclass(frozen=True)
class by_size:  # reads as a function to users
    """A policy: a module is a unit once it has `min_params` elements that no inner unit owns."""

    min_params: int

    def __post_init__(self) -> None:
        if not isinstance(self.min_params, (int, float)) or not self.min_params > 0:
            raise ShardpassError(f"by_size needs a positive number, not {self.min_params!r}.")

    def __call__(self, module: nn.Module, recurse: bool, nonwrapped_numel: int) -> bool:
        return recurse or nonwrapped_numel >= self.min_params


class Together(NamedTuple):
    """The answer for each of a list of modules."""

    bucket: str | None
    options: Mapping[str, Any] = {}


def apply_policy(
    policy: Any, modules: Mapping[str, nn.Module], ignored: Collection[int], root: UnitOptions
) -> dict[str, UnitChoice]:
    """The units that a policy picks among `modules`, which are by name, parents first."""
    chosen = {}
    for name, answer in _answers(policy, modules, ignored).items():
        where = f"The policy's answer for module {unit_label(name)!r}"
        if isinstance(answer, Together):
            options = override(root, answer.options, where)
            chosen[name] = UnitChoice(options, "in the policy's list", answer.bucket)
            continue
        if answer is not None and not isinstance(answer, (bool, Mapping)):
            raise ShardpassError(
                f"{where} is a {type(answer).__name__}. Return True for a unit, False or None "
                "for none, or a dict of options."
            )
        if answer:
            options = root if answer is True else override(root, answer, where)
            chosen[name] = UnitChoice(options, "chosen by the policy")
    return chosen


def _answers(
    policy: Any, modules: Mapping[str, nn.Module], ignored: Collection[int]
) -> dict[str, Any]:
    # PyTorch's policy objects have no public way to ask them about one module.
    if isinstance(policy, CustomPolicy):
        return {name: _ask(policy._lambda_fn, name, m) for name, m in modules.items()}
    if isinstance(policy, ModuleWrapPolicy):
        classes = tuple(policy._module_classes)
        return {name: isinstance(module, classes) for name, module in modules.items()}
    if isinstance(policy, (str, type)):
        return _select(policy, modules)
    if (
        isinstance(policy, (list, tuple))
        and policy
        and all(isinstance(m, nn.Module) for m in policy)
    ):
        return _together(policy, modules)
    if isinstance(policy, (list, tuple, set, frozenset)):
        # A set has no order that all ranks share.
        members = sorted(policy, key=repr) if isinstance(policy, (set, frozenset)) else policy
        answers = [_answers(member, modules, ignored) for member in members]
        return {name: answer for each in answers for name, answer in each.items() if answer}
    if not callable(policy) or isinstance(policy, nn.Module):
        raise ShardpassError(f"The policy is a {type(policy).__name__}. Pass {_FORMS}.")
    count = _required_arguments(policy)
    if count == 1:
        return {name: _ask(policy, name, module) for name, module in modules.items()}
    if count == 2:
        return {name: _ask(policy, name, name, module) for name, module in modules.items()}
    if count == 3:
        return _walk_like_fsdp1(policy, modules, ignored)
    raise ShardpassError(
        f"The policy takes {count} required arguments. Write fn(module), fn(name, module) or "
        "fn(module, recurse, nonwrapped_numel), and bind the others with functools.partial."
    )


def _together(members: Sequence[nn.Module], modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    names = [name for name, module in modules.items() if any(module is each for each in members)]
    if len(names) < len(set(members)):
        raise ShardpassError(
            "The policy lists a module that is no part of the model. Pass its own modules, as in "
            "policy=[Block, [model.norm, model.head]]."
        )
    return dict.fromkeys(names, Together(f"{names[0]}..{names[-1]}" if names[1:] else None))


def _select(wanted: str | type, modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    if isinstance(wanted, type):
        if not issubclass(wanted, nn.Module):
            raise ShardpassError(f"The policy {wanted.__name__} is no module class. Pass {_FORMS}.")
        return {name: True for name, module in modules.items() if isinstance(module, wanted)}
    # `*` also matches dots, so "layers.*" would make a unit of everything inside each layer.
    outermost: dict[str, Any] = {}
    for name in modules:
        parents = (name[:end] for end, character in enumerate(name) if character == ".")
        if (name or not wanted) and fnmatchcase(name, wanted):
            outermost[name] = not any(parent in outermost for parent in parents)
    if not outermost:
        examples = ", ".join(repr(name) for name in list(modules)[1:9])
        raise ShardpassError(
            f"The policy's pattern {wanted!r} matches no module. Patterns match whole names from "
            f"model.named_modules(), such as {examples}."
        )
    return outermost


def _required_arguments(callback: Callable[..., Any]) -> int:
    parameters = inspect.signature(callback).parameters.values()
    return sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in parameters
    )


def _ask(callback: Callable[..., Any], name: str, *args: Any) -> Any:
    try:
        return callback(*args)
    except Exception as error:
        raise ShardpassError(
            f"The policy raised {type(error).__name__} for module {unit_label(name)!r}: {error}. "
            "It is asked about every module, so it must answer for all kinds."
        ) from error


def _walk_like_fsdp1(
    callback: Callable[..., Any], modules: Mapping[str, nn.Module], ignored: Collection[int]
) -> dict[str, Any]:
    """Ask whether to descend, then whether what the children left over makes a unit."""
    answers = {}

    def claimed_below(name: str, module: nn.Module) -> int:
        size = sum(p.numel() for p in module.parameters() if id(p) not in ignored)
        if not _ask(callback, name, module, True, size):
            return 0
        children = (f"{name}.{child}".lstrip(".") for child, _ in module.named_children())
        claimed = sum(claimed_below(c, modules[c]) for c in children if c in modules)
        answers[name] = _ask(callback, name, module, False, size - claimed)
        return size if answers[name] else claimed

    claimed_below("", modules[""])
    return answers
