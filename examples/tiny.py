"""The real architectures with small random weights, and inputs for them. Only `processor` downloads."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from examples.tiny_configs import (
    MARKERS,
    TILE_SIDE,
    config,
    family_of,
    has_row_ends,
    has_vision_experts,
    is_installed,
    marker_keys,
)
from mrope.schemes import families

VISION_FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")  # Those that `processor` suits.
TEXT_FAMILIES = tuple(families.TEXT_FAMILIES)
MARKER_FAMILIES = ("glm_image", "minicpmv4_7")  # Their inputs have other forms than `sample` makes.
TILE_FAMILIES = tuple(name for name, row in families.FAMILIES.items() if row.tile_tokens)
FAMILIES = TEXT_FAMILIES + tuple(
    name for name in families.FAMILIES if is_installed(name) and name not in TILE_FAMILIES + MARKER_FAMILIES
)
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# That tokenizer's own template knows no images.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BY_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids", "moe_mm_token_type_ids", "labels")
# The text layers and the tower of Qwen3-VL-2B, for `model("qwen3_vl", **QWEN3_VL_2B)`, with few of each.
QWEN3_VL_2B: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "base": 5e6,
    "vision": {"hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "patch_size": 16},
}


class Audio(NamedTuple):
    """A sound of up to 12 tokens, for the Omni models."""

    tokens: int


def model(family: str = "qwen3_vl", *, attention: str | None = None, seed: int = 0, **settings: Any) -> Any:
    """A stock model in eval mode, with SDPA if it can. `settings` are those of `config`."""
    is_text = family in TEXT_FAMILIES
    auto = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    built = randomized(
        lambda: auto.from_config(config(family, **settings), attn_implementation=attention), seed
    )
    with torch.no_grad():  # Greedy decoding must never pick a marker.
        built.lm_head.weight[_count_text_tokens(built.config) :] = 0
    return built


def randomized(build: Callable[[], Any], seed: int = 0) -> Any:
    """At transformers' own initial scale attention is nearly uniform, and wrong positions would go unseen."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        built = build()
        for name, weight in built.named_parameters():
            if name.endswith("bias"):
                weight.normal_(0, 0.1)
            elif weight.dim() == 1:
                weight.normal_(1 if weight.any() else 0, 0.2)  # Some norms add the 1 themselves.
            else:
                weight.normal_(0, 1 if "embed_tokens" in name else weight[0].numel() ** -0.5)
    return built.eval()


def twin(model: Any) -> Any:
    """A second instance on the same weights, so that one can be patched and the two compared."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def sample(model: Any, *parts: int | tuple[int, int, int] | Audio, seed: int = 0) -> dict[str, Tensor]:
    """What a processor would return for one row, on the model's device.

    A number is that many random text tokens. A grid (t, h, w), in patches, is an image if t is 1, or a video.
    A model that takes tiles gets t of them, whatever h and w are.
    """
    settings, random = model.config, torch.Generator().manual_seed(seed)
    tokens: list[tuple[int, int]] = []  # Each with its type.
    items: dict[str, list[Tensor]] = defaultdict(list)
    for part in parts:
        if isinstance(part, int):
            text = torch.randint(1, _count_text_tokens(settings), (part,), generator=random)
            tokens += [(token, 0) for token in text.tolist()]
            continue
        pictures = _tiles if settings.model_type in TILE_FAMILIES else _image_or_video
        more_tokens, values = (_audio if isinstance(part, Audio) else pictures)(settings, part, random)
        tokens += more_tokens
        for key, value in values.items():
            items[key].append(value)

    ids, types = torch.tensor([tokens]).permute(2, 0, 1).contiguous()
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if (
        family_of(settings)
        and not hasattr(settings, "audio_config")
        and settings.model_type not in TILE_FAMILIES
    ):
        inputs["mm_token_type_ids"] = types
    if has_vision_experts(settings.get_text_config()):
        # Markers too go to the experts for vision.
        inputs["moe_mm_token_type_ids"] = (ids >= _count_text_tokens(settings)).long()
    inputs |= {key: torch.cat(values) for key, values in items.items()}
    # SmolVLM takes each row's tiles apart.
    if "pixel_values" in inputs and hasattr(settings, "scale_factor"):
        inputs["pixel_values"] = inputs["pixel_values"][None]
    return {key: value.to(model.device) for key, value in inputs.items()}


def batch(samples: Sequence[dict[str, Tensor]], side: str = "left") -> dict[str, Tensor]:
    """Samples as the rows of one padded batch."""
    joined = {}
    for key in dict.fromkeys(key for one in samples for key in one):
        values = [one[key] for one in samples if key in one]
        if key in BY_TOKEN:
            rows, fill = [value[0] for value in values], -100 if key == "labels" else 0
            joined[key] = torch.nn.utils.rnn.pad_sequence(rows, True, fill, side)
        elif values[0].dim() == 5:
            rows = [one[key][0] if key in one else values[0][0, :0] for one in samples]
            joined[key] = torch.nn.utils.rnn.pad_sequence(rows, True)
        else:
            joined[key] = torch.cat(values)
    return joined


def processor() -> Any:
    """Qwen3-VL's processor around SmolLM2's tokenizer, with the four marker tokens added at its end."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens(list(MARKERS.values()), special_tokens=True)
    patches = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    return transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**patches),
        video_processor=transformers.Qwen3VLVideoProcessor(**patches),
        tokenizer=tokenizer,
    )


