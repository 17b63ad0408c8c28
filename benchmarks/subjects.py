"""The models on which deduplication is measured, each with its prompts."""

import argparse
from functools import cached_property
from typing import Any

import tokenizers
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutputWithPooling

import mrope
from examples import common, tiny
from examples.tiny_configs import MARKERS

Sample = dict[str, Any]
FRAME_TOKENS = 64


class Qwen:
    """Qwen3-VL-2B's widths with random weights. The vocabulary is bytes, so the layers are what is timed."""

    trainer_settings: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        with options.device:
            self.stock = self.build().to(options.device, getattr(torch, options.dtype))
        self.ours = mrope.patch(tiny.twin(self.stock))

    def build(self) -> Any:
        # The real tower has 24 blocks for 28 layers. With few layers its mergers weigh as much as a block.
        depth = min(max(self.options.layers - 1, 1), 24)
        tower = {"depth": depth, "deepstack_visual_indexes": [5, 11, 17] if depth == 24 else [0]}
        shape = tiny.QWEN3_VL_2B | {"vision": tiny.QWEN3_VL_2B["vision"] | tower}
        vocabulary = len(self.processor.tokenizer)
        return tiny.model("qwen3_vl", num_hidden_layers=self.options.layers, vocab_size=vocabulary, **shape)

    @cached_property
    def processor(self) -> Any:
        """It downloads nothing, as a machine with a GPU often can't."""
        bytes_ = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        words = ["<|pad|>", *sorted(bytes_.alphabet())]
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, []))
        backend.pre_tokenizer, backend.decoder = bytes_, tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(["<|im_start|>", "<|im_end|>", *MARKERS.values()])
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, pad_token="<|pad|>", eos_token="<|im_end|>"
        )
        patches = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
        images = transformers.Qwen2VLImageProcessor(**patches, max_pixels=1024**2)
        videos = transformers.Qwen3VLVideoProcessor(**patches)
        return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=tiny.CHAT_TEMPLATE)

    def image_side(self, tokens: int) -> int:
        """In pixels, for an image of about so many tokens."""
        return 32 * round(tokens**0.5)

    def prompt(self, frames: int, seed: int = 0) -> Sample:
        """A few words, and a video or, for one frame, an image."""
        return tiny.sample(self.stock, 16, *[(frames, 16, 16)] * bool(frames), seed=seed)

    def followed_by_text(self, prompt: Sample, tokens: int, seed: int) -> Sample:
        text = torch.randint(20, 250, (1, tokens), generator=torch.Generator().manual_seed(seed)).to(
            self.options.device
        )
        more = {"input_ids": text, "attention_mask": torch.ones_like(text), "mm_token_type_ids": 0 * text}
        return prompt | {key: torch.cat([prompt[key], more[key]], dim=1) for key in more if key in prompt}

    def batch(self, samples: list[Sample]) -> Sample:
        return tiny.batch(samples, "right")


class Narrow(Qwen):
    """A model so narrow that a mask of tokens by tokens would outweigh all else."""

    def build(self) -> Any:
        return tiny.model(
            "qwen3_vl",
            hidden_size=128,
            intermediate_size=384,
            num_attention_heads=2,
            num_key_value_heads=1,
            vocab_size=256,
        )


class SmolVLM(Qwen):
    """Trained, with its tower frozen. Outside TRL, all contenders get features that are made before."""

    NAME = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    # Checkpointing would make the frozen tower run a backward pass.
    trainer_settings = {"gradient_checkpointing": False}  # noqa: RUF012

    def build(self) -> Any:
        model = transformers.AutoModelForImageTextToText.from_pretrained(self.NAME)
        model.model.vision_model.requires_grad_(False)
        return model

    @cached_property
    def processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.NAME)

    def image_side(self, tokens: int) -> int:
        side = 512 * round((tokens / FRAME_TOKENS) ** 0.5)
        self.processor.image_processor.size = type(self.processor.image_processor.size)(longest_edge=side)
        return side

    @cached_property
    @torch.no_grad()
    def features(self) -> torch.Tensor:
        """Those of the sample photo, each way up."""
        photos = [common.read_image().rotate(degrees) for degrees in (0, 90, 180, 270)]
        pixels = self.processor.image_processor([photos], do_image_splitting=False, return_tensors="pt")[
            "pixel_values"
        ]
        features = self.stock.model.get_image_features(pixels.to(self.options.device)).pooler_output
        return torch.cat(list(features)).view(len(photos), FRAME_TOKENS, -1)

    def prompt(self, frames: int, seed: int = 0) -> Sample:
        frame = (
            "<fake_token_around_image><global-img>" + "<image>" * FRAME_TOKENS + "<fake_token_around_image>"
        )
        ids = self.processor.tokenizer(
            f"<|im_start|>User: {seed}. Watch this.{frame * frames}", return_tensors="pt"
        )
        features = self.features[(torch.arange(frames) + seed) % len(self.features)].flatten(0, 1)
        return {key: ids[key].to(self.options.device) for key in ("input_ids", "attention_mask")} | {
            "features": features
        }

    def batch(self, samples: list[Sample]) -> Sample:
        batch = super().batch(samples)
        if len(batch.pop("features")):
            features = BaseModelOutputWithPooling(pooler_output=[sample["features"] for sample in samples])
            batch["mm_encoder_outputs"] = {"image": features}
        return batch


SUBJECTS = {"qwen": Qwen, "smolvlm": SmolVLM, "narrow": Narrow}
