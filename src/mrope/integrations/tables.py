"""Our tables in place of the models' cos and sin, and our ids in the vision tower."""

from typing import Any

import torch
from torch import Tensor

from mrope.integrations.overrides import Override
from mrope.rotary import Rope, Table
from mrope.schemes import Scheme


class TextRotary(Override):
    _mrope: Rope

    def forward(self, x: Tensor, position_ids: Tensor) -> Table:
        ids = position_ids.to(x.device)
        if ids.dim() == 2 or len(ids) == 1:  # Text may come with one row that stands for all three axes.
            ids = ids.expand(3, -1, -1)
        elif len(ids) == 4:  # In transformers 5.17, Cosmos 3 Edge leaves on the row that counts tokens.
            ids = ids[1:]
        return self._mrope.table(ids)


class VisionRotary(Override):
    _mrope: Rope

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Table]:
        """A tuple, because Qwen2.5-VL's tower reorders each item of the result."""
        return (self._mrope.table(position_ids.to(x.device).T),)


class Tower(Override):
    _mrope: Scheme

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("position_ids") is None:
            kwargs["position_ids"] = _patch_ids(self._mrope, args[1] if args[1:] else kwargs.get("grid_thw"))
        return super().forward(*args, **kwargs)  # type: ignore[misc]

    def permute_input_for_window_attn(self, x: Tensor | Table, *args: Any, **kwargs: Any) -> Any:
        permute = super().permute_input_for_window_attn  # type: ignore[misc]
        if isinstance(x, Table):
            return Table(permute(x.values, *args, **kwargs).view_as(x.values), x.angles)
        return permute(x, *args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _patch_ids(scheme: Scheme, grid_thw: object) -> Tensor:
    return scheme.vision_ids(grid_thw).T
