"""One row of data for each model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from mrope.positions.limits import MAX_POSITION
from mrope.positions.rule import PatchOrder, VideoTime, canvas_merge_size
from mrope.schemes.keys import Config, read_count, read_head_dim, read_section
from mrope.spec import Pairing
from mrope.spec.numbers import check_int


@dataclass(frozen=True)
class Decoder:
    """What a language model's class fixes, and what it assumes for keys that a config lacks."""

    defaults: Config
    allocation: Literal["plain", "chunked", "interleaved", "space_first"] = "plain"
    pairing: Pairing = "half"
    partial: bool = False  # It can rotate a part of each head, and reads partial_rotary_factor.
    scalable: bool = True
    qk_norm: bool = False
    gated: bool = False  # Each head of q lies beside a gate, and the gain of the QK norm is 1 + weight.
    by_layer_type: bool = False  # Each type of layer has its own rotary settings, or null for no rotation.
    # Latent attention rotates a slice of each head. The spec is that slice's, whose width is under this key.
    slice_key: str | None = None

    def assuming(self, **defaults: object) -> "Decoder":
        return replace(self, defaults={**self.defaults, **defaults})


@dataclass(frozen=True)
class Tower:
    """What a vision tower's class fixes, and what it assumes for keys that a config lacks."""

    defaults: Config
    width_key: str = "hidden_size"
    patch_order: PatchOrder = "blocks"
    rotates: bool = True
    flat_patches: bool = True  # It takes each patch as one row of numbers, not as [3, side, side].


@dataclass(frozen=True)
class Family:
    """A model that takes images. `defaults` holds the keys beside text_config and vision_config."""

    decoder: Decoder
    tower: Tower
    video_time: VideoTime
    defaults: Config
    video: bool = True  # Its model class takes video as well.
    fractional: bool = False
    may_be_flat: bool = False  # Without a text_config, its keys are read from the top level.
    borrows: tuple[str, ...] = ()  # The sections whose own model_type picks their class.
    old_names: Mapping[str, str] = field(default_factory=dict)
    # The model_types that its makers' own code uses, each with a function that gives transformers' spelling.
    other_types: Mapping[str, Callable[[Config], Config]] = field(default_factory=dict)
    # Between frames come two markers and "<12.5 seconds>", with a token for each character of the number.
    stamps_in_seconds: bool = False
    frame_pixels: tuple[int, int] | None = None  # The range that its processor forces on a video's frames.
    # For a 1D language model that gets pictures as square tiles: a tile's tokens, from the two configs.
    tile_tokens: Callable[[Config, Config], int] | None = None
    # The fields of `Rule` that only this family sets, from its config.
    rule_fields: Callable[[Config], Config] = lambda config: {}

    @property
    def has_audio(self) -> bool:
        return "audio_token_id" in self.defaults


class Wrapper(NamedTuple):
    """A model that adds a head, or a tower whose tokens count like text, to another that rotates."""

    key: str  # Of the other model's config.
    default_type: str
    drops_grids: bool = False  # It merges the images itself, and the other model never sees their grids.


def _sizes(hidden_size: int, heads: int, length: int, base: float, **more: object) -> Config:
    sizes = {"hidden_size": hidden_size, "num_attention_heads": heads, "max_position_embeddings": length}
    return {**sizes, "rope_theta": base, **more}


def _tower(width: int, heads: int = 16, width_key: str = "hidden_size", **more: object) -> Tower:
    return Tower({width_key: width, "num_heads": heads, "spatial_merge_size": 2, **more}, width_key)


def _tokens(image: int, video: int, **more: int) -> Config:
    return {"image_token_id": image, "video_token_id": video, **more}


def _glm_tokens(image: int, video_start: int) -> Config:
    return _tokens(image, image + 1, video_start_token_id=video_start, video_end_token_id=video_start + 1)


_QWEN2_VL = Decoder(_sizes(8192, 64, 32_768, 1e6, mrope_section=(16, 24, 24)), "chunked")
_QWEN3_VL = Decoder(
    _sizes(4096, 32, 128_000, 5e5, head_dim=128, mrope_section=(24, 20, 20)), "interleaved", qk_norm=True
)
_QWEN4 = Decoder(
    _sizes(2048, 16, 32_768, 1e4, head_dim=256, mrope_section=(11, 11, 10)),
    "interleaved",
    partial=True,
    qk_norm=True,
    gated=True,
)
_QWEN3_5 = _QWEN4.assuming(partial_rotary_factor=0.25)
_GLM = Decoder(_sizes(4096, 32, 32_768, 1e4, mrope_section=(8, 12, 12)), "chunked", "adjacent", partial=True)
_GLM46V = Family(
    _GLM,
    _tower(1536, 12),
    "timestamps",
    _glm_tokens(151_343, 151_361),
    borrows=("text_config", "vision_config"),
)
_CANVAS_KEYS = ("image_start_id", "image_end_id", "slice_start_id", "slice_end_id", "newline_id")
_QWEN_TOKENS = _tokens(151_655, 151_656)
_QWEN3_5_TOKENS = _tokens(248_056, 248_057)
_OMNI = {**_QWEN_TOKENS, "audio_token_id": 151_646, "position_id_per_seconds": 25}


