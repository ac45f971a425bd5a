"""A Llama with Liger's norm, rope, SwiGLU and fused loss."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from architectures import llama, text
from ranks import DEVICE, on_ranks
from reference import assert_trains_alike, capture, pair, rank
from transformers.models.llama import modeling_llama

import shardpass

pytest.importorskip("liger_kernel")
import triton
import triton.language as tl
from triton_on_cpu import LAUNCHES, kernels_run

pytestmark = pytest.mark.slow


@triton.jit
def rsqrt(x):
    """The interpreter lacks libdevice's."""
    return tl.rsqrt(x)


@contextmanager
def with_liger():
    """Liger replaces these for good, and other tests share the process."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    names, causal = (
        ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"),
        modeling_llama.LlamaForCausalLM,
    )
    with (
        kernels_run(),
        mock.patch("liger_kernel.ops.rms_norm.rsqrt", rsqrt),
        mock.patch.multiple(modeling_llama, **{n: getattr(modeling_llama, n) for n in names}),
        mock.patch.object(causal, "forward", causal.forward),
    ):
        apply_liger_kernel_to_llama()
        yield


def loss_of(model, step):
    return model(**text(step)).loss / 2  # which the fused loss scales with one more kernel


@pytest.mark.parametrize(
    ("mode", "options", "swiglus"),
    [
        ("graph", {"recompute": True}, 4),
        ("eager", {}, 2),
    ],
)
@on_ranks(2)
def test_trains_as_unsharded(mode, options, swiglus):
    with with_liger(), capture(mode):
        model, reference = pair(llama(use_cache=False), **options)
        assert_trains_alike(model, reference, loss_of, steps=2)
        LAUNCHES.clear()
        loss_of(model, 0).backward()
    if DEVICE == "cpu":
        assert {"_rms_norm_forward_kernel", "_triton_rope", "liger_cross_entropy_kernel"} < {
            *LAUNCHES
        }
        assert LAUNCHES.count("_swiglu_forward_kernel") == swiglus


@on_ranks(2)
def test_trains_as_unsharded_under_a_budget_that_makes_it_recompute():
    def padded(model, step):
        """The count of labels, which the loss gives to its kernel, differs by rank and step."""
        ids = text(step, length=24)["input_ids"]
        labels = ids.masked_fill(torch.arange(24) <= step + rank(), -100)
        return model(input_ids=ids, labels=labels).loss

    with with_liger():
        model, reference = pair(
            llama(use_cache=False, intermediate_size=128), memory_budget="330 kB"
        )
        assert_trains_alike(model, reference, padded, steps=2)
    assert any(unit.options["recompute"] for unit in shardpass.explain(model).units)
