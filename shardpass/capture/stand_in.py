"""What a module finds in place of a parameter while it runs: an unsharded weight without its data.

In a captured graph a stand-in is an input that the passes replace with a gather. In eager code
each operator fetches the data for as long as it runs. Views and casts are recorded, not made, so
all that autograd can save is another stand-in: unsharded weights never live until backward, and a
reused buffer never reaches the user.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from shardpass import compat
from shardpass.errors import ShardpassError
from shardpass.passes.compat import storage_id
from shardpass.passes.ir.aliasing import aliased_arguments
from shardpass.runtime.shards import Shard, Version
from shardpass.torch_patches.addresses import is_asked_by_pytorch
from shardpass.torch_patches.native_calls import prepare_arguments
from shardpass.torch_patches.own_compiles import copy_for_other_backends
from shardpass.torch_patches.parametrizations import keep_when_parametrized

from .compat import forbid_address, launch_triton_kernel, take_memory_of, triton_kernel
from .loans import LOANS, is_lending, lending, loan_for

aten = torch.ops.aten


@dataclass
class Uses:
    """What read each unit's trainable weights in one forward call."""

    graphs: Counter[str] = field(default_factory=Counter)
    eager: set[str] = field(default_factory=set)

    def is_shared(self, unit: str) -> bool:
        return self.graphs[unit] > 1 or unit in self.eager


@dataclass(eq=False)
class Source:
    """A parameter, as one forward call saw it."""

    runner: Any
    shard: Shard
    uses: Uses
    version: Version
    #: Sets `requires_grad` during a call, and returns what the model finds from then on.
    set_trainable: Callable[[Shard, bool], Tensor] | None = None

    @property
    def is_dry(self) -> bool:
        """In a dry run, nothing that the model sets may reach the parameter."""
        return self.set_trainable is None

    @cached_property
    def views(self) -> WeakSet[ViewOp]:
        """The first steps of the views that are alive."""
        return WeakSet()

    def check_unchanged(self) -> None:
        if self.shard.version != self.version:
            raise ShardpassError(
                f"{self.shard.name!r} is needed for gradient computation, but has been modified "
                "by an inplace operation since forward. Run backward before the optimizer's step."
            )


