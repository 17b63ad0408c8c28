"""A cache for video without end: the prompt and the latest frames."""

from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mrope.integrations.hf import position_cache
from mrope.integrations.hf.state import patch_of
from mrope.positions.arrays import device_for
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
        patch = patch_of(model)
        if patch is None or patch.scheme.rule is None:
            raise ValueError(
                f"model must be one that takes images, after mrope.patch(model); got {type(model).__name__}"
            )
        decoder: Any = next(module for module in model.modules() if hasattr(module, "embed_tokens"))
        super().__init__(config=decoder.config)
        if any(self.is_sliding) or any(self.is_linear):
            kind = (
                "a sliding window" if any(self.is_sliding) else "recurrent layers, which can't forget a frame"
            )
            raise ValueError(f"model must use full attention in every layer; got {kind}")
        scheme = patch.scheme
        if scheme.text.stretch:
            raise ValueError("model must have fixed frequencies; got a scaling that depends on length")
        if scheme.layout and scheme.layout.design == "reset":
            raise ValueError(
                f"model must have a layout that moves all three axes along the stream; got {scheme.layout}"
            )
        self.frames = check_int("frames", frames, 1, MAX_TOKENS)
        self._rope, self._digest = Rope(scheme.text), patch.digest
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

    def check_input(self, digest: str, rows: int, mask: Tensor | None) -> None:
        """Refuse a batch or padding, since a mask could not follow the evictions, and another scheme."""
        if digest != self._digest:
            raise ValueError("a StreamingCache needs the scheme that it was made for; make a new one")
        if rows != 1:
            raise ValueError(f"a StreamingCache holds one stream; got a batch of {rows} rows")
        if mask is not None and not mask.all():
            raise ValueError("attention_mask must be all ones with a StreamingCache; got padding")

    def check_new(self, tokens: Tensor) -> None:
        """Refuse a prompt for `generate` that holds the stream's prompt and frames again."""
        held = position_cache.read(self, self._digest)
        if held is None or tokens.dim() != 2 or tokens.shape[1] <= held.input_ids.shape[1]:
            return
        ids = held.input_ids[0]
        starts = [start for start in self._frame_starts if start < len(ids)]
        if starts == [0]:  # One frame and no prompt prove nothing: the next may have the same tokens.
            return
        prompt, frames = map(_known_start, ids.tensor_split(starts[:1] or [len(ids)]))
        given = _known_start(tokens[0])
        if prompt + frames and given.startswith(prompt) and frames in given:
            raise ValueError("a StreamingCache takes only new tokens; got the conversation that it holds")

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
        tokens = position_cache.read(self, self._digest)
        assert tokens is not None
        prompt_end, gap_end = (_next_after(tokens, length) for length in (begin, end))
        if not self._prompt_keys:
            self._prompt_keys = [layer.keys[:, :, :begin].clone() for layer in layers]
            self._prompt_end = prompt_end
        offset = torch.full(
            (3, 1, begin), gap_end - self._prompt_end, dtype=tokens.next.dtype, device=tokens.next.device
        )
        for layer, keys in zip(layers, self._prompt_keys, strict=True):
            moved = self._rope.shift(
                keys, offset.to(device_for(keys.device, offset.dtype == torch.float64)), heads_first=True
            )
            layer.keys = torch.cat([moved, layer.keys[:, :, end:]], dim=2)
            layer.values = torch.cat([layer.values[:, :, :begin], layer.values[:, :, end:]], dim=2)
        prompt = tokens.map(lambda field: field[:, :begin])
        prompt = prompt._replace(next=prompt.next + (gap_end - prompt_end))
        position_cache.write(self, prompt.followed_by(tokens.map(lambda field: field[:, end:])), self._digest)
        self._frame_starts = deque(start - (end - begin) for start in self._frame_starts if start >= end)


def _known_start(input_ids: Tensor) -> bytes:
    """The ids up to the first that is not recorded, such as a generated one. Bytes are quick to search."""
    return input_ids[(input_ids != position_cache.UNKNOWN_ID).cumprod(0) == 1].long().cpu().numpy().tobytes()


def _next_after(tokens: position_cache.Tokens, length: int) -> float:
    if not length:
        return 0
    position_cache.check_known(tokens.known[:, length - 1])
    return tokens.next[0, length - 1].item()
