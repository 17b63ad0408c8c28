"""The real architectures with small random weights, and inputs for them. Only `processor` downloads."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

TEXT_FAMILIES = ("llama", "qwen2", "qwen3")
VISION_FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
FAMILIES = TEXT_FAMILIES + VISION_FAMILIES
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}

_TEXT = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_TOWER = {"depth": 2, "num_heads": 2, "hidden_size": 48, "patch_size": 4}
# The text layers and the tower of Qwen3-VL-2B, for `model("qwen3_vl", **QWEN3_VL_2B)`, with few of each.
QWEN3_VL_2B: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "base": 5e6,
    "vision": {"hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "patch_size": 16},
}


def config(family: str, base: float = 100.0, vision: dict[str, Any] | None = None, **text: Any) -> Any:
    """`text` and `vision` replace settings of the decoder and the tower. The last four tokens are markers.

    The base is low, so that every pair turns visibly within a few positions.
    """
    text = {**_TEXT, **text}
    width = text["hidden_size"]
    head_dim = width // text["num_attention_heads"]
    rope = {"rope_type": "default", "rope_theta": base, **text.pop("rope_parameters", {})}
    if family.startswith("qwen3"):
        text.setdefault("head_dim", head_dim)
    if family in TEXT_FAMILIES:
        return transformers.AutoConfig.for_model(family, **text, rope_parameters=rope)

    pairs = head_dim // 2
    spatial = pairs * 5 // 16 if family == "qwen3_vl" else pairs * 3 // 8
    rope["mrope_section"] = [pairs - 2 * spatial, spatial, spatial]
    tower = {
        "qwen2_vl": {"embed_dim": 48, "hidden_size": width, "mlp_ratio": 2},
        "qwen2_5_vl": {"window_size": 16, "fullatt_block_indexes": [1], "tokens_per_second": 2},
        "qwen3_vl": {"num_position_embeddings": 64, "deepstack_visual_indexes": [0]},
    }[family]
    if family != "qwen2_vl":
        tower |= {"intermediate_size": 64, "out_hidden_size": width}
    return transformers.AutoConfig.for_model(
        family,
        text_config={**text, "rope_parameters": rope},
        vision_config={**_TOWER, **tower, **(vision or {})},
        **{name: text["vocab_size"] - len(MARKERS) + index for index, name in enumerate(MARKERS)},
    )


def model(family: str = "qwen3_vl", *, attention: str = "sdpa", seed: int = 0, **settings: Any) -> Any:
    """A stock model in eval mode. `settings` are those of `config`.

    At transformers' own initial scale attention is nearly uniform, and wrong positions would go unseen.
    """
    is_text = family in TEXT_FAMILIES
    auto = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        built = auto.from_config(config(family, **settings), attn_implementation=attention)
        for name, weight in built.named_parameters():
            if name.endswith("bias"):
                weight.normal_(0, 0.1)
            elif weight.dim() == 1:
                weight.normal_(1, 0.2)
            else:
                weight.normal_(0, 1 if "embed_tokens" in name else weight[0].numel() ** -0.5)
        built.lm_head.weight[-len(MARKERS) :] = 0  # So that greedy decoding never picks a marker.
    return built.eval()


def twin(model: Any) -> Any:
    """A second instance on the same weights, so that one can be patched and the two compared."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def sample(model: Any, *parts: int | tuple[int, int, int], seed: int = 0) -> dict[str, Tensor]:
    """What a processor would return for one row, on the model's device.

    A number is that many random text tokens. A grid (t, h, w), in patches, is an image if t is 1, or a video.
    """
    settings, random = model.config, torch.Generator().manual_seed(seed)
    words = settings.get_text_config().vocab_size - len(MARKERS)
    tokens: list[int] = []
    grids: dict[str, list[tuple[int, int, int]]] = {"image": [], "video": []}
    for part in parts:
        if isinstance(part, int):
            tokens += torch.randint(1, words, (part,), generator=random).tolist()
            continue
        frames, height, width = part
        kind = "image" if frames == 1 else "video"
        grids[kind].append(part)
        runs = frames if settings.model_type == "qwen3_vl" else 1  # It marks each frame on its own.
        placeholders = [getattr(settings, f"{kind}_token_id")] * (frames * height * width // 4 // runs)
        tokens += [settings.vision_start_token_id, *placeholders, settings.vision_end_token_id] * runs

    ids = torch.tensor([tokens])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if settings.model_type in VISION_FAMILIES:
        inputs["mm_token_type_ids"] = (ids == settings.image_token_id) + 2 * (ids == settings.video_token_id)
    for kind, key in (("image", "pixel_values"), ("video", "pixel_values_videos")):
        if grids[kind]:
            inputs[f"{kind}_grid_thw"] = grid = torch.tensor(grids[kind])
            values = 3 * settings.vision_config.temporal_patch_size * settings.vision_config.patch_size**2
            inputs[key] = torch.randn(int(grid.prod(1).sum()), values, generator=random)
    if grids["video"] and settings.model_type == "qwen2_5_vl":
        inputs["second_per_grid_ts"] = torch.ones(len(grids["video"]))
    return {key: value.to(model.device) for key, value in inputs.items()}


def batch(samples: Sequence[dict[str, Tensor]], side: str = "left") -> dict[str, Tensor]:
    """Samples as the rows of one padded batch."""
    joined = {}
    for key in dict.fromkeys(key for one in samples for key in one):
        values = [one[key] for one in samples if key in one]
        if key in ("input_ids", "attention_mask", "mm_token_type_ids", "labels"):
            rows, fill = [value[0] for value in values], -100 if key == "labels" else 0
            joined[key] = torch.nn.utils.rnn.pad_sequence(rows, True, fill, side)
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
