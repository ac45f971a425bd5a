"""An output that is made when it is read, against an ordinary tensor."""

import copy
import ctypes
import io
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from shardpass.capture.deferred import defer


def make(column):
    return column * (torch.arange(4) / 3).float()


def both():
    column = torch.arange(3.0)[:, None]
    return defer(make, (column,), (3, 4), (4, 1), column.dtype, column.device), make(column)


def at_address(address):
    return torch.tensor(list((ctypes.c_float * 12).from_address(address)))


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def with_other_data(tensor):
    tensor.data = torch.ones(5, dtype=torch.float64)
    return tensor


def in_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.detach()[1:] + tensor.unsqueeze_(0)[:, 1:]


USES = {
    "share_memory_": lambda t: torch.tensor(t.share_memory_().is_shared()),
    "a queue": lambda t: ForkingPickler.loads(ForkingPickler.dumps(t)),
    "data_ptr": lambda t: at_address(t.data_ptr()),
    "const_data_ptr": lambda t: at_address(getattr(t, "const_data_ptr", t.data_ptr)()),
    "its storage": lambda t: at_address(t.untyped_storage().data_ptr()),
    "a write to its storage": lambda t: torch.empty(0).set_(t.untyped_storage()).add_(1),
    "set_": lambda t: torch.empty(0).set_(t).add_(1),
    "numpy": lambda t: torch.tensor(np.add(np.asarray(t), 1, out=t.numpy())),
    "dlpack": lambda t: torch.from_dlpack(t).mul_(2),
    "native code after a read": lambda t: t.sum() + from_dlpack(to_dlpack(t)),
    "torch.save": saved_and_loaded,
    "deepcopy": lambda t: copy.deepcopy(t).add_(1),
    "a parameter": lambda t: torch.nn.Parameter(t).detach().add_(1),
    "as_subclass": lambda t: t.as_subclass(torch.Tensor).add_(1),
    "unsqueeze_": lambda t: t.unsqueeze_(0),
    "t_ of an alias": lambda t: t.detach().t_().add_(torch.arange(3)),
    "an alias after t_": lambda t: t.t_().detach(),
    "as_strided_": lambda t: t.as_strided_((2, 2), (1, 4), 3),
    "resize_": lambda t: t.resize_(20)[:12] + t[12:].zero_().sum(),
    "out=": lambda t: torch.arange(7.0, out=t.resize_(0)),
    "set_ to another": lambda t: t.set_(torch.ones(2, 2)),
    ".data =": with_other_data,
    "a write through .data": lambda t: t.data[1].zero_(),
    "foreach": lambda t: torch._foreach_mul_([t], 2)[0],
    "inference mode": in_inference_mode,
}


@pytest.mark.parametrize("use", USES)
def test_it_behaves_as_an_ordinary_tensor(use):
    lazy, plain = both()
    assert lazy.memory.value is None
    for ours, theirs in ((USES[use](lazy), USES[use](plain)), (lazy, plain)):
        assert (ours.shape, ours.stride(), ours.dtype) == (
            theirs.shape,
            theirs.stride(),
            theirs.dtype,
        )
        assert ours.tolist() == theirs.tolist() == (ours + 0).tolist()


def test_native_code_gets_an_error_and_no_null_pointer():
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        to_dlpack(both()[0])


def test_it_is_made_with_the_default_dtype_of_its_call():
    torch.set_default_dtype(torch.bfloat16)
    try:
        column = torch.ones(3, 1, dtype=torch.float32)
        lazy, plain = (
            defer(make, (column,), (3, 4), (4, 1), column.dtype, column.device),
            make(column),
        )
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(lazy, plain) and torch.get_default_dtype() == torch.float32
