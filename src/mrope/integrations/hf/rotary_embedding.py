"""The base path: our exact cos and sin in place of the model's, for the model's own attention."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mrope.integrations.hf.overrides import Override, transformers_own
from mrope.integrations.hf.state import TowerSettings
from mrope.rotary import Rope, Table
from mrope.rotary.internals import version_of
from mrope.schemes import Scheme
from mrope.spec import Spec

# A model that was cast to bfloat16 has rounded its frequencies by up to half of this.
_FREQUENCY_TOLERANCE = 2**-7


@dataclass(frozen=True)
class Rotary:
    """How one rotary module hands out a spec's angles."""

    rope: Rope
    stays_float32: bool  # The stock module does not round to the model's dtype.
    table_only: bool  # The model's own attention could not apply this spec, so ours must.

    def embeddings(self, ids: Tensor, like: Tensor) -> tuple[Any, Any]:
        table = self.rope.table(ids).to(like.device)
        if self.table_only:
            return table, table
        if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
            return self._cos_and_sin(table, like.dtype)
        with torch.inference_mode(False):  # Or the tensors would not count the writes to them.
            return self._cos_and_sin(table, like.dtype)

    def _cos_and_sin(self, table: Table, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        values = table.values if self.stays_float32 else table.values.to(dtype)
        join = _side_by_side if self.rope.spec.pairing == "adjacent" else _twice
        cos, sin = (join(half) for half in values.unbind(-2))
        return _tag(cos, table, True), _tag(sin, table, False)


def _twice(x: Tensor) -> Tensor:
    return torch.cat([x, x], dim=-1)


def _side_by_side(x: Tensor) -> Tensor:
    return torch.stack([x, x], dim=-1).flatten(-2)


def _tag(x: Tensor, table: Table, is_cos: bool) -> Tensor:
    """The tag stays on this very tensor: whatever a hook slices, casts or moves comes without it."""
    x._mrope_table = table, is_cos, version_of(x)  # type: ignore[attr-defined]
    return x


def table_behind(position_embeddings: Any) -> Table | None:
    """The fp32 table that `(cos, sin)` were made from, or None if someone has changed them since."""
    cos, sin = position_embeddings
    if isinstance(cos, Table):
        return cos
    table = _untouched_table(cos, True)
    return None if table is None or _untouched_table(sin, False) is None else table


def _untouched_table(x: Any, is_cos: bool) -> Table | None:
    tag = getattr(x, "_mrope_table", None)
    if tag is None or tag[1] != is_cos:
        return None
    table, _, version = tag
    return table if torch.compiler.is_compiling() or version is None or version == version_of(x) else None


def fits_stock_attention(spec: Spec, stock: Spec) -> bool:
    return not spec.head_axes and (spec.pairing, spec.rotary_dim) == (stock.pairing, stock.rotary_dim)


def run_stock(module: Any, spec: Spec, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Ids of one step along each axis in turn, and the stock module's sines for them."""
    forward = type(module).forward
    if transformers_own(forward) is not forward:
        raise ValueError(
            f"{type(module).__name__}.forward must be transformers' own, since ours takes its place"
        )
    ids = torch.eye(len(spec.axes_read), dtype=torch.long, device=next(module.buffers()).device)
    given = {"t": ids, "hw": ids.T, "thw": ids[:, None]}[spec.axes_read]
    layer_types = list(module.rope_type)[:1] if isinstance(getattr(module, "rope_type", None), dict) else []
    # Past the instance, whose hooks are not meant for this call.
    _, sin = forward(module, ids.new_zeros(1, 1, 1, dtype=dtype), given, *layer_types)
    return ids, sin.reshape(len(ids), -1)


def matches_spec(module: Any, spec: Spec) -> bool:
    """Whether a stock rotary module gives the angles of `spec`, as far as that can be told."""
    if next(module.buffers()).is_meta:
        return True
    ids, found = run_stock(module, spec, torch.float32)
    rotary = Rotary(Rope(spec), stays_float32=True, table_only=False)
    _, expected = rotary.embeddings(ids.cpu(), torch.empty(0, device="cpu"))
    # float16 keeps a small frequency only to 2^-25.
    return found.shape == expected.shape and torch.allclose(found.cpu(), expected, _FREQUENCY_TOLERANCE, 1e-7)


class TextRotary(Override):
    _mrope: Rotary

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> tuple[Any, Any]:
        ids = position_ids
        if ids.dim() == 2 or len(ids) == 1:  # Text may come with one row that stands for all three axes.
            ids = ids.expand(3, -1, -1)
        elif len(ids) == 4:  # In transformers 5.17, Cosmos 3 Edge leaves on the row that counts tokens.
            ids = ids[1:]
        return self._mrope.embeddings(ids, x)


def as_counts(position_ids: Tensor) -> Tensor:
    """`[batch, seq]` ids for a decoder that knows one axis. They carry the three on to its rotary module.

    Its masks take any jump in the ids for the start of a packed sample, so these count the tokens.
    """
    if position_ids.dim() == 2:
        return position_ids
    if len(position_ids) == 4:
        counts = position_ids[0].to(torch.long, copy=True)
    else:
        counts = torch.arange(position_ids.shape[2], device=position_ids.device)[None]
    counts._mrope_ids = position_ids[-3:]  # type: ignore[attr-defined]
    return counts


class CountedRotary(Override):
    """It takes the ids from `as_counts` before a hook can move the counts to a device, and so lose them."""

    def __call__(self, x: Tensor, position_ids: Tensor) -> Any:
        return super().__call__(x, getattr(position_ids, "_mrope_ids", position_ids))  # type: ignore[misc]


class VisionRotary(Override):
    _mrope: Rotary

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Any, Any]:
        return self._mrope.embeddings(position_ids.to(x.device).T, x)


class Tower(Override):
    _mrope: TowerSettings
    optional = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("positions", None)  # Those of the text, which transformers hands to the tower as well.
        kwargs.pop("output_router_logits", None)  # It has no router, yet would add that key to its output.
        if kwargs.get("position_ids") is None:
            kwargs["position_ids"] = _patch_ids(
                self._mrope.scheme, args[1] if args[1:] else kwargs.get("grid_thw")
            )
        return super().forward(*args, **kwargs)  # type: ignore[misc]


class WindowedTower(Override):
    """Qwen2.5-VL's tower reorders cos and sin into its windows, and the table must follow."""

    def permute_input_for_window_attn(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        permute = super().permute_input_for_window_attn  # type: ignore[misc]
        table = x if isinstance(x, Table) else _untouched_table(x, True) or _untouched_table(x, False)
        if table is None:
            return permute(x, *args, **kwargs)
        table = Table(permute(table.values, *args, **kwargs).view_as(table.values), table.angles)
        return table if isinstance(x, Table) else _tag(permute(x, *args, **kwargs), table, x._mrope_table[1])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _patch_ids(scheme: Scheme, grid_thw: object) -> Tensor:
    return scheme.vision_ids(grid_thw).T
