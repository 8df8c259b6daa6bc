"""Quicker ways to the same outputs and gradients. None changes a model's state dict. docs/training.md lists them."""