def _count_text_tokens(settings: Any) -> int:
    """How many tokens come before the markers."""
    return int(settings.get_text_config().vocab_size) - len(marker_keys(settings))


def _marked(settings: Any, kind: str, placeholders: list[tuple[int, int]]) -> list[tuple[int, int]]:
    name = kind if hasattr(settings, f"{kind}_start_token_id") else "vision"
    start, end = (getattr(settings, f"{name}_{side}_token_id") for side in ("start", "end"))
    return [(start, 0), *placeholders, (end, 0)]


def _image_or_video(
    settings: Any, grid: tuple[int, int, int], random: torch.Generator
) -> tuple[list[Any], Any]:
    family, tower = family_of(settings), settings.vision_config
    frames, height, width = grid
    side = tower.patch_size
    shape = (
        (3 * getattr(tower, "temporal_patch_size", 1) * side**2,)
        if family.tower.flat_patches
        else (3, side, side)
    )
    pixels = torch.randn(frames * height * width, *shape, generator=random)
    area = height // 2 * (width // 2 + has_row_ends(settings))
    image = _marked(settings, "image", [(settings.image_token_id, 1)] * area)
    if frames == 1:
        return image, {"pixel_values": pixels, "image_grid_thw": torch.tensor([grid])}

    values = {"pixel_values_videos": pixels, "video_grid_thw": torch.tensor([grid])}
    if hasattr(settings, "audio_config"):  # Qwen3-Omni doesn't round its times, so they get fractions.
        values["video_second_per_grid"] = torch.tensor([0.75])
    elif family.video_time == "seconds":
        values["second_per_grid_ts"] = torch.tensor([1.0])
    frame = [(settings.video_token_id, 2)] * area
    if family.video_time != "timestamps":
        merged = frames // getattr(tower, "temporal_merge_size", 1)
        return _marked(settings, "video", frame * merged), values
    if hasattr(settings, "video_start_token_id"):  # GLM writes each frame with the tokens of an image.
        frame = _marked(settings, "image", [(settings.image_token_id, 2)] * area)
        return _marked(settings, "video", frame * frames), values
    return _marked(settings, "video", frame) * frames, values


def _tiles(settings: Any, grid: tuple[int, int, int], random: torch.Generator) -> tuple[list[Any], Any]:
    side = 2 * TILE_SIDE * 4  # Each token stands for 2 x 2 patches of 4 x 4 pixels.
    tile = [(settings.image_token_id, 1)] * TILE_SIDE**2
    pixels = torch.randn(grid[0], 3, side, side, generator=random)
    return [(1, 0), *tile, (2, 0)] * grid[0], {"pixel_values": pixels}


def _audio(settings: Any, audio: Audio, random: torch.Generator) -> tuple[list[Any], Any]:
    frames_per_token, longest = 8 if hasattr(settings.audio_config, "downsample_hidden_size") else 4, 96
    return _marked(settings, "audio", [(settings.audio_token_id, 0)] * audio.tokens), {
        "input_features": torch.randn(1, settings.audio_config.num_mel_bins, longest, generator=random),
        "feature_attention_mask": (torch.arange(longest) < audio.tokens * frames_per_token).long()[None],
    }
