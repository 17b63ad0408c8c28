"""Bit-equality with transformers."""

from functools import cache

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.vision_utils import get_vision_position_ids

import mrope
from tests.positions.prompts import PRESETS, Clip, Picture, make_batch, media, texts
from tests.schemes.stock import WRONG_VIDEO_TIME

MODEL_TYPES = dict(zip(PRESETS, ("qwen2_vl", "qwen2_5_vl", "qwen3_vl"), strict=True))
# transformers needs text between media.
spaced_prompts = st.builds(
    lambda pairs, tail: [part for pair in pairs for part in pair] + tail,
    st.lists(st.tuples(texts, media), min_size=1, max_size=3),
    st.lists(texts, max_size=1),
)


@cache
def stock_model(model_type, **vision):
    text = {"num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config={"depth": 1, **vision}
    )
    with torch.device("meta"):
        return transformers.AutoModel.from_config(config)


def assert_equal_to_stock(model, batch):
    positions = mrope.load(model.config).positions(batch)
    ids, deltas = model.get_rope_index(**batch)
    assert torch.equal(positions.ids, ids)
    assert torch.equal(positions.deltas, deltas)


@pytest.mark.parametrize("preset", PRESETS)
@given(rows=st.lists(spaced_prompts, min_size=1, max_size=3), left=st.booleans(), hole=st.booleans())
def test_random_batches(preset, rows, left, hole):
    if WRONG_VIDEO_TIME and preset != "qwen3-vl":
        rows = [[Picture(*part[1:3]) if isinstance(part, Clip) else part for part in row] for row in rows]
    batch = make_batch(preset, [[3, *row] for row in rows], left=left)
    if hole:
        batch["attention_mask"][batch["attention_mask"].cumsum(1) == 2] = 0
    assert_equal_to_stock(stock_model(MODEL_TYPES[preset]), batch)


@pytest.mark.skipif(WRONG_VIDEO_TIME, reason="this transformers rounds video time wrongly")
@pytest.mark.parametrize("tokens_per_second", [2, 3, 25])
@pytest.mark.parametrize(
    "convert",
    [
        lambda seconds: seconds.tolist(),
        lambda seconds: seconds,
        lambda seconds: seconds.float(),
        lambda seconds: seconds.numpy(),
        lambda seconds: seconds.float().numpy(),
        lambda seconds: list(seconds),
        lambda seconds: seconds.long(),
    ],
    ids=["floats", "float64", "float32", "numpy64", "numpy32", "list of tensors", "int64"],
)
def test_time_is_rounded_alike_at_every_frame_rate(tokens_per_second, convert):
    batch = make_batch("qwen2-vl", [[1, Clip(64, 2, 2)] * 100])
    batch["second_per_grid_ts"] = convert(2 / (torch.arange(1, 101, dtype=torch.float64) / 10))
    assert_equal_to_stock(stock_model("qwen2_5_vl", tokens_per_second=tokens_per_second), batch)


@given(st.lists(st.tuples(*[st.integers(1, 5)] * 3), min_size=1, max_size=4), st.integers(1, 3))
def test_vision_ids(sizes, merge_size):
    grids = torch.tensor(sizes) * torch.tensor([1, merge_size, merge_size])
    scheme = mrope.load({"model_type": "qwen3_vl", "vision_config": {"spatial_merge_size": merge_size}})
    ids = scheme.vision_ids(grids)
    assert ids.dtype == torch.int64
    assert torch.equal(ids, get_vision_position_ids(grids, merge_size).T)


def test_vision_ids_of_no_grids():
    assert mrope.load("qwen3-vl").vision_ids([]).shape == (2, 0)
