"""Where shardpass changes what PyTorch does: its own tensor class, and the process-wide patches."""
