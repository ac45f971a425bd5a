"""What a Python process runs first under `shardpass exec`."""
