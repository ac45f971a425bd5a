"""A sharded model at work: its entry points, and its place in autograd."""