@dataclass(eq=False)
class ViewOp:
    """One recorded view or cast."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    index: int | None = None  # for ops that return several views
    #: Set once this is a tensor of its own: a cast that was written to, or a view of old `.data`.
    written: Tensor | None = None

    def apply(self, tensor: Tensor) -> Tensor:
        if self.written is not None:
            return self.written
        if self.op is aten.as_strided.default:
            # An unsharded weight lies anywhere in a pooled buffer.
            size, stride, offset = self.args
            return tensor.as_strided(size, stride, tensor.storage_offset() + offset)
        result = self.op(tensor, *self.args, **self.kwargs)
        return result if self.index is None else result[self.index]


class StandIn(Tensor):
    #: `None` in the copies that Dynamo traces with.
    source: Source | None
    steps: tuple[ViewOp, ...]
    #: An empty tensor on the weight's device. Dynamo needs an inner tensor to make fake.
    anchor: Tensor

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def make(
        like: Tensor, anchor: Tensor, source: Source | None, steps: tuple[ViewOp, ...] = ()
    ) -> StandIn:
        geometry = like.shape, like.stride(), like.storage_offset()
        return _wrapper(anchor, like.dtype, geometry, source, steps)

    @staticmethod
    def of(source: Source, anchor: Tensor) -> StandIn:
        """For the parameter itself."""
        return _wrapper(anchor, source.shard.dtype, (source.shard.shape,), source)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["anchor"], (self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, size: Any, stride: Any) -> Any:
        dtype, offset = context
        return _wrapper(inner["anchor"], dtype, (size, stride, offset))

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        stand_ins = [a for a in compat.tree_leaves((args, kwargs)) if isinstance(a, StandIn)]
        source = stand_ins[0].source
        if source is None:
            return _trace(op, args, kwargs)
        # Inference mode hands over composite ops, whose schemas only say that they may alias.
        if (decomposed := op.decompose(*args, **kwargs)) is not NotImplemented:
            return decomposed
        if args and isinstance(args[0], StandIn) and (op.is_view or _is_cast(op, args[0], kwargs)):
            return _record(op, args[0], args[1:], kwargs)
        if compat.graph_task_id() == -1:
            for view in stand_ins:
                _follow_parameter(view)
        with source.runner.scope():
            return _compute(op, args, kwargs, [s.source for s in stand_ins if s.source])

    # A stand-in lasts for one call, so what the model sets on it has to reach the parameter.
    @torch.compiler.disable
    def __setattr__(self, name: str, value: Any) -> None:
        source = _parameter_behind(self)
        if source and name == "requires_grad":
            source.set_trainable(source.shard, value)  # type: ignore[misc]
            return
        if source and not hasattr(Tensor, name) and not compat.is_tracing():
            setattr(source.shard.param, name, value)
        super().__setattr__(name, value)

    @torch.compiler.disable
    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if source := _parameter_behind(self):
            return source.set_trainable(source.shard, requires_grad)  # type: ignore[misc]
        return super().requires_grad_(requires_grad)

    @torch.compiler.disable
    def register_hook(self, hook: Any) -> Any:
        source = _parameter_behind(self)
        return Tensor.register_hook(source.shard.param if source else self, hook)

    @torch.compiler.disable
    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        source = _parameter_behind(self)
        return Tensor.register_post_accumulate_grad_hook(
            source.shard.param if source else self, hook
        )

    # Code inside a model's methods may reach its parameters' gradients through `parameters()`.
    @property
    def grad(self) -> Tensor | None:
        is_parameter = self.source is not None and not self.steps and not compat.is_tracing()
        return self.source.shard.param.grad if is_parameter and self.source else None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if self.source is not None and not self.steps:
            self.source.shard.param.grad = value

    @property
    @torch.compiler.disable  # or Dynamo would compile this into a call of itself
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        self.data.set_(value.detach())

    @torch.compiler.disable
    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    @torch.compiler.disable
    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    # Kernels that bypass the dispatcher begin with one of these.
    @torch.compiler.disable
    def data_ptr(self) -> int:
        if is_asked_by_pytorch():
            return 0
        _borrow(self)
        return Tensor.data_ptr(self)

    const_data_ptr = data_ptr

    @torch.compiler.disable
    def untyped_storage(self) -> torch.UntypedStorage:
        if not is_asked_by_pytorch():
            _borrow(self)
        return Tensor.untyped_storage(self)

    @torch.compiler.disable
    def __dlpack__(self, **options: Any) -> Any:
        _borrow(self)
        return super().__dlpack__(**options)

    def give_back(self) -> None:
        """A loan has ended."""
        with torch.inference_mode(self.is_inference()):
            take_memory_of(self, StandIn.make(self, self.anchor, None))

    def __repr__(self) -> str:  # type: ignore[override]
        name = self.source.shard.name if self.source else "a weight"
        return f"StandIn({name}, shape={tuple(self.shape)}, dtype={self.dtype})"


def _follow_parameter(view: StandIn) -> None:
    """A view that was kept from an earlier call shows later writes, as it does unsharded."""
    if view.steps and view.source and view.source.version != view.source.shard.version:
        vars(view)["source"] = replace(view.source, version=view.source.shard.version)


def _borrow(stand_in: StandIn) -> None:
    """Give it real memory for a while, unless it only serves a trace or a dry run."""
    if (source := stand_in.source) is None or source.is_dry or compat.is_tracing():
        return

    def read() -> Tensor:
        with source.runner.scope():
            return source.runner.read([source])[source.shard.name]

    with torch.inference_mode(False), torch.no_grad(), compat.without_autocast():
        loan = loan_for(source, read)
        if id(stand_in) not in loan.borrowers:
            value = reduce(lambda base, step: step.apply(base), stand_in.steps, loan.memory)
            take_memory_of(stand_in, value)
            loan.borrowers[id(stand_in)] = stand_in


def _lend_to_all(values: Any) -> bool:
    found = [each for each in compat.tree_leaves(values) if isinstance(each, StandIn)]
    for each in found:
        _borrow(each)
    return bool(found)


@triton_kernel.py_impl(StandIn)
def _launch(**launch: Any) -> None:
    """In one of Dynamo's graphs that runs eagerly."""
    with lending():
        launch_triton_kernel(**launch)


keep_when_parametrized(StandIn)
copy_for_other_backends(StandIn)
prepare_arguments(is_lending, _lend_to_all, lending)


def _parameter_behind(stand_in: StandIn) -> Source | None:
    source = stand_in.source
    return None if stand_in.steps or source is None or source.is_dry else source


def _wrapper(
    anchor: Tensor,
    dtype: torch.dtype,
    geometry: tuple[Any, ...],
    source: Source | None = None,
    steps: tuple[ViewOp, ...] = (),
) -> StandIn:
    stand_in = compat.make_wrapper_subclass(StandIn, *geometry, dtype=dtype, device=anchor.device)
    forbid_address(stand_in)
    stand_in.__dict__.update(anchor=anchor, source=source, steps=steps)
    return stand_in


def _hollow(stand_in: StandIn, like: Tensor) -> Tensor:
    """A tensor with a stand-in's geometry, of the same kind as `like`: fake or meta."""
    return like.new_empty_strided(stand_in.shape, stand_in.stride(), dtype=stand_in.dtype)


