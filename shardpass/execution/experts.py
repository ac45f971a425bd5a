"""Tells the user which experts are gathered although tokens were asked to travel."""

from __future__ import annotations

from shardpass.capture.compiler import Compiler
from shardpass.capture.rewrites import SEND_TOKENS
from shardpass.errors import ShardpassError
from shardpass.passes.ir.plan import Plan
from shardpass.passes.ir.recording import Recording

_NO_MATMUL = (
    "no captured graph has a grouped matmul (torch.nn.functional.grouped_mm) over its stacked "
    'weights as they are. In transformers, set experts_implementation="grouped_mm"'
)


def gathered_experts(compiler: Compiler, plan: Plan, call: Recording) -> dict[str, str]:
    """The reason for each module. A call that was not captured has nothing to tell."""
    if compiler.sends_tokens or compiler.gathered_experts or not plan.expert_units:
        return compiler.gathered_experts
    read = {name for piece in call.pieces for name in piece.weights}
    stacked = [w for unit in plan.units for w in unit.stacked if w.name in read]
    largest = max(stacked, key=lambda weight: weight.numel, default=None)
    return {largest.name.rpartition(".")[0]: _NO_MATMUL} if largest else {}


def require_tokens_travel(compiler: Compiler, plan: Plan, call: Recording) -> None:
    if plan.expert_parallel not in (1, "auto") and SEND_TOKENS not in plan.disabled:
        for module, reason in gathered_experts(compiler, plan, call).items():
            raise ShardpassError(
                f"expert_parallel={plan.expert_parallel} cannot convert module {module!r}: "
                f'{reason}. With expert_parallel="auto", such experts are gathered instead.'
            )
