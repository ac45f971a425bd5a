"""Each rule for axes against its operator, which runs whole and in two pieces."""

import warnings
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from shardpass.passes.ir import axes
from shardpass.passes.ir.attention import attention, attention_backward
from shardpass.passes.ir.axes import SHAPE_ARGUMENTS, Application

aten = torch.ops.aten
SAMPLES = 12


def on_a_piece(call, axis, start, stop):
    dims = iter(axis.operands)

    def piece(tensor):
        dim = next(dims)
        return (tensor if dim is None else tensor.narrow(dim, start, stop - start)).clone()

    given = tree_map_only(torch.Tensor, piece, call.given)
    if call.name in SHAPE_ARGUMENTS:
        shape = list(call.results[0].shape)
        shape[axis.results[0]] = stop - start
        if call.name.endswith("view"):
            return [given["self"].reshape(shape)]
        given[SHAPE_ARGUMENTS[call.name]] = shape
    args, kwargs = call.arguments(given)
    return tree_leaves(call.op(*args, **kwargs))


def check(call):
    """Returns how many axes were long enough to cut."""
    tensors, count = [*(each for _, each in call.operands), *call.results], 0
    for axis in call.axes():
        dims = zip(tensors, (*axis.operands, *axis.results), strict=True)
        length = next(tensor.shape[dim] for tensor, dim in dims if dim is not None)
        if length < 2 or "empty" in call.name:
            continue
        count += 1
        pieces = on_a_piece(call, axis, 0, 1), on_a_piece(call, axis, 1, length)
        for whole, dim, first, rest in zip(call.results, axis.results, *pieces, strict=True):
            if whole is None:  # a gradient that was not asked for
                continue
            if dim is not None:
                joined = torch.cat([first, rest], dim)
            elif call.name == "mean":
                joined = (first + rest * (length - 1)) / length
            else:
                joined = first + rest
            options = {"equal_nan": True, "rtol": 1e-4, "atol": 1e-4}
            torch.testing.assert_close(joined, whole, **options, msg=f"{call.op} along {axis}")
    return count


class Checking(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.checked, self.failures = Counter(), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_dense = all(each.layout == torch.strided for each in tensors)
        before = tree_map_only(torch.Tensor, torch.clone, (args, kwargs or {}))
        result = op(*args, **(kwargs or {}))
        call = Application(op, *before, result)
        try:
            self.checked[call.name] += check(call) if is_dense else 0
        except Exception as error:
            self.failures.append(f"{op}: {error}")
        return result


@pytest.mark.slow
def test_every_rule_holds_on_pytorchs_samples():
    from torch.testing._internal.common_methods_invocations import op_db

    torch.manual_seed(0)
    mode = Checking()
    wanted = {name.strip("_") for name in axes._RULES} | {"layer_norm", "rms_norm", "cross_entropy"}
    for info in op_db:
        is_pointwise = type(info).__name__.endswith("UfuncInfo")
        name = info.name.rpartition(".")[2].strip("_").replace("getitem", "index")
        if not (is_pointwise or name in wanted or info.name.replace(".", "_") in wanted):
            continue
        if torch.float64 not in info.supported_dtypes("cpu") or "jiterator" in name:
            continue
        has_backward = info.supports_autograd and not is_pointwise
        samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=has_backward))
        for sample in samples[:: max(len(samples) // (3 if is_pointwise else SAMPLES), 1)]:
            with warnings.catch_warnings(), mode:
                warnings.simplefilter("ignore")
                results = tree_leaves(info(sample.input, *sample.args, **sample.kwargs))
                if results and getattr(results[0], "requires_grad", False):
                    results[0].backward(torch.rand_like(results[0]))
    assert not mode.failures, "\n".join(dict.fromkeys(mode.failures))
    # The others do not reach the dispatcher on a CPU, or make no values. The next test has them.
    unchecked = {name for name in axes._RULES if not mode.checked[name]}
    assert unchecked <= {*OTHERS, "empty_like"}
    assert len(+mode.checked) > 150


def attending():
    return [torch.randn(2, heads, length, 4) for heads, length in ((4, 5), (2, 6), (2, 6))]


def labelled():
    return torch.randn(4, 3), torch.tensor([0, 2, -100, 1]), torch.rand(3)


OTHERS = {
    "scaled_dot_product_attention": lambda: (
        attention,
        (*attending(), torch.randn(2, 1, 5, 6)),
        {"enable_gqa": True},
    ),
    "shardpass::attention_backward": lambda: (
        attention_backward,
        (torch.randn(2, 4, 5, 4), *attending(), torch.randn(5, 6), 0.3, True),
        {},
    ),
    "nll_loss": lambda: (aten.nll_loss.default, (*labelled(), 2), {}),
    "_fused_rms_norm": lambda: (
        aten._fused_rms_norm.default,
        (torch.randn(3, 4), [4], torch.rand(4), 1e-5),
        {},
    ),
    "_fused_rms_norm_backward": lambda: (
        aten._fused_rms_norm_backward.default,
        (torch.randn(3, 4), torch.randn(3, 4), [4], torch.rand(3, 1), torch.rand(4), [True] * 2),
        {},
    ),
    "masked_fill_": lambda: (
        aten.masked_fill_.Scalar,
        (torch.randn(3, 4), torch.rand(3, 1) > 0.5, 2),
        {},
    ),
    "alias": lambda: (aten.alias.default, (torch.randn(3, 4),), {}),
    "_to_copy": lambda: (aten._to_copy.default, (torch.randn(3, 4),), {"dtype": torch.float64}),
}


class WithoutGpuKernels(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_missing = op is aten._fused_rms_norm_backward.default
        return (decomposition_table[op] if is_missing else op)(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", OTHERS)
def test_a_rule_that_the_samples_do_not_reach(name):
    torch.manual_seed(0)
    op, args, kwargs = OTHERS[name]()
    with WithoutGpuKernels() if name == "_fused_rms_norm_backward" else nullcontext():
        result = op(*tree_map_only(torch.Tensor, torch.clone, args), **kwargs)
        assert check(Application(op, args, kwargs, result))


def test_an_operator_without_a_rule_mixes_all_axes():
    x = torch.randn(3, 4)
    assert not Application(aten.flip.default, (x, [0]), {}, x.flip(0)).axes()
    assert not Application(aten.rand_like.default, (x,), {}, x).axes()
