"""Context parallelism: the ranks of a group have the same batch, and each computes its share."""
