"""A cache for video without end: the prompt and the latest frames."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mrope.integrations.hf import position_cache, pruned_cache, watching
from mrope.integrations.hf.inputs import by_axis
from mrope.integrations.hf.overrides import Override, outermost
from mrope.integrations.hf.state import find_decoder, patch_of, thinker_of
from mrope.integrations.hf.video_tokens import StreamHistory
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

    `watch` feeds it a video, and `ask` asks about it. To feed it yourself, call `start_frame` before each
    frame, and give the model, or `generate`, only tokens that the cache has not seen. What the model was fed
    before the first frame is the prompt.
    """

    def __init__(self, model: nn.Module, frames: int) -> None:
        require_transformers()
        patch = patch_of(model)
        if patch is None or patch.scheme.rule is None:
            raise ValueError(
                f"model must be one that takes images, after mrope.patch(model); got {type(model).__name__}"
            )
        _, decoder = find_decoder(outermost(model, Override)[0])
        super().__init__(config=decoder.config)
        if any(self.is_sliding):
            raise ValueError("model must use full attention in every layer; got a sliding window")
        if any(self.is_linear):
            raise ValueError(
                "model must use full attention in every layer; "
                "got recurrent layers, which can't forget a frame"
            )
        scheme = patch.scheme
        if patch.scheme.rule.reads_markers or hasattr(decoder.config, "kv_lora_rank"):
            raise ValueError(
                f"model must take its positions from mrope and cache whole keys; got a {patch.model_type}"
            )
        if scheme.text.stretch:
            raise ValueError("model must have fixed frequencies; got a scaling that depends on length")
        if scheme.layout and scheme.layout.design == "reset":
            raise ValueError(
                f"model must have a layout that moves all three axes along the stream; got {scheme.layout}"
            )
        self.frames = check_int("frames", frames, 1, MAX_TOKENS)
        self._rope, self._digest = Rope(scheme.text), patch.digest
        self._forget_frames()

    @property
    def has_frames(self) -> bool:
        return bool(self._frame_starts)

    def watch(
        self, model: Any, processor: Any, video: Any, *, fps: float = 2, longest_side: int = 512
    ) -> Iterator[float]:
        """Feed a video frame by frame, and yield the time in seconds after each.

        `video` is a file, read at `fps` and shrunk to `longest_side`, or pairs of (seconds, picture).
        """
        patch = patch_of(model)
        self.check_input(patch.digest if patch else "", 1, None)
        assert patch is not None
        scheme = patch.scheme
        if getattr(processor, "video_processor", None) is None:
            raise ValueError(f"processor must be one that takes video; got {type(processor).__name__}")
        if scheme.layout and scheme.rule and not scheme.rule.places_frames_alone:
            raise ValueError(
                f"watch needs this model's own layout to place frames in time; got {scheme.layout}"
            )
        if self.has_frames and self.watched is None:
            raise ValueError("watch needs a cache without frames that were fed by hand; reset it first")
        pairs = watching.read_pictures(video, fps, longest_side)
        return watching.watch(self, thinker_of(model), processor, scheme, pairs)

    def ask(self, model: Any, processor: Any, question: str, **options: Any) -> str:
        """Answer a question about the window, and forget both again. `options` are those of `generate`."""
        return watching.ask(self, thinker_of(model), processor, question, options)

    def start_frame(self) -> None:
        """Make what the model is fed next a new frame, and evict the oldest if the window is full."""
        if self._frame_steps:
            raise ValueError("this stream's frames are placed in time, so only watch can add to them")
        self._begin_frame()

    def start_frame_at(self, step: float) -> float:
        """Begin a frame of one long video at this t, and return how far it is from the oldest frame."""
        if self._frame_starts and self._frame_starts[-1] == self.get_seq_length():
            self._frame_steps.pop()
        self._frame_steps.append(step)
        self._begin_frame()
        return step - self._frame_steps[0]

    def in_stream_time(self, position_ids: Tensor) -> Tensor:
        """Callers count t from the oldest frame in the window, and the keys from the stream's first."""
        if not self._frame_steps or not self._frame_steps[0]:
            return position_ids
        t, h, w = by_axis(position_ids).expand(3, -1, -1)
        return torch.stack([t + self._frame_steps[0], h, w])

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
        most = self.get_seq_length() - (self._frame_starts[-1] if self._frame_starts else 0)
        super().crop(check_int("tokens_to_remove", tokens_to_remove, -most, 0))

    def reset(self) -> None:
        """Forget the prompt and all frames."""
        self.layers = [pruned_cache.stock_class(layer)() for layer in self.layers]
        self._forget_frames()

    def _forget_frames(self) -> None:
        self.watched: watching.Watched | None = None
        self.history = StreamHistory(self.frames)
        self._frame_starts: deque[int] = deque()
        self._frame_steps: deque[float] = deque()  # Each frame's t, if they make one long video.
        self._prompt_keys: list[Tensor] = []
        self._prompt_end = 0.0  # The first free position after the prompt, before it was ever moved.

    def _begin_frame(self) -> None:
        length = self.get_seq_length()
        if self._frame_starts and self._frame_starts[-1] == length:
            return
        self._frame_starts.append(length)
        if len(self._frame_starts) > self.frames:
            self._evict_oldest()

    @torch.no_grad()
    def _evict_oldest(self) -> None:
        """Scores are relative, so the gap closes when the prompt moves up to the oldest frame that is left.

        The frames' keys are never touched, and the prompt's always move from their first copy: no rounding
        error builds up.
        """
        begin, end = self._frame_starts[0], self._frame_starts[1]
        tokens = position_cache.read(self, self._digest)
        assert tokens is not None
        prompt = tokens.map(lambda field: field[:, :begin])
        if self._frame_steps:
            self._frame_steps.popleft()
            offsets = [self._frame_steps[0], 0, 0]
            # Where text would go on has changed. The frame that follows tells it.
            frames = tokens._replace(known=torch.zeros_like(tokens.known))
        else:
            prompt_end, gap_end = (_next_after(tokens, length) for length in (begin, end))
            if not self._prompt_keys:
                self._prompt_end = prompt_end
            offsets = [gap_end - self._prompt_end] * 3
            prompt, frames = prompt._replace(next=prompt.next + (gap_end - prompt_end)), tokens
        self._remove_keys(begin, end, tokens.next.new_tensor(offsets))
        position_cache.write(self, prompt.followed_by(frames.map(lambda field: field[:, end:])), self._digest)
        self._frame_starts = deque(start - (end - begin) for start in self._frame_starts if start >= end)

    def _remove_keys(self, begin: int, end: int, offsets: Tensor) -> None:
        """Take these tokens out, and move those before them by `offsets` from where they first were."""
        layers: list[Any] = self.layers
        if kept := pruned_cache.kept_in(self):
            columns, length = kept.up_to(self.get_seq_length())[0], self.get_seq_length() - (end - begin)
            before, after = columns[columns < begin], columns[columns >= end] - (end - begin)
            pruned_cache.write(self, torch.cat([before, after])[None], length)
            begin, end = len(before), len(columns) - len(after)
        if not self._prompt_keys:
            self._prompt_keys = [layer.keys[:, :, :begin].clone() for layer in layers]
        offsets = offsets[:, None, None].expand(3, 1, begin)
        for layer, keys in zip(layers, self._prompt_keys, strict=True):
            moved = self._rope.shift(
                keys, offsets.to(device_for(keys.device, offsets.dtype == torch.float64)), heads_first=True
            )
            layer.keys = torch.cat([moved, layer.keys[:, :, end:]], dim=2)
            layer.values = torch.cat([layer.values[:, :, :begin], layer.values[:, :, end:]], dim=2)


def _known_start(input_ids: Tensor) -> bytes:
    """The ids up to the first that is not recorded, such as a generated one. Bytes are quick to search."""
    return input_ids[(input_ids != position_cache.UNKNOWN_ID).cumprod(0) == 1].long().cpu().numpy().tobytes()


def _next_after(tokens: position_cache.Tokens, length: int) -> float:
    if not length:
        return 0
    position_cache.check_known(tokens.known[:, length - 1])
    return tokens.next[0, length - 1].item()
