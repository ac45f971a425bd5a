"""Values other than dense tensors, to and from bytes, without running code from a file."""

from __future__ import annotations

import io
import pickle
import re
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from shardpass.compat import tree_leaves
from shardpass.errors import ShardpassError

# Learning rates and random states are often NumPy's. Arrays of objects stay refused.
_NUMPY: list[Any] = [
    np.ndarray,
    np.dtype,
    np.zeros(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdFD"},
]


def has_dtensor(tree: Any) -> bool:
    return any(isinstance(leaf, DTensor) for leaf in tree_leaves(tree))


class _HoldsDTensor(Exception):
    pass


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Also finds one in an attribute of an object."""
        if isinstance(value, DTensor):
            raise _HoldsDTensor
        return NotImplemented


_PICKLE: Any = SimpleNamespace(__name__="pickle", Pickler=_Pickler, dump=pickle.dump)


def to_bytes(value: Any, name: str) -> bytes:
    """Refuses now what `from_bytes` would refuse when it is too late."""
    stream = io.BytesIO()
    try:
        torch.save(value, stream, pickle_module=_PICKLE)
    except _HoldsDTensor:
        raise ShardpassError(
            f"{name} holds a DTensor where it could not be split anew on loading. Keep shards in "
            "lists, tuples and dicts. To save several sharded models, pass an nn.ModuleDict of "
            "them, and a list of their optimizers."
        ) from None
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ShardpassError(f"{name} cannot be stored: {error}. Use plain data.") from error
    from_bytes(stream.getvalue(), name)
    return stream.getvalue()


def from_bytes(payload: bytes, name: str) -> Any:
    # Leaving the context unregisters all that it was given, even what the user had registered.
    registered = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals([item for item in _NUMPY if item not in registered]):
            return torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise ShardpassError(
            f"{name} holds {found[1] if found else 'an object'}, and loading that could run "
            "code. Use tensors, arrays, numbers, strings, lists, tuples and dicts, as a "
            "state_dict() does, or allow the class with torch.serialization.add_safe_globals."
        ) from error
