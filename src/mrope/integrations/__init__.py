"""mrope inside transformers: the patch, the packing collator and the streaming cache."""
