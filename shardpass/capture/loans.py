"""Real memory for stand-ins, while eager code hands a weight to a kernel by its address.

A loan is a copy of the unsharded weight, since the next read of another unit may free the gathered
one. It ends with the code that asked for it, so autograd still saves only the stand-in.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardpass.errors import ShardpassError
from shardpass.torch_patches.digests import checksum

from . import compat


@dataclass(eq=False)
class Loan:
    name: str
    memory: Tensor
    #: It ends with this `lending` block or run of an autograd node, or once `module` has returned.
    span: Any
    module: Any
    digest: Any
    #: The stand-ins that point into it, by identity.
    borrowers: dict[int, Any] = field(default_factory=dict)

    def follow(self, unsharded: Tensor) -> None:
        """An operator has written to the weight."""
        self.digest = checksum(self.memory.copy_(unsharded))

    def check_unchanged(self) -> None:
        compat.assert_on_device(
            torch.as_tensor(checksum(self.memory) == self.digest, device=self.memory.device),
            f"A kernel wrote to {self.name!r} through its address, which would not reach the "
            "shards. Give the kernel the weight's clone(), and copy_ that back.",
        )


#: By the `Source` of the stand-ins.
LOANS: dict[Any, Loan] = {}
_blocks: list[object] = []


@contextmanager
def lending() -> Iterator[None]:
    """The loans that begin within this block end with it, at the latest."""
    _blocks.append(block := object())
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith(compat.NO_ADDRESS):
            raise
        raise ShardpassError(
            "Native code asked for the address of a tensor without memory. A sharded weight has "
            "memory only in an autograd.Function or a torch.library operator that takes it, or "
            "after its data_ptr(). Give other code the weight's clone()."
        ) from error
    finally:
        _blocks.pop()
        if LOANS:
            _end(lambda loan: loan.span is block or not (_blocks or loan.span))


def is_lending() -> bool:
    """Whether a model's code may be running. In backward, that is a checkpoint's recompute."""
    return bool(_blocks or compat.current_autograd_node())


def loan_for(source: Any, read: Callable[[], Tensor]) -> Loan:
    # Nothing tells when a module returns, so its loans end when another one is asked for.
    running = _running_modules()
    _end(lambda loan: loan.module is not None and all(loan.module is not m for m in running))
    if source not in LOANS:
        memory, span, module = read().clone(), None, None
        if _blocks:
            span, module = _blocks[-1], next(iter(running), None)
        elif node := compat.current_autograd_node():
            span = object()
            node.register_hook(lambda *_: _end(lambda loan: loan.span is span))
        LOANS[source] = Loan(source.shard.name, memory, span, module, checksum(memory))
    return LOANS[source]


@torch.compiler.disable
def _end(is_over: Callable[[Loan], bool]) -> None:
    ended = [LOANS.pop(source) for source, loan in list(LOANS.items()) if is_over(loan)]
    for loan in ended:
        for stand_in in loan.borrowers.values():
            stand_in.give_back()
    for loan in ended:
        loan.check_unchanged()


def _running_modules() -> list[Any]:
    """The innermost first."""
    frame, found = inspect.currentframe(), []
    while frame:
        if frame.f_code.co_name == "_call_impl":
            found.append(frame.f_locals.get("self"))
        frame = frame.f_back
    return found
