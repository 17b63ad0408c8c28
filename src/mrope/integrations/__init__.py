"""mrope inside transformers: the patch, its checkpoints, the packing collator and the streaming cache."""

from mrope.integrations.loading import from_pretrained

__all__ = ["from_pretrained"]