def _like_qwen3_vl(decoder: Decoder, tokens: Config = _QWEN3_5_TOKENS) -> Family:
    return Family(decoder, _tower(1152), "timestamps", tokens, stamps_in_seconds=True)


def _shuffled_patches(config: Config, vision: Config) -> int:
    patches = read_count(vision, "image_size") // read_count(vision, "patch_size")
    return patches**2 // read_count(config, "scale_factor") ** 2


def _tiled(decoder: str, tile_tokens: Callable[[Config, Config], int], **defaults: int) -> Family:
    tower = Tower({"image_size": 224, "patch_size": 32}, rotates=False)
    return Family(
        TEXT_FAMILIES[decoder],
        tower,
        "timestamps",
        defaults,
        borrows=("text_config",),
        tile_tokens=tile_tokens,
    )


def _canvas_fields(config: Config) -> Config:
    markers = [check_int(key, config[key], 0, MAX_POSITION) for key in _CANVAS_KEYS]
    return {"merge_size": canvas_merge_size(config["downsample_mode"]), "canvas_markers": markers}


def _from_baidu(config: Config) -> Config:
    """Baidu's config is flat, keeps the tower's merge sizes at the top, and may count t's pairs alone."""
    if config.get("text_config") is not None:
        return config
    vision = dict(read_section(config, "vision_config"))
    if "embed_dim" in vision:
        vision["hidden_size"] = vision["embed_dim"]
    for axis in ("spatial", "temporal"):
        if f"{axis}_conv_size" in config:
            vision[f"{axis}_merge_size"] = config[f"{axis}_conv_size"]
    rope = dict(read_section(config, "rope_scaling"))
    if "freq_allocation" in config:
        sizes = {**FAMILIES["ernie4_5_vl_moe"].decoder.defaults, **config}
        time = read_count(config, "freq_allocation")
        side = (read_head_dim(sizes, "hidden_size", "num_attention_heads") // 2 - time) // 2
        rope.setdefault("mrope_section", [side, side, time])
    text = {**config, "rope_scaling": rope}
    tokens = {"image_token_id": config["im_patch_id"]} if "im_patch_id" in config else {}
    return {**config, **tokens, "text_config": text, "vision_config": vision}


TEXT_FAMILIES = {
    "llama": Decoder(_sizes(4096, 32, 2048, 1e4)),
    "qwen2": Decoder(_sizes(4096, 32, 32_768, 1e4)),
    "qwen3": Decoder(_sizes(4096, 32, 32_768, 1e4, head_dim=128), qk_norm=True),
    "qwen3_moe": Decoder(_sizes(2048, 32, 32_768, 1e4), qk_norm=True),
}
_SMOLVLM = _tiled("llama", _shuffled_patches, image_token_id=128_257, scale_factor=2)
FAMILIES = {
    "qwen2_vl": Family(
        _QWEN2_VL, _tower(1280, width_key="embed_dim"), "frames", _QWEN_TOKENS, may_be_flat=True
    ),
    "qwen2_5_vl": Family(
        _QWEN2_VL, _tower(3584, tokens_per_second=4), "seconds", _QWEN_TOKENS, may_be_flat=True
    ),
    "qwen3_vl": _like_qwen3_vl(_QWEN3_VL, _QWEN_TOKENS),
    "qwen3_vl_moe": _like_qwen3_vl(
        _QWEN3_VL.assuming(hidden_size=2048, num_attention_heads=16, head_dim=None), _QWEN_TOKENS
    ),
    "qwen3_5": _like_qwen3_vl(_QWEN3_5.assuming(hidden_size=4096)),
    "qwen3_5_moe": _like_qwen3_vl(_QWEN3_5),
    "qwen4": _like_qwen3_vl(_QWEN4),
    "qwen4_moe": _like_qwen3_vl(_QWEN4),
    "qwen4_exp": _like_qwen3_vl(_QWEN4),
    "qwen2_5_omni": Family(
        _QWEN2_VL.assuming(hidden_size=3584, num_attention_heads=28),
        _tower(3584),
        "seconds",
        {**_OMNI, "seconds_per_chunk": 2},
        old_names={f"{kind}_token_id": f"{kind}_token_index" for kind in ("image", "video", "audio")},
        frame_pixels=(128 * 28**2, 768 * 28**2),
    ),
    "qwen3_omni_moe": Family(
        Decoder(_sizes(2048, 28, 32_768, 1e6, mrope_section=(24, 20, 20)), "interleaved", qk_norm=True),
        _tower(1152),
        "seconds",
        _OMNI,
        fractional=True,
        frame_pixels=(128 * 32**2, 768 * 32**2),
    ),
    "glm4v": Family(_GLM, _tower(1536, 12), "timestamps", _glm_tokens(151_343, 151_341), may_be_flat=True),
    "glm4v_moe": Family(
        replace(_GLM, pairing="half").assuming(
            num_attention_heads=96, max_position_embeddings=65_536, partial_rotary_factor=0.5
        ),
        _tower(1536, 12),
        "timestamps",
        _glm_tokens(151_363, 151_341),
        may_be_flat=True,
    ),
    "glm46v": _GLM46V,
    "glmga": _GLM46V,
    "glm_ocr": Family(
        _GLM.assuming(hidden_size=1024, num_attention_heads=16, max_position_embeddings=131_072),
        _tower(1024),
        "timestamps",
        _glm_tokens(59_280, 59_258),
        may_be_flat=True,
    ),
    "ernie4_5_vl_moe": Family(
        Decoder(
            _sizes(2560, 20, 131_072, 5e5, mrope_section=(22, 22, 20)),
            "space_first",
            "adjacent",
            scalable=False,
        ),
        _tower(1280, temporal_merge_size=2),
        "frames",
        _tokens(100_295, 103_367),
        other_types={"ernie4_5_moe_vl": _from_baidu},
    ),
    "paddleocr_vl": Family(
        Decoder(_sizes(1024, 16, 131_072, 5e5, head_dim=128, mrope_section=(16, 24, 24)), "chunked"),
        replace(_tower(1152), patch_order="rows", flat_patches=False),
        "frames",
        _tokens(100_295, 100_296),
        video=False,
        may_be_flat=True,
    ),
    "cosmos3_edge": Family(
        replace(_QWEN3_VL, scalable=False, qk_norm=False).assuming(**_sizes(2048, 16, 131_072, 1e8)),
        replace(_tower(1152), rotates=False),
        "timestamps",
        _tokens(19, 18),
        stamps_in_seconds=True,
    ),
    "cosmos3_omni": replace(_like_qwen3_vl(_QWEN3_VL, _QWEN_TOKENS), borrows=("text_config",)),
    "cohere_compass": _like_qwen3_vl(
        Decoder(_sizes(8192, 64, 8192, 1e4, mrope_section=(24, 20, 20)), "interleaved", by_layer_type=True),
        _tokens(255_031, 255_032),
    ),
    "hy_v4_vl": Family(
        Decoder(
            _sizes(6144, 64, 262_144, 1e4, qk_rope_head_dim=64, mrope_section=(12, 10, 10)),
            "interleaved",
            "adjacent",
            slice_key="qk_rope_head_dim",
        ),
        replace(_tower(1536), rotates=False),
        "images",
        _tokens(120_120, 120_124),
        rule_fields=lambda config: {"row_ends": True},
    ),
    "glm_image": Family(
        replace(_GLM, pairing="half").assuming(max_position_embeddings=131_072),
        replace(_tower(1536, spatial_merge_size=1), rotates=False),
        "frames",
        {"image_token_id": 167_855, "image_start_token_id": 16_384, "image_end_token_id": 16_385},
        video=False,
        rule_fields=lambda config: {
            "merge_size": 1,  # Its tokens are placed unmerged, whatever the tower's config says.
            "image_markers": (config["image_start_token_id"], config["image_end_token_id"]),
        },
    ),
    "minicpmv4_7": Family(
        _QWEN3_5.assuming(hidden_size=4096),
        replace(_tower(768, 12), rotates=False),
        "images",
        {**dict.fromkeys(("image_token_id", "video_token_id", *_CANVAS_KEYS)), "downsample_mode": "16x"},
        borrows=("text_config",),
        rule_fields=_canvas_fields,
    ),
    "smolvlm": _SMOLVLM,
    "idefics3": replace(_SMOLVLM, video=False),
    "internvl": _tiled(
        "qwen2",
        lambda config, _: read_count(config, "image_seq_length"),
        image_token_id=151_667,
        image_seq_length=256,
    ),
}
WRAPPERS = {
    "colqwen2": Wrapper("vlm_config", "qwen2_vl", drops_grids=True),
    "jev": Wrapper("text_config", "qwen3_5_text"),
    "minicpm_ocr": Wrapper("text_config", "qwen3_5_text"),
    "minicpmv4_6": Wrapper("text_config", "qwen3_5_text"),
}
# The multi-axis model_types that no scheme describes, and why.
INEXPRESSIBLE = {
    "hunyuan_vl": "the two channels of a pair follow different axes, so what it applies is not a rotation",
    "neomme": "its sliding and its full layers rotate differently, and a scheme holds one text rotation",
}

# The model_types of the configs inside a family's config.
DECODERS = {f"{name}_text": row.decoder for name, row in FAMILIES.items() if not row.borrows}
TOWERS = {f"{name}_vision": row.tower for name, row in FAMILIES.items() if not row.borrows}
THINKERS = {f"{name}_thinker": row for name, row in FAMILIES.items() if row.has_audio}
MODEL_TYPES = (*TEXT_FAMILIES, *FAMILIES, *WRAPPERS)  # Those of whole checkpoints.


def family_of(model_type: str) -> Family | None:
    """None for a language model on its own."""
    return FAMILIES.get(model_type) or THINKERS.get(model_type)
