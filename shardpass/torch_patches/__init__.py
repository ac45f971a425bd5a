"""Every process-wide change to PyTorch. Each module gives its reason."""
