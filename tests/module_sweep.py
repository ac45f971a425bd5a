"""PyTorch's own modules and functions, with their sample inputs, against an unsharded copy."""

import copy
from itertools import islice

import torch
from reference import average_gradients, rank, whole
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import shardpass


class Host(nn.Module):
    """Many of the modules have no parameters. This gives each a weight before and after it."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.gains = inner, nn.Parameter(torch.tensor([0.9, 1.1], dtype=torch.float64))

    def forward(self, args, kwargs):
        first, *rest = args or [None]
        if isinstance(first, torch.Tensor) and first.is_floating_point():
            args = (first * self.gains[0], *rest)
        outputs = tree_leaves(self.inner(*args, **kwargs))
        return [self.gains[1] * each for each in outputs if isinstance(each, torch.Tensor)]


def entries():
    from torch.testing._internal.common_modules import module_db

    return {info.name: info for info in module_db}


def names():
    return list(entries())


def check(name, most_samples):
    """Returns how many samples were compared, evenly spread over those that the entry has."""
    info, device = entries()[name], torch.empty(0).device
    samples = info.module_inputs_func(info, device, torch.float64, False, training=True)
    samples = [sample for sample in samples if sample.forward_input is not None]
    samples = samples[:: -(-len(samples) // most_samples) or 1]
    for sample in samples:
        torch.compiler.reset()
        _compare(info, sample, device)
    return len(samples)


def _for_this_rank(tensor):
    """Smaller on each further rank, which keeps probabilities and the like valid."""
    return tensor / (1 + rank()) if tensor.is_floating_point() else tensor


def _compare(info, sample, device):
    given = sample.constructor_input
    host = Host(info.module_cls(*given.args, **given.kwargs)).to(device, torch.float64)
    inputs = sample.forward_input.args, sample.forward_input.kwargs
    inputs = tree_map_only(torch.Tensor, _for_this_rank, inputs)
    with torch.no_grad():
        host(*copy.deepcopy(inputs))  # gives lazy modules their shapes
    for tensor in host.state_dict().values():
        torch.distributed.broadcast(tensor, 0)
    reference, model = copy.deepcopy(host), shardpass.shard_compile(host, timeout=60)
    for step in range(2):
        outputs = []
        for each in (model, reference):
            each.zero_grad()
            torch.manual_seed(10 * step + rank())
            outputs.append(each(*copy.deepcopy(inputs)))
            sum(output.sin().sum() for output in outputs[-1]).backward()
        average_gradients(reference)
        ours, theirs = (
            (results, list(each.buffers()), [whole(param.grad) for param in each.parameters()])
            for each, results in zip((model, reference), outputs, strict=True)
        )
        # A few samples, such as those of LPPool, give NaN unsharded too.
        torch.testing.assert_close(ours, theirs, equal_nan=True)


def check_operators(most_samples, stride):
    """Each function of `op_db` on a parameter and in a loss. Returns a count, and the wrong ones.

    A function that raises is not wrong: the promise is the unsharded result or an error.
    """
    from torch.testing._internal.common_methods_invocations import op_db

    compared, wrong, device = 0, [], torch.empty(0).device.type
    for info in op_db[::stride]:
        if info.supports_dtype(torch.float64, device) and "empty" not in info.name:
            samples = islice(info.sample_inputs(device, torch.float64, set_seed=True), 12)
            fitting = (s for s in samples if _can_be_sharded(s.input))
            for sample in islice(fitting, most_samples):
                if (is_right := _compare_operator(info, sample)) is not None:
                    compared += 1
                    wrong += [] if is_right else [f"{info.name} {tuple(sample.input.shape)}"]
    return compared, wrong


def _can_be_sharded(value):
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided
    return is_dense and value.dtype == torch.float64 and value.ndim and value.numel() > 1


def _compare_operator(info, sample):
    holder = nn.ParameterList([sample.input.detach().contiguous().clone()])
    results = []
    for each in (copy.deepcopy(holder), shardpass.shard_compile(holder, timeout=10)):
        try:
            torch.manual_seed(0)
            outputs = tree_leaves(info.op(each[0], *sample.args, **sample.kwargs))
            outputs = [o for o in outputs if isinstance(o, torch.Tensor) and not o.is_sparse]
            terms = [o.sin().sum() for o in outputs if o.requires_grad and not o.is_complex()]
            if terms:
                sum(terms, torch.zeros((), dtype=torch.float64)).backward()
            results.append([whole(each[0].grad), *(whole(o.detach()) for o in outputs)])
        except Exception:
            return None
    try:
        torch.testing.assert_close(*results, equal_nan=True)
    except AssertionError:
        return False
    return True
