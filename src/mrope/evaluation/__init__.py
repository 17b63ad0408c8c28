"""`evaluate`: how well trained checkpoints find what is planted in ever longer videos."""

from mrope.schemes.releases import require_transformers

require_transformers()
