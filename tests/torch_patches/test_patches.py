"""Each patch to PyTorch, by its effect. These fail first if a new release goes past a patch.

The stages of a pipeline are tested in tests/execution/test_pipelines.py, and the lazy connections
of gloo in tests/runtime/test_launchers.py.
"""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from reference import WIDTH, capture, rank, square_loss
from torch import nn
from torch._dynamo import utils
from torch._dynamo.testing import CompileCounter
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch.distributed import distributed_c10d as c10d
from torch.optim.optimizer import _default_to_fused_or_foreach
from torch.utils._foreach_utils import _has_foreach_support

import shardpass
from shardpass import ShardpassError
from shardpass.torch_patches import dynamo
from shardpass.torch_patches.process_groups import named_group
from shardpass.torch_patches.shard_tensor import ShardTensor

STATE = {"scale": 1.0}


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * STATE["scale"]


def with_a_function(x):
    return Scaled.apply(x * 1).sum()


def with_a_hook(x):
    hidden = x * 1
    hidden.register_hook(lambda grad: grad * STATE["scale"])
    return hidden.sum()


def a_weight():
    return shardpass.shard_compile(nn.Linear(WIDTH, 3)).weight


@pytest.mark.parametrize("loss_of", [with_a_function, with_a_hook])
@on_ranks(2)
def test_dynamo_leaves_a_backward_that_reads_state_to_run_eagerly(loss_of):
    x, STATE["scale"] = torch.ones((), requires_grad=True), 1.0
    with dynamo.mended():
        loss = torch.compile(loss_of, backend="aot_eager")(x)
    STATE["scale"] = 0.25
    loss.backward()
    assert x.grad == 0.25


@on_ranks(2)
def test_dynamo_finds_a_number_among_symbolic_ones():
    @torch.compile(backend="eager")
    def skips(x, skip):
        return x + (2 in skip)

    with dynamo.mended():
        assert [skips(torch.zeros(()), (n,)).item() for n in (3, 4, 2, 5)] == [0, 0, 1, 0]


@on_ranks(2)
def test_dynamo_can_log_its_config():
    """Only torch 2.11 needs this patch."""
    with dynamo.mended(), torch._dynamo.config.patch(ignore_logging_functions={print}):
        assert not json.loads(utils._get_dynamo_config_for_logging()).get(
            "ignore_logging_functions"
        )


@on_ranks(2)
def test_dynamo_takes_the_oldest_graph_whose_guards_pass():
    ran = []

    def numbered(graph, inputs):
        number = len(set(ran))
        return lambda *args: ran.append(number) or graph(*args)

    dynamo.prefer_oldest_graphs()
    compiled = torch.compile(lambda x: x + 1, backend=numbered)
    for size in (2, 3, 2):  # the second graph takes any size
        compiled(torch.ones(size))
    assert ran == [0, 1, 0]


@on_ranks(2)
def test_a_mend_wraps_what_another_library_has_put_there_and_fails_without_its_place():
    theirs = mock.Mock(spec=[])
    with mock.patch.object(AutogradFunctionVariable, "call_apply", theirs):
        with dynamo.mended(), dynamo.mended():
            assert AutogradFunctionVariable.call_apply is not theirs
        assert AutogradFunctionVariable.call_apply is theirs
        del AutogradFunctionVariable.call_apply
        with pytest.raises(ShardpassError, match=r"no AutogradFunctionVariable\.call_apply"):
            square_loss(shardpass.shard_compile(nn.Linear(WIDTH, 3)), 0)
        AutogradFunctionVariable.call_apply = theirs


@on_ranks(2)
def test_dynamo_keeps_the_class_of_data():
    seen = []

    def backend(graph, inputs):
        seen.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    data = torch.compile(lambda w: w.data, backend=backend)(a_weight())
    assert type(data) is ShardTensor and not any("data" in target for target in seen)


@on_ranks(2)
def test_dynamo_compiles_nothing_of_the_tensor_classes():
    weight, counter = a_weight(), CompileCounter()
    eagerly = torch.compiler.disable(lambda: (weight.sum() + torch.ones(())) * 2, recursive=False)
    before = torch._dynamo.convert_frame.FRAME_COUNTER
    torch.compile(lambda: eagerly(), backend=counter)()
    assert counter.frame_count == 0 and before + 2 >= torch._dynamo.convert_frame.FRAME_COUNTER


@on_ranks(2)
def test_shards_take_foreach_kernels():
    weight = a_weight()
    assert _default_to_fused_or_foreach([weight], False, True) == (True, False)
    assert _has_foreach_support([weight], weight.device)


@on_ranks(2)
def test_a_hook_runs_before_each_step():
    model = nn.Linear(WIDTH, 3)
    old = list(model.parameters())
    shardpass.shard_compile(model)
    with pytest.raises(ShardpassError, match="as it was before shard_compile"):
        torch.optim.SGD(old, 0.1).step()


@on_ranks(2)
def test_anomaly_mode_looks_at_gradient_shards():
    weight = a_weight()
    loss = (weight * 0).abs().sum().sqrt() + torch.ones(())
    with capture("eager"), torch.autograd.set_detect_anomaly(True):
        (weight.sum() + torch.ones(())).backward()
        with pytest.raises(RuntimeError, match="nan"):
            loss.backward()


@on_ranks(2)
def test_a_group_of_ours_has_our_name_and_is_not_split_from_the_worlds():
    name, world = f"named{rank()}", dist.group.WORLD
    bound, world.bound_device_id = world.bound_device_id, torch.device("cuda", 0)  # as under NCCL
    try:
        with mock.patch.object(c10d, "_get_split_source", side_effect=AssertionError) as stock:
            group = named_group(name, [rank()], 60, "gloo")
            assert c10d._get_split_source is stock
    finally:
        world.bound_device_id = bound
    assert group.group_name == name
    dist.destroy_process_group(group)
