"""Models whose outer code does not hand the decoder what our entrance reads."""

from typing import Any

from mrope.integrations.hf import head, position_cache
from mrope.integrations.hf.inputs import cache_in
from mrope.integrations.hf.overrides import Override, by_name
from mrope.integrations.hf.state import Patch


class KeepsGrids(Override):
    """ColQwen2 drops the grids before its inner model could place the images, so they are placed here."""

    _mrope: Patch

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = by_name(self, args, kwargs)
        if inputs.get("position_ids") is None and inputs.get("image_grid_thw") is not None:
            if position_cache.length_of(cache_in(inputs)):
                raise ValueError("this model needs position_ids for images after cached tokens; got none")
            inputs["position_ids"] = self._mrope.scheme.positions(inputs).ids
        return super().forward(**inputs)  # type: ignore[misc]


class StockGeneration(Override):
    """For a model whose own code places its tokens. The decoder only learns that `generate` is running."""

    optional = True

    @head.generating()
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return super().generate(*args, **kwargs)  # type: ignore[misc]
