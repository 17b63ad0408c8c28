"""What a scheme does: its spectrum, a prompt's positions, one vector's rotation, its speed, and plots.

Nothing is imported here, so that `spectrum`, `compare` and `explain` run without NumPy or torch.
"""
