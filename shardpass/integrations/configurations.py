"""A Trainer's or Accelerate's configuration for FSDP or DeepSpeed, as options of `shard_compile`.

It is taken away before those libraries act on it, so that they go the way of plain DDP.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardpass.checkpoint.optimizers import parameters_of
from shardpass.errors import ShardpassError
from shardpass.sharding.policy import by_size
from shardpass.sharding.unread import defer, reader_of
from shardpass.torch_patches.clip import clip_grad_norm_

from .options import Options

FSDP, DEEPSPEED = "FSDP", "DeepSpeed"
_VARIABLES = {FSDP: "ACCELERATE_USE_FSDP", DEEPSPEED: "ACCELERATE_USE_DEEPSPEED"}
_HIDDEN = "SHARDPASS_"
#: Where `TrainingArguments` keep what was taken. It is plain data, since they are pickled.
_TAKEN = "_shardpass_configuration"
_ACCUMULATION = "gradient_accumulation_steps"
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
#: The launcher's spellings, and those of Accelerate's plugins.
_ALIASES = {
    "offload_params": "cpu_offload",
    "transformer_cls_to_wrap": "transformer_cls_names_to_wrap",
    "zero_stage": "zero_optimization.stage",
    "offload_param_device": "zero_optimization.offload_param.device",
    "offload_optimizer_device": "zero_optimization.offload_optimizer.device",
}
#: FSDP1's, in the order of their numbers.
_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")


@dataclass
class Configuration:
    library: str
    #: What is left here once it has been applied has no meaning for shardpass.
    settings: dict[str, Any]
    #: A trainer clips and accumulates by its own arguments.
    is_for_trainer: bool = False
    #: Whether trainable weights are stored in float32, as both libraries do for mixed precision.
    keeps_float32: bool = False
    _of_loop: dict[str, Any] = field(default_factory=dict)
    _is_applied: bool = False

    def apply(self, options: Options, precision: str) -> None:
        """Options that the user has given to shardpass win."""
        if self._is_applied:
            return
        left = {_ALIASES.get(k, k): v for k, v in self.settings.items() if v not in (None, "auto")}
        if self.library == FSDP:
            taken = _from_fsdp(left, precision)
        else:
            taken = _from_deepspeed(left, precision, self.is_for_trainer)
            if not self.is_for_trainer:
                names = "gradient_clipping", _ACCUMULATION
                self._of_loop = {name: float(left.pop(name)) for name in names if name in left}
        taken = {name: value for name, value in taken.items() if not options.has(name)}
        for name, value in taken.items():
            options.set_default(name, value)
        self.keeps_float32, self._is_applied = "mixed_precision" in taken, True
        if dist.get_rank() == 0:
            said = ", ".join(f"{n}={_text(v)}" for n, v in (taken | self._of_loop).items())
            unused = ", ".join(sorted(left)) or "nothing"
            print(
                f"shardpass: took {said or 'nothing'} from the {self.library} configuration. "
                f"Without meaning here: {unused}.",
                file=sys.stderr,
            )

    def adapt_loop(self, optimizer: Optimizer, accumulation_steps: int) -> None:
        """DeepSpeed does these two itself, whatever the script's loop says."""
        if (steps := self._of_loop.get(_ACCUMULATION, accumulation_steps)) != accumulation_steps:
            raise ShardpassError(
                f"The DeepSpeed configuration accumulates {steps:g} steps, and the Accelerator "
                f"{accumulation_steps}. Pass that number to Accelerator({_ACCUMULATION}=)."
            )

        def clip(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            # `GradScaler` leaves it to a fused optimizer to unscale the gradients.
            scale = getattr(optimizer, "grad_scale", None)
            limit = self._of_loop["gradient_clipping"] * (1 if scale is None else float(scale))
            clip_grad_norm_(parameters_of(optimizer), limit)

        if self._of_loop.get("gradient_clipping"):
            optimizer.register_step_pre_hook(clip)


def hide_variables() -> None:
    """Under another name, so that the processes that this one starts still find them."""
    for name in _VARIABLES.values():
        if name in os.environ:
            os.environ[_HIDDEN + name] = os.environ.pop(name)


def show_variables() -> None:
    for name in _VARIABLES.values():
        if _HIDDEN + name in os.environ:
            os.environ[name] = os.environ.pop(_HIDDEN + name)


def take_from_accelerator(arguments: MutableMapping[str, Any]) -> Configuration | None:
    """From the arguments of its constructor, or else from the launcher's variables."""
    hide_variables()
    fsdp, *plugins = (
        arguments.pop(name, None)
        for name in ("fsdp_plugin", "deepspeed_plugin", "deepspeed_plugins")
    )
    if fsdp:
        return Configuration(FSDP, dict(vars(fsdp)))
    for plugin in filter(None, plugins):
        first = next(iter(plugin.values())) if isinstance(plugin, dict) else plugin
        return Configuration(DEEPSPEED, _flat(first.deepspeed_config))
    if _is_true(os.environ.get(_HIDDEN + _VARIABLES[FSDP])):
        return Configuration(FSDP, _variables("FSDP_"))
    if _is_true(os.environ.get(_HIDDEN + _VARIABLES[DEEPSPEED])):
        settings = _variables("ACCELERATE_DEEPSPEED_")
        settings["gradient_clipping"] = os.environ.get("ACCELERATE_GRADIENT_CLIPPING")
        if (file := settings.pop("config_file", "none")) != "none":
            settings |= {key: value for key, value in _read(file).items() if value != "auto"}
        return Configuration(DEEPSPEED, settings)
    return None


def take_deepspeed_from_arguments(args: Any) -> None:
    hide_variables()
    if args.deepspeed:
        vars(args)[_TAKEN], args.deepspeed = (DEEPSPEED, _read(args.deepspeed)), None


def take_from_arguments(args: Any) -> None:
    if args.fsdp and args.fsdp_plugin_args is not None:
        vars(args)[_TAKEN] = FSDP, args.fsdp_plugin_args
        args.fsdp = args.fsdp_plugin_args = None


def for_trainer(args: Any, of_accelerator: Configuration | None) -> Configuration | None:
    found = Configuration(*vars(args)[_TAKEN]) if _TAKEN in vars(args) else of_accelerator
    if found is None:
        return None
    own = {"gradient_clipping": args.max_grad_norm, _ACCUMULATION: args.gradient_accumulation_steps}
    for name, value in own.items():
        if (given := found.settings.get(name)) not in (None, "auto") and float(given) != value:
            raise ShardpassError(
                f"The DeepSpeed configuration has {name}={given}, and the trainer's arguments "
                f'{value}. Set it to "auto".'
            )
    return Configuration(found.library, found.settings, is_for_trainer=True)


def widen_trainable(model: nn.Module) -> None:
    """Each is cast when sharding reads it, so that no rank holds them all in float32."""
    for param in model.parameters():
        is_narrow = param.dtype in _HALVES.values() and not isinstance(param, DTensor)
        if is_narrow and param.requires_grad:
            narrow = partial(lambda read, dtype: read().to(dtype), reader_of(param), param.dtype)
            defer(param, narrow, torch.float32, param.device)


def _from_fsdp(left: dict[str, Any], precision: str) -> dict[str, Any]:
    """Takes out of `left` what it understands."""
    is_first = str(left.pop("fsdp_version", left.pop("version", 1))) == "1"
    reshard, strategy = left.pop("reshard_after_forward", True), left.pop("sharding_strategy", None)
    taken = _from_strategy(strategy if is_first and strategy is not None else reshard)
    if policy := _policy(left):
        taken["policy"] = policy
    offload = left.pop("cpu_offload", False)
    if isinstance(offload, CPUOffloadPolicy) or _is_true(
        getattr(offload, "offload_params", offload)
    ):
        taken["offload"] = True
    if _is_true(left.pop("activation_checkpointing", False)):
        taken["recompute"] = True
    if isinstance(ignored := left.pop("ignored_modules", None), str):
        taken["ignore"] = lambda model: [
            module for name, module in model.named_modules() if re.fullmatch(ignored, name)
        ]
    elif ignored:
        taken["ignore"] = lambda model: [module for module in model.modules() if module in ignored]
    if given := left.pop("mixed_precision_policy", None):
        is_ours = isinstance(given, MixedPrecisionPolicy)
        ours = given if is_ours else MixedPrecisionPolicy(given.param_dtype, given.reduce_dtype)
        taken["mixed_precision"] = ours
    elif precision in _HALVES:
        taken["mixed_precision"] = MixedPrecisionPolicy(_HALVES[precision])
    return taken


def _from_strategy(strategy: Any) -> dict[str, Any]:
    """FSDP2 has a flag, and FSDP1 a name or a number."""
    name = str(getattr(strategy, "name", strategy)).upper().lstrip("_")
    if name in ("TRUE", "FALSE") or (type(strategy) is int and strategy < 2):
        return {"reshard_after_forward": _is_true(name)}
    name = dict(zip("12345", _STRATEGIES, strict=True)).get(name, name)
    if name not in _STRATEGIES:
        raise ShardpassError(f"FSDP has no strategy {strategy!r}. Use {', '.join(_STRATEGIES)}.")
    taken: dict[str, Any] = {"reshard_after_forward": name in ("FULL_SHARD", "HYBRID_SHARD")}
    ranks = dist.get_world_size()
    shards = int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) if "HYBRID" in name else ranks
    if (shards := 1 if name == "NO_SHARD" else shards) != ranks:
        taken["mesh"] = ranks // shards, shards
    return taken


