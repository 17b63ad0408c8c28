"""The rotation of queries and keys."""

from mrope.rotary.rope import QKNorm, Rope, Table

__all__ = ["QKNorm", "Rope", "Table"]
