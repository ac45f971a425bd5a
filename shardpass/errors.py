"""The library's errors, and how their messages name a unit."""

import logging

log = logging.getLogger("shardpass")


class ShardpassError(RuntimeError):
    """The base of every error that shardpass raises."""


class VerificationError(ShardpassError):
    """A pass left a graph that would read freed weights, leak a buffer or lose a gradient."""


def unit_label(name: str) -> str:
    return name or "(root)"
