"""`convert`: moving a trained checkpoint to another scheme, by distilling it from its former self."""

from mrope.schemes.releases import require_transformers

require_transformers()
