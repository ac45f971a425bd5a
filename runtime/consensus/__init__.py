"""How ranks connect, and agree on each collective before it starts."""
