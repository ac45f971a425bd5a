from shardpass.errors import ShardpassError, VerificationError

__all__ = ["ShardpassError", "VerificationError"]
