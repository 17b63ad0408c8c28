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

FAMILIES = [name for name in (*tiny.FAMILIES, *tiny.TILE_FAMILIES) if name not in tiny.TEXT_FAMILIES]


@pytest.fixture
def encoded(monkeypatch):
    """The number of pixel values that reach each call of a stock tower. A hook would turn the path off."""
    counts = []

    def watch(model):
        kind = tower.towers_of(model)[0]._stock
        forward, name = kind.forward, tower.towers_of(model)[0]._arguments[0]

        def counted(self, *args, **kwargs):
            counts.append((args[0] if args else kwargs[name]).numel())
            return forward(self, *args, **kwargs)

        monkeypatch.setattr(kind, "forward", counted)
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


@pytest.mark.parametrize("obstacle", ["off", "hook", "dropout", "gradients of pixels"])
def test_it_stands_aside(obstacle, encoded):
    model = mrope.patch(stock(), deduplicate=obstacle != "off")
    inputs = tiny.batch([tiny.sample(model, 2, IMAGE, 2)] * 2)
    if obstacle == "hook":
        model.model.visual.blocks[0].register_forward_hook(lambda *_: None)
    if obstacle == "dropout":
        model.train().model.visual.blocks[0].attn.attention_dropout = 0.5
    inputs["pixel_values"].requires_grad_(obstacle == "gradients of pixels")
    counts = encoded(model)
    model(**inputs)
    assert counts == [inputs["pixel_values"].numel()]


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
