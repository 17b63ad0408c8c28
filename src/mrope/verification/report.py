"""What `verify` finds."""

from dataclasses import dataclass, field

from mrope.spec import Spec


@dataclass(frozen=True)
class Fault:
    """`cause` is a fixed name for programs, and `message` is for people.

    `steps` is the largest error of a fault in the positions, and None for one in the rotation.
    """

    cause: str
    message: str
    steps: float | None = None


@dataclass
class Report:
    """What was `checked`, and the `faults` found. `found` is what `identify` saw, if it is a rotation.

    `skipped` says what could not be checked, and `warnings` how engines would read the config differently.
    """

    subject: str
    wanted: Spec
    found: Spec | None = None
    checked: list[str] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.faults

    def __bool__(self) -> bool:
        """So that `assert verify(...)` cannot pass by mistake."""
        return self.ok
