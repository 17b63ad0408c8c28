"""`Layout`: the position rules that papers propose in place of a model's own."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

from mrope.spec.numbers import check_float, check_list

Design = Literal["grid", "reset", "diagonal", "scaled", "circle", "flat", "v2pe"]
_SETTINGS: dict[str, tuple[str, ...]] = {
    "grid": ("time_step",),
    "reset": ("time_step",),
    "diagonal": ("time_step",),
    "scaled": ("scales", "time_step"),
    "circle": ("radius", "alpha", "time_step"),
    "flat": (),
    "v2pe": ("step", "span"),
}
_RANGE = 2**20


@dataclass(frozen=True, repr=False)
class Layout:
    """Where the tokens of an image or a video go, given the cursor s. Text is not affected.

    With a `time_step`, frame k is at time `k * time_step`, unrounded. With None, frames keep their own times.
    """

    design: Design
    _: KW_ONLY
    time_step: float | None = None
    scales: tuple[float, ...] | None = None
    radius: float | None = None
    alpha: float | None = None
    step: float | None = None
    span: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.design, str) or self.design not in _SETTINGS:
            raise ValueError(f"design must be one of {', '.join(_SETTINGS)}; got {self.design!r}")
        given = self._settings()
        self._check_known(given)
        if self.design == "v2pe" and len(given) != 1:
            raise ValueError(f"the v2pe layout needs one of step and span; got {given or 'neither'}")
        for name in ("time_step", "step", "span"):
            if name in given:
                vars(self)[name] = _check_distance(name, given[name])
        if self.design == "scaled":
            scales = check_list("scales", self.scales, 3, 3)
            vars(self).update(scales=tuple(_check_distance("each of scales", scale) for scale in scales))
        if self.design == "circle":
            if not 0 <= (alpha := check_float("alpha", self.alpha)) <= 1:
                raise ValueError(f"alpha must be from 0 to 1; got {self.alpha!r}")
            vars(self).update(radius=_check_distance("radius", self.radius), alpha=alpha)

    @property
    def fractional(self) -> bool:
        """Whether it can put tokens between whole positions. Its ids are then float64."""
        steps = (self.time_step or 1, *(self.scales or ()))
        return self.design in ("circle", "v2pe") or any(step % 1 for step in steps)

    @property
    def keeps_time(self) -> bool:
        """Whether frames stay at their own times."""
        return self.time_step is None and "time_step" in _SETTINGS[self.design]

    def replace(self, **settings: Any) -> Self:
        """This layout with other settings."""
        self._check_known(settings)
        cleared: dict[str, Any] = {"step": None, "span": None} if settings else {}  # Only one may be set.
        return replace(self, **cleared | settings)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self._settings().items())
        return f"Layout.{self.design}({settings})"

    @classmethod
    def grid(cls, *, time_step: float | None = None) -> Self:
        """s + (time, row, column), as in the models themselves."""
        return cls("grid", time_step=time_step)

    @classmethod
    def reset(cls, *, time_step: float | None = None) -> Self:
        """(s + time, row, column): rows and columns count from 0 wherever the item stands."""
        return cls("reset", time_step=time_step)

    @classmethod
    def diagonal(cls, *, time_step: float | None = None) -> Self:
        """Each frame is centred on s + time in all three axes, and text resumes after the last time."""
        return cls("diagonal", time_step=time_step)

    @classmethod
    def scaled(cls, scales: tuple[float, float, float], *, time_step: float | None = None) -> Self:
        """s + `scales` * (time, row, column)."""
        return cls("scaled", scales=scales, time_step=time_step)

    @classmethod
    def circle(cls, *, radius: float = 10, alpha: float = 0.5, time_step: float | None = None) -> Self:
        """Each frame is a ring around the text's line, so that a text token is equally far from all of it.

        A token's angle is `alpha` parts its bearing from the frame's centre, and the rest its raster index.
        """
        return cls("circle", radius=radius, alpha=alpha, time_step=time_step)

    @classmethod
    def flat(cls) -> Self:
        """Every token counts like text."""
        return cls("flat")

    @classmethod
    def v2pe(cls, *, step: float | None = None, span: float | None = None) -> Self:
        """Like `flat`, but each token advances by `step`, or all the tokens of an item together by `span`."""
        return cls("v2pe", step=step, span=span)

    def _check_known(self, names: Iterable[str]) -> None:
        known = _SETTINGS[self.design]
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"the {self.design} layout takes the settings {list(known)}; got {unknown[0]}")

    def _settings(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "design" and value is not None}


def check_layout(layout: object) -> None:
    if layout is not None and not isinstance(layout, Layout):
        raise ValueError(f"layout must be None or a Layout, such as Layout.reset(); got {layout!r}")


def _check_distance(name: str, value: object) -> float:
    number = check_float(name, value)
    if not 1 / _RANGE <= number <= _RANGE:
        raise ValueError(f"{name} must be from 1/{_RANGE} to {_RANGE}; got {value!r}")
    return number if number % 1 else int(number)  # Whole steps keep the ids whole.
