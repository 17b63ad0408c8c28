"""Seeing what a layout does, and checking someone else's implementation of it.

Nothing is imported here, so that `spectrum`, `compare` and `explain` run without NumPy or torch.
"""
