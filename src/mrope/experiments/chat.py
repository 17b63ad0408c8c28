"""A trained checkpoint with its processor, asked about pictures in its own chat format."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mrope.analysis.footage import Picture
from mrope.analysis.formatting import format_error
from mrope.integrations.hf import video_prompts
from mrope.integrations.hf.loading import from_pretrained
from mrope.integrations.hf.patch import patch
from mrope.integrations.hf.state import thinker_of
from mrope.integrations.hf.tower import digest_tensors
from mrope.schemes import load
from mrope.schemes.families import family_of
from mrope.schemes.releases import require_transformers
from mrope.schemes.sources import open_checkpoint

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def read_dtype(dtype: str | None, device: torch.device) -> str:
    """bfloat16 is slow on most CPUs, so there it must be asked for."""
    if dtype is None:
        return "bfloat16" if device.type == "cuda" and torch.cuda.is_bf16_supported() else "float32"
    if dtype not in list(DTYPES):
        raise ValueError(f"dtype must be {' or '.join(map(repr, DTYPES))}; got {dtype!r:.80}")
    return dtype


def find_checkpoint(source: object) -> str:
    """A hub id or a folder, checked before anything slow begins."""
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"a model must be a hub id or a folder; got {type(source).__name__}")
    path = os.path.expanduser(source)
    checkpoint = open_checkpoint(path)
    if checkpoint.preset or checkpoint.revision or os.path.isfile(path):
        raise ValueError(
            f"a model must be a plain hub id or a checkpoint's folder, with weights; got {path!r}"
        )
    return path


def open_processor(path: str) -> Any:
    try:
        return require_transformers().AutoProcessor.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # A missing or broken file shows as one of many errors.
        raise ValueError(f"cannot load the processor of {path!r} ({format_error(error)})") from error


@dataclass(frozen=True)
class Chat:
    model: Any  # Patched.
    processor: Any

    @classmethod
    def open(cls, path: str, dtype: str, device: torch.device, prune_video: float = 0.0) -> "Chat":
        processor, model = open_processor(path), from_pretrained(path, dtype=DTYPES[dtype])
        if not getattr(processor, "chat_template", None):
            raise ValueError(f"{path!r} must have a chat template; got none")
        patch(model, prune_video=prune_video)
        return cls(thinker_of(model).to(device).eval(), processor)

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    @property
    def takes_images(self) -> bool:
        return family_of(self.model.config.model_type) is not None

    @property
    def takes_video(self) -> bool:
        family = family_of(self.model.config.model_type)
        return family is not None and family.video

    def encode(
        self, question: str, image: Picture | None = None, frames: Sequence[Picture] = ()
    ) -> dict[str, Any]:
        """The model's inputs up to where its answer begins. Each of `frames` lasts a second.

        A model without video gets the frames as images.
        """
        images = [] if image is None else [image]
        options: dict[str, Any] = {}
        if frames and self.takes_video:
            times, pictures = zip(*self.timed_pictures(frames), strict=True)
            options = video_prompts.video_arguments(pictures, times, len(frames))
        elif images := images or list(frames):
            options = {"images": [images], **self._without_enlarging(images)}
        parts = [{"type": "image"}] * len(images) + [{"type": "video"}] * ("videos" in options)
        content = [*parts, {"type": "text", "text": question}] if self.takes_images else question
        inputs = video_prompts.encode_chat(self.processor, content, **options)
        return {key: x.to(self.model.device) for key, x in inputs.items()}

    def digest(self) -> str:
        """It changes with the weights and with the scheme, and not with the scheme's file format."""
        scheme = load(self.model.config)
        rotation = repr([spec and spec.to_dict() for spec in (scheme.text, scheme.vision)] + [scheme.layout])
        numbers = torch.tensor(list(rotation.encode()))
        return digest_tensors([numbers, *self.model.state_dict().values()])

    def tokenize(self, text: str) -> Tensor:
        ids: Tensor = self.tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
        return ids.to(self.model.device)

    def end_of_pictures(self, input_ids: Tensor) -> int:
        """How many tokens come before the text that follows the last picture and its closing marker."""
        rule = load(self.model.config).rule
        tokens = [] if rule is None else rule.picture_token_ids
        places = torch.isin(input_ids[0], input_ids.new_tensor(tokens)).nonzero()
        return int(places[-1]) + 2 if len(places) else 0

    def timed_pictures(self, frames: Sequence[Picture], first: int = 0) -> list[tuple[float, Picture]]:
        """A tower that takes pictures in pairs would blend two into one, so each is then shown twice."""
        rate = video_prompts.pictures_per_frame(self.processor)
        return [(second + n / rate, frame) for second, frame in enumerate(frames, first) for n in range(rate)]

    def _without_enlarging(self, images: Sequence[Picture]) -> dict[str, Any]:
        """SmolVLM's processor would blow any picture up to 17 tiles."""
        processor = self.processor.image_processor
        if not getattr(processor, "do_image_splitting", False):
            return {}
        longest = max(max(image.size) for image in images)
        return {"size": {"longest_edge": min(longest, processor.size["longest_edge"])}}


def append_text(inputs: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
    """`inputs` with more text tokens, `[1, count]`, at their end."""
    more = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    more |= {key: torch.zeros_like(tokens) for key in inputs if key.endswith("token_type_ids")}
    return inputs | {key: torch.cat([inputs[key], more[key]], dim=1) for key in more}
