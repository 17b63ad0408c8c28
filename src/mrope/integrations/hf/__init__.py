"""The patch of transformers models. docs/architecture.md says how its files work together."""
