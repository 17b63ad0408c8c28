"""`Scheme`, and the JSON that it is saved as."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Self

from mrope.positions.layout import Layout
from mrope.positions.rule import Rule
from mrope.schemes.files import FilePath, resolve_target, write_atomically
from mrope.schemes.formats import Format, json_fields
from mrope.schemes.variants import variant
from mrope.spec import Scaling, Spec
from mrope.spec.numbers import check_keys
from mrope.spec.origin import find_origin, rescale
from mrope.spec.scaling import Origin

if TYPE_CHECKING:
    from torch import Tensor

    from mrope.positions.result import Positions


def _add_kinds_of_image(saved: dict[str, Any]) -> dict[str, Any]:
    added = {"tile_side": None, "row_ends": False, "image_markers": None, "canvas_markers": None}
    return {**saved, "rule": saved["rule"] and {**saved["rule"], **added}}


# A new field of Spec, Rule, Layout or a scaling needs a new version, and a migration that adds it.
FORMAT = Format("mrope-scheme", 3, {1: lambda saved: {**saved, "origin": None}, 2: _add_kinds_of_image})
_PARTS: dict[str, Any] = {"text": Spec, "vision": Spec, "rule": Rule, "layout": Layout}
_FLAT = Layout.flat()


@dataclass(frozen=True)
class Scheme:
    """A model's rotation for text, for its vision tower, and its rule for placing images and video.

    A `layout` moves the tokens of images and video from where the model itself would put them.
    """

    text: Spec
    vision: Spec | None = None
    rule: Rule | None = None
    layout: Layout | None = None

    def __post_init__(self) -> None:
        for name, kind in _PARTS.items():
            part = getattr(self, name)
            if not isinstance(part, kind) and (part is not None or name == "text"):
                raise ValueError(f"{name} must be a {kind.__name__}; got {part!r}")
        if self.layout is not None and self._require_rule("a layout").canvas_markers:
            raise ValueError(
                f"layout must be None for a model that lays slices on a canvas; got {self.layout}"
            )

    @property
    def tile_side(self) -> int | None:
        return None if self.rule is None else self.rule.tile_side

    @property
    def axes(self) -> int:
        """How many ids a token has: 1 if all tokens count like text, as in a stock SmolVLM, or else 3."""
        has_grids = self.rule is not None and not self.tile_side
        return 3 if has_grids or self.layout or self.text.axes_read != "t" else 1

    def positions(
        self,
        batch: Mapping[str, Any],
        start: object = None,
        cu_seqlens: object = None,
        *,
        truncated: bool = False,
    ) -> "Positions":
        """Where each token of a processor's `batch` is, on the device of its `input_ids`.

        `start` is the first position, for all samples or for each. `cu_seqlens` bounds the samples of a
        packed row, and defaults to the batch's `cu_seq_lens_q`. `truncated` lets a sample end inside an image
        or a video.
        """
        from mrope.positions.batch import batch_positions  # It loads torch, and reading a config must not.

        layout = _FLAT if self.rule and self.axes == 1 else self.layout
        return batch_positions(batch, self.rule, layout, self.axes, start, cu_seqlens, truncated)

    def vision_ids(self, grid_thw: object) -> "Tensor":
        """The vision tower's (h, w) ids, int64 `[2, patches]`, in the processor's order of patches."""
        from mrope.positions.grids import vision_ids

        return vision_ids(grid_thw, self._require_rule("vision_ids"))

    def replace(self, **parts: Any) -> Self:
        """This scheme with another `text`, `vision`, `rule` or `layout`."""
        if unknown := parts.keys() - _PARTS:
            raise ValueError(f"a scheme's parts are {', '.join(_PARTS)}; got {min(unknown)}")
        return replace(self, **parts)

    def variant(self, name: str, **settings: Any) -> Self:
        """This model under a variant. Its frequencies and tower stay.

        "interleaved" and "chunked" reassign the frequencies to the axes, and take `sections`. A
        published variant, such as "videorope", also sets the `Layout`, to which its `settings` go. "mhrope"
        needs the model's `kv_heads`.
        """
        if self.text.axes_read == "t":
            self._require_rule("a variant")
        text, layout = variant(name, self.text, self.layout, settings)
        return replace(self, text=text, layout=layout)

    def scaled(self, scaling: Scaling | None) -> Self:
        """This scheme with its text rotation under `scaling`, in place of any that it has."""
        return replace(self, text=rescale(self.text, scaling))

    def differences(self, other: "Scheme") -> list[str]:
        """What changes from this scheme to `other`, in words. Empty if nothing does."""
        if not isinstance(other, Scheme):
            raise ValueError(f"other must be a Scheme; got {type(other).__name__}")
        lines = []
        for name in _PARTS:
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours != theirs:
                lines += [f"{name}: {line}" for line in _differences(name, ours, theirs)]
        return lines

    def to_dict(self) -> dict[str, Any]:
        """What `save` writes: lists, strings and numbers alone."""
        found = find_origin(self.text)
        body = {**json_fields(self), "origin": found[0].to_dict() if found else None}
        return FORMAT.stamp(json.loads(json.dumps(body, default=json_fields)))

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Undo `to_dict`. No key has a default, so that no later default can change what was saved."""
        parts = FORMAT.upgrade(saved)
        if "origin" not in parts:
            raise ValueError(f"a saved scheme must have the key 'origin'; got {list(parts)}")
        origin = parts.pop("origin")
        check_keys("a saved scheme", parts, cls)
        for name, kind in _PARTS.items():
            if parts[name] is not None:
                check_keys(name, parts[name], kind)
                parts[name] = Spec.from_dict(parts[name]) if kind is Spec else kind(**parts[name])
        scheme = cls(**parts)
        if origin is None:
            return scheme
        return replace(scheme, text=replace(scheme.text, origin=Origin.from_dict(origin)))

    def save(self, path: FilePath) -> None:
        """Write JSON that `load` reads back. The file appears whole or not at all."""
        write_atomically(resolve_target(path), (json.dumps(self.to_dict(), indent=2) + "\n").encode())

    def _require_rule(self, purpose: str) -> Rule:
        if self.rule is None:
            raise ValueError(
                f"{purpose} needs the scheme of a model that takes images; got one for text alone"
            )
        return self.rule


def _differences(name: str, ours: Any, theirs: Any) -> list[str]:
    if name == "layout":
        before, after = (layout or "the model's own layout" for layout in (ours, theirs))
        return [f"images and video follow {after}, not {before}"]
    if ours is None or theirs is None:
        return ["there is none, where there was one" if ours else "there is one, where there was none"]
    if isinstance(ours, Spec):
        return ours.differences(theirs)
    values = ((each.name, getattr(ours, each.name), getattr(theirs, each.name)) for each in fields(Rule))
    return [f"{key} is {after!r}, not {before!r}" for key, before, after in values if before != after]
