"""What `verify` finds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    """`cause` is a fixed name for programs, and `message` is for people."""

    cause: str
    message: str
