"""A small config for any family, from its row in `mrope.schemes.families` and its transformers classes."""

from itertools import cycle, islice
from typing import Any

import transformers
from packaging.version import Version

from mrope.schemes import families
from mrope.schemes.families import FAMILIES, TEXT_FAMILIES, THINKERS, Decoder, Family

Settings = dict[str, Any]

MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TILE_SIDE = 3
_ROTARY_DIM = 16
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
    "tie_word_embeddings": False,
}
# Of the tables below, a config gets the keys that its class has.
_DECODER_PARTS = {
    "num_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 16,  # With few heads, many blocks would tie at a score of 0.
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,  # Tokens. Most prompts are longer, so attention is really sparse.
    "indexer_compress_ratio": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": _ROTARY_DIM,
    "v_head_dim": 16,
    "hc_mult": 2,
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 16,
}
_TOWER = {
    "hidden_size": 48,
    "embed_dim": 48,
    "intermediate_size": 64,
    "mlp_ratio": 2,
    "patch_size": 4,
    "image_size": 32,
    "max_image_size": 32,
    "num_patches": 64,
    "num_position_embeddings": 64,
    "window_size": 16,
    "fullatt_block_indexes": [1],
    "deepstack_visual_indexes": [0],
    "tokens_per_second": 2,
}
_AUDIO = {
    "num_mel_bins": 8,
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "d_model": 16,
    "downsample_hidden_size": 4,
    "output_dim": _TEXT["hidden_size"],
}
_TOP = {"position_id_per_seconds": 3, "projector_hidden_size": 32, "image_seq_length": TILE_SIDE**2}


def config(family: str, base: float = 100.0, vision: Settings | None = None, **text: Any) -> Any:
    """`text` and `vision` replace settings of the decoder and the tower. An Omni model is its thinker.

    The base is low, so that every pair rotates visibly within a few positions.
    """
    model_type = f"{family}_thinker" if f"{family}_thinker" in THINKERS else family
    stock = transformers.AutoConfig.for_model(model_type)
    if family in TEXT_FAMILIES:
        return type(stock)(**_text_settings(TEXT_FAMILIES[family], stock, base, text))

    text = _text_settings(FAMILIES[family].decoder, stock.text_config, base, text)
    settings = _known_to(stock, _TOP)
    if hasattr(stock, "audio_config"):
        settings["audio_config"] = _known_to(stock.audio_config, _AUDIO)
    if FAMILIES[family].tile_tokens:
        text["model_type"] = stock.text_config.model_type
        vision = {"image_size": 2 * TILE_SIDE * _TOWER["patch_size"], **(vision or {})}
    markers = marker_keys(stock)
    return type(stock)(
        text_config=text,
        vision_config=_tower_settings(stock.vision_config, text["hidden_size"]) | (vision or {}),
        tie_word_embeddings=False,
        **settings,
        **{key: index for index, key in enumerate(markers, text["vocab_size"] - len(markers))},
    )


def is_installed(model_type: str) -> bool:
    """Whether transformers has the type as we know it. In 5.17, Cohere Compass has another rotation."""
    is_old = Version(transformers.__version__) < Version("5.27")
    return model_type in transformers.CONFIG_MAPPING and not (is_old and model_type == "cohere_compass")


def family_of(config: Any) -> Family | None:
    """None for a model of text alone."""
    return families.family_of(config.model_type)


def marker_keys(config: Any) -> list[str]:
    """The config's keys for the tokens that mark media. They are the last of a small vocabulary."""
    if hasattr(config, "audio_config"):
        return ["audio_start_token_id", "audio_end_token_id", "audio_token_id", *MARKERS]
    if (family := family_of(config)) and family.tile_tokens:
        return ["image_token_id"]
    if hasattr(config, "image_start_token_id"):
        return [f"{kind}{end}_token_id" for end in ("_start", "_end", "") for kind in ("image", "video")]
    return list(MARKERS)


def has_row_ends(config: Any) -> bool:
    return bool(config.model_type == "hy_v4_vl")


def has_vision_experts(text_config: Any) -> bool:
    """Whether text and vision have experts of their own, each with their own width."""
    return isinstance(getattr(text_config, "moe_intermediate_size", None), list)


def rotary_share(decoder: Decoder) -> float:
    """The share of a head that the family's default sections were made for."""
    defaults = decoder.defaults
    if not decoder.partial or "partial_rotary_factor" in defaults:
        return defaults.get("partial_rotary_factor", 1)
    head_dim = defaults.get("head_dim") or defaults["hidden_size"] // defaults["num_attention_heads"]
    return 2 * sum(defaults["mrope_section"]) / head_dim


def _known_to(stock: Any, settings: Settings) -> Settings:
    return {
        stock.attribute_map.get(key, key): value for key, value in settings.items() if hasattr(stock, key)
    }


def _text_settings(decoder: Decoder, stock: Any, base: float, given: Settings) -> Settings:
    text = _TEXT | _known_to(stock, _DECODER_PARTS)
    if has_vision_experts(stock):
        text["moe_intermediate_size"] = [32, 16]
    if "linear_key_head_dim" in text:
        text["layer_types"] = ["linear_attention", "full_attention"]
        text["rms_norm_eps"] = 1e-3  # Its random outputs are near 0, and their norm would magnify rounding.

    rope: Settings = {"rope_type": "default", "rope_theta": base}
    if (share := rotary_share(decoder)) != 1:
        rope["partial_rotary_factor"] = share
        if "head_dim" in decoder.defaults:
            text["head_dim"] = int(_ROTARY_DIM / share)
        else:
            for key in ("num_attention_heads", "num_key_value_heads"):
                text[key] = int(text[key] * share)
    rope |= given.get("rope_parameters", {})
    text |= given | {"rope_parameters": rope}
    text.setdefault("head_dim", text["hidden_size"] // text["num_attention_heads"])

    if decoder.allocation != "plain":
        pairs = int(text["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2
        side = int(pairs * (5 / 16 if decoder.allocation == "interleaved" else 3 / 8))
        time = pairs - 2 * side
        sections = [side, side, time] if decoder.allocation == "space_first" else [time, side, side]
        rope.setdefault("mrope_section", sections)
    if decoder.by_layer_type and "layer_types" not in text:  # One layer rotates, and one does not.
        types = list(islice(cycle(["sliding_attention", "full_attention"]), text["num_hidden_layers"]))
        text |= {"layer_types": types, "rope_parameters": dict.fromkeys(types) | {types[0]: rope}}
    elif decoder.by_layer_type:
        text["rope_parameters"] = {name: dict(rope) for name in text["layer_types"]}
    return text


def _tower_settings(stock: Any, text_width: int) -> Settings:
    depth, heads = (
        ("depth", "num_heads") if hasattr(stock, "depth") else ("num_hidden_layers", "num_attention_heads")
    )
    # Where embed_dim is the tower's own width, hidden_size is that of its output.
    output = "hidden_size" if hasattr(stock, "embed_dim") else "out_hidden_size"
    return _known_to(stock, _TOWER | {depth: 2, heads: 2, output: text_width})
