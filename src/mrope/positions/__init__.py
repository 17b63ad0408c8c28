"""Where each token is.

Nothing is imported here, so that reading a config can use `rule` without loading NumPy or torch.
"""
