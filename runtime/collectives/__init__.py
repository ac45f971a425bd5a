"""One gather or reduce of a unit, from shards to whole weights and back."""
