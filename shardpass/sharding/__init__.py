"""From a model, a policy and a mesh to sharded parameters."""
