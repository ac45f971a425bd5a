"""One gather or reduce of a unit, from shards to unsharded weights and back."""