def _policy(left: dict[str, Any]) -> Any:
    """Where the configuration names no units, the planner finds them."""
    policy = left.pop("auto_wrap_policy", "")
    kind = policy.lower() if isinstance(policy, str) else getattr(policy, "__name__", "")
    size, names = int(left.pop("min_num_params", 0)), left.pop("transformer_cls_names_to_wrap", ())
    if kind.startswith("size_based"):
        return by_size(size) if size else None
    if kind.startswith("transformer_") and names:
        return _ClassNames(names.split(",") if isinstance(names, str) else names)
    return None if isinstance(policy, str) or kind.startswith("transformer_") else policy


@dataclass
class _ClassNames:
    """A policy."""

    names: list[str]

    def __call__(self, module: nn.Module) -> bool:
        return type(module).__name__ in self.names

    def __str__(self) -> str:
        return "+".join(self.names)


def _from_deepspeed(left: dict[str, Any], precision: str, is_for_trainer: bool) -> dict[str, Any]:
    # With all its parameters on "auto", that is the trainer's own optimizer.
    if is_for_trainer and str(left.get("optimizer.type")).lower() == "adamw":
        del left["optimizer.type"]
    for key in left:
        if key.startswith(("scheduler.", "optimizer.")):
            section = key.partition(".")[0]
            raise ShardpassError(
                f"The DeepSpeed configuration sets {key}, so DeepSpeed would build the {section}. "
                f"Remove that section, and let the script or its arguments choose the {section}."
            )
    stage = int(left.pop("zero_optimization.stage", 2))
    taken = _from_strategy({0: "NO_SHARD", 3: "FULL_SHARD"}.get(stage, "SHARD_GRAD_OP"))
    places = [f"zero_optimization.offload_{what}.device" for what in ("param", "optimizer")]
    if {left.pop(key, "none") for key in places} != {"none"}:
        taken["offload"] = True
    enabled = [name for name in _HALVES if _is_true(left.pop(f"{name}.enabled", name == precision))]
    if "fp16" in enabled and precision != "fp16":
        raise ShardpassError(
            "The DeepSpeed configuration enables fp16, and nothing else would scale the loss. Also "
            "set fp16 in the trainer's arguments, or as Accelerate's mixed_precision."
        )
    if enabled:
        taken["mixed_precision"] = MixedPrecisionPolicy(_HALVES[enabled[0]])
    return taken


def _read(given: Any) -> dict[str, Any]:
    """A DeepSpeed configuration, which is a dict, its JSON or a file."""
    if isinstance(given, Mapping):
        return _flat(given)
    try:
        is_json = str(given).startswith("{")
        return _flat(dict(json.loads(given if is_json else Path(given).read_text())))
    except (OSError, ValueError, TypeError) as error:
        raise ShardpassError(
            f"The DeepSpeed configuration {given} cannot be read ({error}). Pass a JSON file."
        ) from error


def _flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        is_section = isinstance(value, Mapping)
        flat |= _flat(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
    return flat


def _variables(prefix: str) -> dict[str, Any]:
    named = {name: value for name, value in os.environ.items() if name.startswith(prefix)}
    return {name.removeprefix(prefix).lower(): value for name, value in named.items()}


def _is_true(value: Any) -> bool:
    return str(value).lower() in ("true", "1", "yes")


def _text(value: Any) -> str:
    if isinstance(value, MixedPrecisionPolicy):
        return str(value.param_dtype).removeprefix("torch.")
    return str(value) if isinstance(value, (int, float, tuple, by_size, _ClassNames)) else "..."
