"""A cache for video without end: the prompt and the latest frames."""

from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mrope.integrations import ledger
from mrope.positions.limits import MAX_TOKENS
from mrope.rotary import Rope
from mrope.schemes.releases import require_transformers
from mrope.spec.numbers import check_int

if TYPE_CHECKING:
    from transformers import DynamicCache
else:
    DynamicCache = object  # Without transformers, the class can be named but not made.
    with suppress(ImportError):
        from transformers import DynamicCache


class StreamingCache(DynamicCache):
    """The cache of one stream on a patched model. It holds the prompt and the latest `frames` frames.

    Call `start_frame` before each frame. What the model was fed before the first call is the prompt.
    Give the model, or `generate`, only tokens that the cache has not seen.
    """

    def __init__(self, model: nn.Module, frames: int) -> None:
        require_transformers()
        from mrope.integrations.conversation import Multimodal

        modules = model.modules() if isinstance(model, nn.Module) else ()
        found: Any = next((module for module in modules if isinstance(module, Multimodal)), None)
        if found is None:
            raise ValueError(
                f"model must be one that takes images, after mrope.patch(model); got {type(model).__name__}"
            )
        super().__init__(config=found.config)
        if any(self.is_sliding) or any(self.is_linear):
            kind = (
                "a sliding window" if any(self.is_sliding) else "recurrent layers, which can't forget a frame"
            )
            raise ValueError(f"model must use full attention in every layer; got {kind}")
        scheme = found._mrope.scheme
        if scheme.text.stretch:
            raise ValueError("model must have fixed frequencies; got a scaling that depends on length")
        if scheme.layout and scheme.layout.design == "reset":
            raise ValueError(
                f"model must have a layout that moves all three axes along the stream; got {scheme.layout}"
            )
        self.frames = check_int("frames", frames, 1, MAX_TOKENS)
        self._rope = Rope(scheme.text)
        self._frame_starts: deque[int] = deque()
        self._prompt_keys: list[Tensor] = []
        self._prompt_end = 0.0  # The first free position after the prompt, before it was ever moved.

    def start_frame(self) -> None:
        """Make what the model is fed next a new frame, and evict the oldest if the window is full."""
        length = self.get_seq_length()
        if self._frame_starts and self._frame_starts[-1] == length:
            return
        self._frame_starts.append(length)
        if len(self._frame_starts) > self.frames:
            self._evict_oldest()

    def check_input(self, rows: int, mask: Tensor | None) -> None:
        """Refuse a batch or padding: a mask could not follow the evictions."""
        if rows != 1:
            raise ValueError(f"a StreamingCache holds one stream; got a batch of {rows} rows")
        if mask is not None and not mask.all():
            raise ValueError("attention_mask must be all ones with a StreamingCache; got padding")

    def crop(self, tokens_to_remove: int) -> None:
        """Forget the last `-tokens_to_remove` tokens, all of which must belong to the latest frame."""
        room = self.get_seq_length() - (self._frame_starts[-1] if self._frame_starts else 0)
        super().crop(check_int("tokens_to_remove", tokens_to_remove, -room, 0))

    def reset(self) -> None:
        """Forget the prompt and all frames."""
        self.layers = [type(layer)() for layer in self.layers]
        self._frame_starts.clear()
        self._prompt_keys = []

    @torch.no_grad()
    def _evict_oldest(self) -> None:
        """Scores are relative, so the gap closes when the prompt moves up to the oldest frame that is left.

        The frames' keys are never touched, and the prompt's always move from their first copy: no rounding
        error builds up.
        """
        layers: list[Any] = self.layers
        begin, end = self._frame_starts[0], self._frame_starts[1]
        reach = ledger.read(self, self.get_seq_length(), rows=1)
        if not self._prompt_keys:
            self._prompt_keys = [layer.keys[:, :, :begin].clone() for layer in layers]
            self._prompt_end = reach[0, begin].item()
        offset = (reach[0, end] - self._prompt_end).expand(3, 1, begin)
        for layer, keys in zip(layers, self._prompt_keys, strict=True):
            moved = self._rope.shift(keys, offset.to(keys.device), heads_first=True)
            layer.keys = torch.cat([moved, layer.keys[:, :, end:]], dim=2)
            layer.values = torch.cat([layer.values[:, :, :begin], layer.values[:, :, end:]], dim=2)
        ledger.store(self, torch.cat([reach[:, :begin], reach[:, end:]], dim=1))
        self._frame_starts = deque(start - (end - begin) for start in self._frame_starts if start >= end)
