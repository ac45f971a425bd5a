"""Turns scheduled graphs into modules that run, with Inductor if the user asks for it."""

from __future__ import annotations

import itertools
import operator
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn

from shardpass.errors import ShardpassError
from shardpass.passes import ops
from shardpass.passes.ir.graphs import inputs_of, subgraph
from shardpass.passes.ir.plan import Context
from shardpass.passes.ir.region import Region
from shardpass.passes.pipeline import Observer, StepPass, run_step_passes

from . import compat
from .direct_calls import only_computes, with_direct_calls

_dump_numbers = itertools.count()


class Lowered:
    def __init__(self, name: str, module: fx.GraphModule) -> None:
        self.name, self.module, self._code = name, module, ""

    def run(self, inputs: list[Any], is_backward: bool) -> Any:
        """Empties `inputs`. Forward's views may be saved, so autograd must see writes to them."""
        if self._code is not self.module.code:  # also after a user's edit and `recompile()`
            self._function = with_direct_calls(self.module)
            self._code, self._only_computes = self.module.code, only_computes(self.module.graph)
        if is_backward and self._only_computes:
            with compat.untracked():
                return self._function(inputs)
        return self._function(inputs)


class Lowering:
    """The modules of one model. Regions with the same code share theirs, and so compile once."""

    def __init__(self, passes: Sequence[StepPass]) -> None:
        self._passes, self.may_compile = passes, True
        self._of_region: WeakKeyDictionary[Region, Lowered] = WeakKeyDictionary()
        self._regions: dict[str, Lowered] = {}
        self._compiled: dict[str, tuple[str, Compiled]] = {}

    def schedule(self, graph: fx.Graph, context: Context) -> None:
        """Run the passes on a step graph, which becomes that of a module with its regions."""
        regions = {}
        for node in graph.find_nodes(op="call_module"):
            stop = ops.stop_of(node)
            assert stop.region is not None and stop.call is not None
            lowered = self.lower(stop.region, stop.call.site.captured.constants)
            node.target, regions[lowered.name] = lowered.name, lowered.module
        # Only a pass of the user's, and reports, look at the module, which takes long to make.
        has_module = context.is_planned or self._passes
        step = fx.GraphModule(regions, graph, context.phase.capitalize()) if has_module else None
        name = context.phase if context.is_planned else f"{context.phase}_piece"
        run_step_passes(graph, context, self._passes, _dump_observer(name, regions))
        if step:
            step.recompile()

    def lower(self, region: Region, constants: nn.Module) -> Lowered:
        if region not in self._of_region:
            graph = subgraph(region.nodes, tuple(region.outputs), region.inputs)
            attributes = {
                node.target: getattr(constants, node.target)
                for node in graph.find_nodes(op="get_attr")
            }
            if self.may_compile:
                self._outline(graph, attributes)
            key = f"{_code_of(graph)}{list(map(id, attributes.values()))}"
            if key not in self._regions:
                module = compat.boxed_module(attributes, graph, "Region")
                self._regions[key] = Lowered(f"region_{len(self._regions)}", module)
            self._of_region[region] = self._regions[key]
        return self._of_region[region]

    def _outline(self, graph: fx.Graph, attributes: dict[str, Any]) -> None:
        """Replace each group that `group_for_fusion` made with a call of a compiled module."""
        groups: dict[int, list[fx.Node]] = {}
        for node in graph.nodes:
            if "group" in node.meta and node.op != "placeholder":
                groups.setdefault(node.meta["group"], []).append(node)
        for nodes in groups.values():
            inside, inputs = set(nodes), inputs_of(nodes)
            outputs = [node for node in nodes if not inside.issuperset(node.users)]
            inner = subgraph(nodes, tuple(outputs), inputs)
            if (key := _code_of(inner)) not in self._compiled:
                self._compiled[key] = f"inductor_{len(self._compiled)}", Compiled(inner)
            name, attributes[name] = self._compiled[key]
            with graph.inserting_before(nodes[0]):
                call = graph.call_module(name, tuple(inputs))
                for index, output in enumerate(outputs):
                    value = graph.call_function(operator.getitem, (call, index))
                    output.replace_all_uses_with(value, propagate_meta=True)
            for node in reversed(nodes):
                graph.erase_node(node)


class Compiled(nn.Module):
    """Compiles on its first call.

    It goes through Dynamo, not straight to Inductor: Inductor makes assumptions about sizes, and
    by now the captured frame's guards are final and could no longer check them.
    """

    def __init__(self, source: fx.Graph) -> None:
        super().__init__()
        for node in source.find_nodes(op="call_function", target=torch.ops.aten.sym_numel.default):
            node.target = torch.numel  # Dynamo cannot trace the operator
        self.source = fx.GraphModule({}, source)
        self._compiled = compat.compile_apart(self.source.forward, "inductor", fullgraph=True)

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


def _code_of(graph: fx.Graph) -> str:
    values = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    inputs = [(v.dtype, v.shape, v.stride()) if isinstance(v, Tensor) else v for v in values]
    # Higher-order operators and the like can share a name, which is all that the code has.
    targets = [id(node.target) for node in graph.nodes if callable(node.target)]
    return f"{inputs}{targets}{graph.python_code('self').src}"


def _dump_observer(phase: str, regions: dict[str, fx.GraphModule]) -> Observer | None:
    if not (root := os.environ.get("SHARDPASS_DUMP")):
        return None
    folder = Path(root, f"rank{dist.get_rank()}", f"{next(_dump_numbers):03}_{phase}")
    folder.mkdir(parents=True, exist_ok=True)
    steps = itertools.count()
    for name, module in regions.items():
        (folder / f"{name}.py").write_text(module.code, encoding="utf-8")

    def write(name: str, graph: fx.Graph) -> None:
        file = re.sub(r"\W", "", f"{next(steps)}_{name}")  # a lambda is called <lambda>
        (folder / f"{file}.py").write_text(graph.python_code("self").src, encoding="utf-8")

    return write
