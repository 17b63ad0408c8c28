"""Equal images and frames go through the tower once, unless someone could tell."""

import pytest
import torch

import mrope
from examples import tiny
from examples.tiny_configs import family_of
from mrope.integrations.hf import tower
from tests.integrations.models import (
    IMAGE,
    TALL_IMAGE,
    VIDEO,
    assert_same,
    gradients,
    labelled,
    patched,
    stock,
)

FAMILIES = [
    name for name in (*tiny.FAMILIES, *tiny.TILE_FAMILIES) if name not in (*tiny.TEXT_FAMILIES, "hy_v4_vl")
]


@pytest.fixture
def encoded(monkeypatch):
    """Call it with a model for the numbers of pixel values that reach its tower's first layer.

    They are counted in torch's function, since a hook or a wrapper would itself turn the path off.
    """

    def watch(model):
        layers = {torch.nn.Conv3d: "conv3d", torch.nn.Conv2d: "conv2d", torch.nn.Linear: "linear"}
        first = next(x for kind in layers for x in tower.towers_of(model)[0].modules() if type(x) is kind)
        counts, function = [], getattr(torch.nn.functional, layers[type(first)])

        def counted(x, weight, *rest):
            counts.extend([x.numel()] * (weight is first.weight))
            return function(x, weight, *rest)

        monkeypatch.setattr(torch.nn.functional, layers[type(first)], counted)
        return counts

    return watch


def repeated(model):
    """Three rows, of which the first and the last are equal, and the pixels of the distinct ones."""
    # The stock GLM can't take images beside video.
    has_video = family_of(model.config).video and not model.config.model_type.startswith("glm")
    rows = [
        tiny.sample(model, 2, IMAGE, 2, *[VIDEO] * has_video, 3),
        tiny.sample(model, 3, TALL_IMAGE, 2, seed=1),
    ]
    distinct = sum(row[key].numel() for row in rows for key in row if key.startswith("pixel_values"))
    return labelled(tiny.batch([*rows, rows[0]], "right")), distinct


@pytest.mark.parametrize("family", FAMILIES)
def test_equal_pictures_are_encoded_once_with_the_same_gradients(family, encoded):
    inputs, distinct = repeated(stock(family))
    expected, model = gradients(stock(family), inputs), patched(family)
    counts = encoded(model)
    assert_same(gradients(model, inputs), expected)
    assert sum(counts) == distinct


def test_frames_that_differ_in_one_value_are_both_encoded(encoded):
    model = patched()
    inputs = tiny.sample(model, 2, (3, 4, 6), 2)
    pixels = inputs["pixel_values_videos"].view(3, -1)
    pixels[1:] = pixels[0]
    pixels[2, 1] += 50
    expected, counts = stock()(**inputs).logits, encoded(model)
    assert_same(model(**inputs).logits, expected)
    assert counts == [2 * pixels.shape[1]]


@pytest.mark.parametrize("obstacle", ["off", "hook", "other code", "dropout", "gradients of pixels"])
def test_it_stands_aside(obstacle, encoded):
    model = mrope.patch(stock(), deduplicate=obstacle != "off")
    inputs = tiny.batch([tiny.sample(model, 2, IMAGE, 2)] * 2)
    if obstacle == "hook":
        model.model.visual.blocks[0].register_forward_hook(lambda *_: None)
    if obstacle == "other code":  # It mixes frames.
        model.model.visual.blocks[0].mlp.forward = lambda x: x.cumsum(0)
    if obstacle == "dropout":
        model.train().model.visual.blocks[0].attn.attention_dropout = 0.5
    inputs["pixel_values"].requires_grad_(obstacle == "gradients of pixels")
    counts = encoded(model)
    model(**inputs)
    assert counts == [inputs["pixel_values"].numel()]
    assert mrope.describe(model).fast_paths["equal frames"].on == (obstacle == "gradients of pixels")


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "smolvlm"])
@torch.no_grad()
def test_remembered_frames_are_not_encoded_again(family, encoded):
    model = patched(family)
    inputs, distinct = repeated(model)
    expected, counts = model(**inputs).logits, encoded(model)
    with tower.remembering(model, {}):
        model(**tiny.sample(model, 3, TALL_IMAGE, 2, seed=1))
        for _ in range(2):
            assert_same(model(**inputs).logits, expected)
    assert sum(counts) == distinct
    model(**inputs)
    assert sum(counts) == 2 * distinct