def _trace(op: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo only needs the shapes. The graph that runs is traced later, on plain tensors."""
    if compat.is_recording_graph():
        raise ShardpassError(
            "A sharded weight reached a function that has a torch.compile of its own, which "
            "would not gather it. Remove that torch.compile, and pass backend= to shard_compile."
        )
    args, kwargs = compat.tree_map_only(StandIn, lambda s: _hollow(s, s.anchor), (args, kwargs))
    return op(*args, **kwargs)


def _is_cast(op: Any, stand_in: StandIn, kwargs: dict[str, Any]) -> bool:
    """Whether this is a change of dtype that autograd may go on to save, as under autocast."""
    return (
        op is aten._to_copy.default
        and torch.is_grad_enabled()
        and stand_in.is_floating_point()
        and kwargs.get("dtype", stand_in.dtype) != stand_in.dtype
        and kwargs.get("device", stand_in.device) == stand_in.device
    )


def _record(op: Any, base: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kwargs = {key: value for key, value in kwargs.items() if key != "device"}
    meta = torch.empty(0, dtype=base.dtype, device="meta")  # a meta view may exceed its storage
    result = op(meta.as_strided(base.shape, base.stride(), base.storage_offset()), *args, **kwargs)
    if op is aten.as_strided.default:
        args = (*args[:2], result.storage_offset() - base.storage_offset())

    def derive(like: Tensor, index: int | None) -> StandIn:
        steps = (*base.steps, ViewOp(op, args, kwargs, index))
        if source := _parameter_behind(base):
            source.views.add(steps[0])
        # As PyTorch requires, a view is an inference tensor only if its base is.
        with torch.inference_mode(base.is_inference()):
            view = StandIn.make(like, base.anchor, base.source, steps)
        if base.source in LOANS and id(base) in LOANS[base.source].borrowers:
            _borrow(view)  # native code may get this one instead
        return view

    if isinstance(result, Tensor):
        return derive(result, None)
    return [derive(like, index) for index, like in enumerate(result)]


def _compute(op: Any, args: Any, kwargs: dict[str, Any], sources: list[Source]) -> Any:
    if op is aten.set_.source_Tensor and len({(arg.shape, arg.dtype) for arg in args}) == 1:
        op = aten.copy_.default  # `weight.data = ...`: the shards keep their memory
        _keep_old_values(args[0])
    if torch.Tag.inplace_view in op.tags and isinstance(args[0], StandIn):
        raise ShardpassError(
            f"{op} would change the shape of {args[0]} in place. Use the out-of-place form."
        )
    # All of a model's at once: the next read may free what this one has gathered.
    unsharded: dict[Source, Tensor] = {}
    for runner in dict.fromkeys(source.runner for source in sources):
        own_sources = [source for source in sources if source.runner is runner]
        by_name = runner.read(own_sources)
        unsharded.update((source, by_name[source.shard.name]) for source in own_sources)
    fetched: dict[int, StandIn] = {}
    written = [w for w in aliased_arguments(op, args, kwargs, True) if isinstance(w, StandIn)]

    def fetch(stand_in: StandIn) -> Tensor:
        source = stand_in.source
        assert source is not None
        value = unsharded[source]
        for step in stand_in.steps:
            value = step.apply(value)
            if step.op is aten._to_copy.default and any(stand_in is w for w in written):
                step.written = value
        if op.namespace != "aten" and not any(stand_in is w for w in written):
            return value.clone()  # another library's operator may keep what it is given
        fetched[id(value)] = stand_in
        return value

    plain_args, plain_kwargs = compat.tree_map_only(StandIn, fetch, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    for stand_in in written:
        if stand_in.source and all(step.written is None for step in stand_in.steps):
            stand_in.source.runner.write({stand_in.source.shard.name: unsharded[stand_in.source]})
            if stand_in.source in LOANS:
                LOANS[stand_in.source].follow(unsharded[stand_in.source])
    buffers = {storage_id(full) for full in unsharded.values()}

    def own(tensor: Tensor) -> Tensor:
        if id(tensor) in fetched:
            return fetched[id(tensor)]
        # A sparse tensor may have the weight as its values, and has no storage that would tell.
        is_shared = not compat.has_storage(tensor) or storage_id(tensor) in buffers
        return tensor.clone() if is_shared else tensor

    return compat.tree_map_only(Tensor, own, result)


def _keep_old_values(target: Tensor) -> None:
    """Views from before `weight.data = ...` go on seeing the old data, as they would unsharded."""
    if isinstance(target, StandIn) and (source := target.source):
        views = [v for v in source.views if v.written is None and v not in target.steps]
        if views:
            old = source.runner.read([source])[source.shard.name].clone()
            for view in views:
                view.written = view.apply(old)
