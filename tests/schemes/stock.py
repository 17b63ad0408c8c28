"""Each family's own transformers classes, and prompts in that family's tokens."""

import copy
import sys
from functools import cache

import pytest
import torch
import transformers
from packaging.version import Version

from examples.tiny import MARKER_FAMILIES
from examples.tiny_configs import has_row_ends, is_installed, rotary_share
from mrope.schemes.families import FAMILIES

POSITION = torch.tensor([1, 2, 3])
OMNI = [name for name, row in FAMILIES.items() if row.has_audio]
WITH_GRIDS = [name for name, row in FAMILIES.items() if not row.tile_tokens]
WITHOUT_MARKERS = [name for name in WITH_GRIDS if name not in MARKER_FAMILIES]
WHOLE_VIDEOS = [name for name, row in FAMILIES.items() if row.video_time != "timestamps"]
# 5.17 lets text overlap a video's times, and rounds Qwen2.5-VL's seconds before it multiplies.
WRONG_VIDEO_TIME = Version(transformers.__version__) < Version("5.27")
CANVAS_TOKENS = dict(
    zip(FAMILIES["minicpmv4_7"].defaults, range(20, 27), strict=False)
)  # It has no defaults.
_THINKER = {"vision_start_token_id": 151_652, "audio_config": {"encoder_layers": 1, "n_window": 50}}


def _repairs(decoder):
    """The defaults of some classes do not fit their own sections, so they get the widths of a checkpoint."""
    defaults, share = decoder.defaults, rotary_share(decoder)
    if defaults["hidden_size"] % defaults["num_attention_heads"] and not defaults.get("head_dim"):
        return {"head_dim": int(2 * sum(defaults["mrope_section"]) / share)}
    if share != defaults.get("partial_rotary_factor", 1):
        return {"rope_parameters": {"partial_rotary_factor": share}}
    return {}


def smallest_config(family, text=(), **settings):
    """A config.json that leaves to the class whatever it can."""
    own = copy.deepcopy({"text_config": _repairs(FAMILIES[family].decoder) | dict(text), **settings})
    if FAMILIES[family].decoder.by_layer_type:
        rope = {"rope_type": "default", "rope_theta": 5e4, **own["text_config"].get("rope_parameters", {})}
        own["text_config"]["rope_parameters"] = {"full_attention": rope}
    if family == "minicpmv4_7":
        own = CANVAS_TOKENS | own
    if FAMILIES[family].tile_tokens:  # SmolVLM's default tile is no square of tokens.
        own["vision_config"] = {"image_size": 256, **own.get("vision_config", {})}
    return {"model_type": family, **({"thinker_config": _THINKER | own} if family in OMNI else own)}


def needs(model_type):
    if not is_installed(model_type):
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}, or another one")


def document_of(family, text=(), **settings):
    """The same, for a test that needs the family's classes."""
    needs(family)
    return smallest_config(family, text, **settings)


def config_of(document):
    return transformers.AutoConfig.for_model(**copy.deepcopy(document))


@cache
def stock_model(family, **settings):
    """The model that has `get_rope_index`, without weights."""
    layers = {"num_hidden_layers": 1, "pad_token_id": 0}
    config = config_of(document_of(family, layers, vision_config={"num_hidden_layers": 1}, **settings))
    with torch.device("meta"):
        if family in OMNI:
            return transformers.AutoModelForImageTextToText.from_config(config.thinker_config)
        return transformers.AutoModel.from_config(config)


def rotary_class(model, *, vision):
    """The class that makes the cos and sin of the tower or of the text, or None, and its Python module."""
    for module in model.modules():
        kind = type(module)
        if kind.__name__.endswith("RotaryEmbedding") and ("Vision" in kind.__name__) == vision:
            return kind, sys.modules[kind.__module__]
    return None, None


def tables_of(rotary, text_config, x, ids):
    """The stock cos and sin, with each pair's angle at the channels of that pair."""
    layer_type = ["full_attention"] * ("full_attention" in text_config.rope_parameters)
    tables = rotary(text_config)(x, ids, *layer_type)
    if hasattr(text_config, "qk_rope_head_dim"):
        return [each.chunk(2, -1)[0].repeat_interleave(2, -1) for each in tables]
    return tables


