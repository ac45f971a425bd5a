"""The error for an adapter whose framework is not installed."""

from __future__ import annotations

from importlib.util import find_spec

from shardpass.errors import ShardpassError


class MissingExtra(ShardpassError, ImportError):
    """Also an `ImportError`, which is what code that probes for optional packages catches."""


def require(extra: str, *packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise MissingExtra(
                f"shardpass.integrations.{extra} needs the package {package!r}. Install it with: "
                f"pip install 'shardpass[{extra}]'"
            )
