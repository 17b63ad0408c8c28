"""mrope inside other libraries."""

from mrope.integrations.hf import trainers
from mrope.integrations.hf.loading import from_pretrained

__all__ = ["from_pretrained"]

# Here and not in `patch`, so that a model that is unpickled in another process is looked after too.
trainers.install()
