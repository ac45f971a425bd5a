"""`backend="inductor"`: compiled stretches, which the outer graph calls between its collectives."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx, nn

from shardpass.passes.errors import ShardpassError
from shardpass.passes.transforms.outline import outline_stretches

from . import compat


class Stretch(nn.Module):
    """Compiles on its first call.

    It goes through Dynamo, not straight to Inductor: Inductor makes assumptions about sizes, and
    by now the captured frame's guards are final and could no longer check them.
    """

    def __init__(self, source: fx.GraphModule) -> None:
        super().__init__()
        self.source = source
        self._compiled = compat.compile_apart(source.forward, "inductor", fullgraph=True)

    def forward(self, *args: Any) -> Any:
        # Detached, or Dynamo would guard on each view's base, such as the size of a pooled buffer.
        plain = [arg.detach() if isinstance(arg, Tensor) else arg for arg in args]
        try:
            with compat.dynamo_settings(fullgraph=True), torch.no_grad():
                return self._compiled(*plain)
        except compat.TorchDynamoException as error:
            raise ShardpassError(
                'backend="inductor" could not compile a part of the model. On CPU it needs a C++ '
                f'compiler, on GPUs Triton; backend="eager" needs neither. The cause: {error}'
            ) from error


class Stretches:
    """The stretches of one model. Like blocks share theirs, and so compile once."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[str, Stretch]] = {}

    def outline(self, graph: fx.Graph, root: nn.Module) -> None:
        """Rewrite a scheduled graph to call stretches, which become submodules of `root`."""

        def register(inner: fx.Graph) -> str:
            inputs = [_describe(node.meta["val"]) for node in inner.find_nodes(op="placeholder")]
            key = f"{inputs}{inner.python_code('self').src}"
            if key not in self._known:
                name = f"inductor_{len(self._known)}"
                self._known[key] = (name, Stretch(fx.GraphModule({}, inner)))
            name, stretch = self._known[key]
            root.add_module(name, stretch)
            return name

        outline_stretches(graph, register)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {value.shape} {value.stride()}"
    return str(value)