def assert_same_angles(spec, cos, sin):
    """At `POSITION`. Angles are compared by ratio, which checks the axis and rate of the slowest pair too."""
    angles = POSITION[list(spec.axes)] * torch.tensor(spec.frequencies, dtype=torch.float64)
    angles = angles.repeat(2) if spec.pairing == "half" else angles.repeat_interleave(2)
    cos, sin = cos.flatten().double(), sin.flatten().double()
    torch.testing.assert_close(torch.atan2(sin, cos), angles, rtol=2e-6, atol=0)
    torch.testing.assert_close(cos.hypot(sin), torch.full_like(cos, spec.amplitude), rtol=2e-6, atol=0)


def random_batch(chance, family, config, *, soundtracks=False):
    """What the family's processor returns for a few random conversations, padded on a random side."""
    media = {"image_grid_thw": [], "video_grid_thw": [], "seconds": [], "audio_tokens": []}
    rows = []
    for row in range(chance.randint(1, 3)):
        items = chance.choices(["image", "video", "audio"][: 2 + (family in OMNI)], k=chance.randint(0, 3))
        tokens = [(11, 0)] * chance.randint(2, 9)
        for item in chance.sample(items := items + ["image", "video"] * (row == 0), len(items)):
            tokens += _item_tokens(chance, item, family, config, media, soundtracks)
            tokens += [(11, 0)] * chance.choice([0, 1, 3, 40])
        rows.append(torch.tensor([(*token, 1) for token in tokens]))
    side = chance.choice(["left", "right"])
    ids, kinds, mask = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side).unbind(2)
    batch = {"input_ids": ids, "attention_mask": mask} | {key: torch.tensor(media[key]) for key in media}
    seconds, audio_tokens = batch.pop("seconds"), batch.pop("audio_tokens")
    if family not in OMNI:
        timing = {"second_per_grid_ts": seconds} if FAMILIES[family].video_time == "seconds" else {}
        return batch | timing | {"mm_token_type_ids": kinds}
    # The numbers of spectrogram frames that each audio encoder turns into so many tokens.
    downsampled = hasattr(config.audio_config, "downsample_hidden_size")
    frames = audio_tokens // 13 * 100 + audio_tokens % 13 * 8 if downsampled else 4 * audio_tokens
    return batch | {"video_second_per_grid": seconds, "audio_feature_lengths": frames}


def _item_tokens(chance, item, family, config, media, soundtracks):
    """The (id, kind) of one item's tokens and markers."""
    opening, closing = (getattr(config, "vision_start_token_id", 12), 0), (13, 0)
    height, width = chance.sample(range(1, 6), 2)
    area = height * (width + has_row_ends(config))
    if item == "image":
        media["image_grid_thw"].append([1, 2 * height, 2 * width])
        return [opening, *[(config.image_token_id, 1)] * area, closing]
    if has_audio := item == "audio" or soundtracks:
        media["audio_tokens"].append(chance.choice([1, 7, 30, 120]))
        audio, listening = (
            [(config.audio_token_id, 3)] * media["audio_tokens"][-1],
            config.audio_start_token_id,
        )
    if item == "audio":
        return [(listening, 0), *audio, closing]

    frames = 1 if WRONG_VIDEO_TIME and family in WHOLE_VIDEOS and family not in OMNI else chance.randint(1, 7)
    depth = getattr(config.vision_config, "temporal_merge_size", 1)
    marked = "video_start_token_id" in FAMILIES[family].defaults  # Its frames are image tokens.
    media["video_grid_thw"].append([frames * depth, 2 * height, 2 * width])
    media["seconds"].append(20 / chance.randint(2, 100))
    frame = [(config.image_token_id if marked else config.video_token_id, 2)] * area
    if has_audio:
        mixed = frame[1:] + frame * (frames - 1) + audio  # Only their numbers count, after the first.
        return [opening, (listening, 0), frame[0], *chance.sample(mixed, len(mixed)), closing, closing]
    if family in WHOLE_VIDEOS:
        return [opening, *frame * frames, closing]
    stamped = [(11, 0), opening, *frame, closing] * frames
    if marked:
        return [(config.video_start_token_id, 0), *stamped, (config.video_end_token_id, 0)]
    return stamped


def stock_positions(model, batch, *, soundtracks=False):
    if "video_second_per_grid" not in batch:
        return model.get_rope_index(**batch)
    names = {"video_second_per_grid": "second_per_grids", "audio_feature_lengths": "audio_seqlens"}
    arguments = {names.get(key, key): value for key, value in batch.items()}
    ids, deltas = model.get_rope_index(**arguments, use_audio_in_video=soundtracks)
    return ids * batch["attention_mask"], deltas  # Qwen2.5-Omni fills padding with 1.
