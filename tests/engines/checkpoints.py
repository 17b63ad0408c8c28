"""Small random checkpoints that vLLM can run, and prompts in its form and in that of transformers."""

from typing import NamedTuple

import numpy as np
import transformers
from safetensors.torch import load_file, save_file
from transformers.video_utils import VideoMetadata

import mrope
from examples import tiny

SCHEMES = {
    "stock": lambda stock: stock,
    "interleaved": lambda stock: stock.variant("interleaved"),
    "chunked-yarn": lambda stock: stock.variant("chunked").scaled(mrope.YaRN(4, 64)),
    "mrope-i": lambda stock: stock.variant("mrope-i"),
    "videorope": lambda stock: stock.variant("videorope"),
    "hope": lambda stock: stock.variant("hope"),
    "mhrope": lambda stock: stock.variant("mhrope", kv_heads=4),
    "circlerope": lambda stock: stock.variant("circlerope"),
}
IMAGE, VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
_PATCHES = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}


def save(family, scheme, folder):
    processor = _processor(family)
    vision = {"patch_size": 16} | ({"window_size": 64} if family == "qwen2_5_vl" else {})
    # vLLM's CPU attention has no kernel for heads of under 32 channels.
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
    model = tiny.model(family, vocab_size=len(processor.tokenizer), vision=vision, **sizes)
    if family.startswith("qwen3"):
        model.config.text_config.rope_parameters["mrope_interleaved"] = True
    if family.endswith("moe"):
        model.config.text_config.norm_topk_prob = True  # Published configs have it, and vLLM reads it.
    mrope.patch(model, SCHEMES[scheme](mrope.load(model.config))).save_pretrained(folder)
    processor.save_pretrained(folder)
    if family.endswith("moe"):
        _transpose_experts(f"{folder}/model.safetensors")
    return str(folder)


def _transpose_experts(file):
    """As the published checkpoints have them. transformers reads either way, and vLLM only this one."""
    weights = {key: (x.mT if ".experts." in key else x).contiguous() for key, x in load_file(file).items()}
    save_file({key: x.clone() for key, x in weights.items()}, file, {"format": "pt"})


def _processor(family):
    sizes = {"size": {"shortest_edge": 32**2, "longest_edge": 1024**2}, **_PATCHES}
    sizes |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}  # vLLM normalizes videos as it does images.
    kind, videos = {
        "qwen2_vl": (transformers.Qwen2VLProcessor, transformers.Qwen2VLVideoProcessor),
        "qwen2_5_vl": (transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor),
    }.get(family, (transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor))
    images = transformers.Qwen2VLImageProcessor(**sizes)
    return kind(images, tiny.processor().tokenizer, videos(**sizes), chat_template=tiny.CHAT_TEMPLATE)


class Prompt(NamedTuple):
    text: str
    images: tuple = ()
    videos: tuple = ()  # Each is its frames and their rate.

    def for_vllm(self):
        videos = [
            (frames, _metadata(frames, fps) | {"do_sample_frames": False}) for frames, fps in self.videos
        ]
        media = {"image": list(self.images), "video": videos}
        return {"prompt": self.text, "multi_modal_data": {kind: each for kind, each in media.items() if each}}

    def for_transformers(self, processor):
        media = {"images": list(self.images)} if self.images else {}
        if self.videos:
            media |= {
                "videos": [frames for frames, _ in self.videos],
                "video_metadata": [VideoMetadata(**_metadata(*video)) for video in self.videos],
                "do_sample_frames": False,
            }
        return processor(text=[self.text], return_tensors="pt", **media)


def pixels(*shape):
    return np.random.default_rng(shape).integers(256, size=(*shape, 3), dtype=np.uint8)


def _metadata(frames, fps):
    count = len(frames)
    return {"fps": fps, "total_num_frames": count, "duration": count / fps, "frames_indices": [*range(count)]}


# Frames, rows and columns all differ, and the videos have two rates. The last two prompts share a prefix.
_MIXED = f"First {VIDEO}, then {IMAGE} and {VIDEO}." + " Look at each of them closely." * 12
_MEDIA = (pixels(160, 96),), ((pixels(12, 128, 160), 1.2), (pixels(8, 96, 64), 0.75))
PROMPTS = [
    Prompt("A prompt of text alone"),
    Prompt(f"{IMAGE} What is this?", (pixels(224, 352),)),
    Prompt(f"{_MIXED} What happens?", *_MEDIA),
    Prompt(f"{_MIXED} Which is the longest of them?", *_MEDIA),
]
