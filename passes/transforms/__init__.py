"""The rewrites. `pipeline.py` lists them in order."""
