"""`convert`: moving a trained checkpoint to another scheme, by distilling it from its former self."""
