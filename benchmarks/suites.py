"""What each suite measures, and for whom."""

from __future__ import annotations

from dataclasses import dataclass

from .contenders import BASELINE, CONTENDERS, LIMIT
from .environments import PLAIN, SLOW_LINK, TCMALLOC

SPEED, MEMORY, STARTUP = "speed", "memory", "start-up"


@dataclass(frozen=True)
class Case:
    measure: str
    workload: str
    environment: str = PLAIN
    #: Stand for this many ranks in one process, on PyTorch's fake process group.
    fake_world: int | None = None

    @property
    def label(self) -> str:
        world = f"fake world of {self.fake_world}" if self.fake_world else ""
        return ", ".join(filter(None, [self.workload, self.environment, world]))


@dataclass(frozen=True)
class Suite:
    cases: tuple[Case, ...]
    contenders: tuple[str, ...]
    #: Timed steps of each contender.
    turns: int = 9


def _speed(*workloads: str, environment: str = PLAIN) -> tuple[Case, ...]:
    return tuple(Case(SPEED, workload, environment) for workload in workloads)


_SLOW = _speed("2x256", environment=SLOW_LINK)
_HEADLINE = (*_speed("1x128", "2x256"), *_SLOW, *_speed("tiny-blocks"), Case(MEMORY, "1x128"))
_SHARDED = ("shardpass", BASELINE, "fsdp1")
_COMPILED = ("shardpass-inductor", BASELINE, "fsdp2-compiled")
_ABLATED = ("shardpass", *(name for name in CONTENDERS if name.startswith("without-")), BASELINE)
_STARTUP = (
    *(Case(STARTUP, workload) for workload in ("8-blocks", "80-blocks")),
    *(Case(STARTUP, "8-blocks", fake_world=size) for size in (8, 512)),
)

SUITES = {
    "headline": Suite(_HEADLINE, (*_SHARDED, "ddp", LIMIT)),
    "budget": Suite(_HEADLINE, ("shardpass-ample", BASELINE, "ddp"), turns=7),
    "tcmalloc": Suite(
        (*_speed("1x128", "2x256", environment=TCMALLOC), Case(MEMORY, "1x128", TCMALLOC)),
        (*_SHARDED, "ddp"),
        turns=7,
    ),
    "peers": Suite(_speed("1x128", "2x256"), ("shardpass", BASELINE, "fsdp2-keep", "simplefsdp")),
    "compiled": Suite(_speed("1x128"), _COMPILED),
    "models": Suite(_speed("deep", "vit"), _SHARDED),
    "experts": Suite(
        (*_speed("moe"), *_speed("moe", environment=SLOW_LINK)),
        ("shardpass-experts", "shardpass", BASELINE, "ddp"),
    ),
    "finetuning": Suite(_speed("lora", "accumulation"), _SHARDED),
    "pretrained": Suite(_speed("pretrained"), _SHARDED, turns=5),
    "ablation": Suite(_speed("1x128"), _ABLATED),
    "ablation-slow": Suite(_SLOW, _ABLATED, turns=7),
    "gpu": Suite((*_speed("1x128", "1b"), Case(MEMORY, "1b")), ("shardpass", BASELINE, "ddp")),
    "gpu-compiled": Suite(_speed("1b"), _COMPILED),
    "startup": Suite(_STARTUP, ("shardpass",)),
}
