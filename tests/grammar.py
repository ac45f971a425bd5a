"""Random programs as source code, so that a failure can be read and run again.

A rule is a statement in which `{a}` and `{b}` stand for earlier values and `{new}` for its own.
Each is tried on real tensors as it is drawn, and dropped if it does not run.
"""

import os
import random

import torch
from torch import Tensor, nn

#: How many programs each test draws, and the seed of its first.
PROGRAMS = int(os.environ.get("SHARDPASS_PROGRAMS", 0))
FIRST = int(os.environ.get("SHARDPASS_FIRST_PROGRAM", 0))
NAMES = {"torch": torch, "F": nn.functional}


def seeds(quick):
    return range(FIRST, FIRST + (PROGRAMS or quick))


class Writer:
    """Writes the body of a function, whose arguments have the values in `given`."""

    def __init__(self, draw: random.Random, given, names=()):
        self.draw, self.lines = draw, []
        self._arguments, self.values = list(given), {**NAMES, **dict(names), **given}
        self._names = {**NAMES, **dict(names)}

    def add(self, rules, among, accepts=lambda value: True):
        """One statement on values from `among`, mostly the newest. Returns the name of its own."""
        new = f"v{len(self.lines)}"
        for _ in range(30):
            newest = self.draw.random() < 0.75
            a, b = among[-1] if newest else self.draw.choice(among), self.draw.choice(among)
            line = self.draw.choice(rules).format(a=a, b=b, new=new)
            try:
                exec(line, self.values)
            except (RuntimeError, IndexError, TypeError, ValueError):
                continue
            if new not in self.values or accepts(self.values[new]):
                self.lines.append(line)
                return new if new in self.values else a
            del self.values[new]
        return among[-1]

    def write(self, line):
        exec(line, self.values)
        self.lines.append(line)

    def function(self, returned):
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return {returned}"])
        source, scope = f"def forward({', '.join(self._arguments)}):\n{body}", dict(self._names)
        exec(source, scope)
        scope["forward"].source = source
        return scope["forward"]


def module_with(forward, **members):
    """Tensors among the members that are no parameters become buffers."""
    module = type("Generated", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        if type(member) is Tensor:
            module.register_buffer(name, member)
        else:
            setattr(module, name, member)
    return module


def assert_alike(ours, theirs, name, tolerance, floor=0.0):
    """By the norm of the error. Where eager code makes NaN of a zero, zero is right too."""
    assert (ours is None) == (theirs is None), f"{name} is None on one side"
    if theirs is None:
        return
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"{name} is of another kind"
    if not theirs.is_floating_point():
        assert torch.equal(ours, theirs), f"{name} differs"
        return
    ours, theirs, finite = ours.detach().double(), theirs.detach().double(), theirs.isfinite()
    if not finite.all():
        is_zero = "gradient" in name and not ours[~finite].any()
        assert is_zero or not ours.isfinite().all(), f"{name} hides that it is not finite"
        return
    error, size = (ours - theirs).norm(), theirs.norm()
    assert error <= tolerance * max(size, floor), f"{name} is off by {error:.3g} of {size:.3g}"


def assert_same_gradients(ours, theirs, tolerance):
    """By name. One whose terms cancel has the rounding errors of the others."""
    sizes = [each.double().norm() for each in theirs.values() if each is not None]
    floor = max((size for size in sizes if size.isfinite()), default=0.0) / 2
    for name, expected in theirs.items():
        assert_alike(ours[name], expected, f"the gradient of {name}", tolerance, floor)
