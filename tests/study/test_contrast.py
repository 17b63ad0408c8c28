"""The measure that needs no training, against real attention over rotated keys."""

import math

import pytest
import torch

import mrope
from mrope import Image, Layout, Rope, Spec, Text, Video, YaRN
from mrope.study.contrast import contrast

FRAMES, SIDE = 40, 5
VIDEO = [Video(FRAMES, SIDE, SIDE)]
PARTIAL = Spec.interleaved(32, (4, 2, 2), rotary_dim=16, scaling=YaRN(4, 16))
VIDEOROPE = mrope.load("qwen2-vl").variant("videorope")


@pytest.mark.parametrize(
    ("model", "segments", "layout"),
    [
        ("qwen2-vl", VIDEO, None),
        ("qwen2.5-vl", [Video(FRAMES, SIDE, SIDE, time_step=2)], None),
        ("qwen3-vl", [Image(SIDE, SIDE), Text(10)] * FRAMES, None),
        ("llama-2", VIDEO, Layout.flat()),
        (PARTIAL, VIDEO, None),
        (VIDEOROPE, VIDEO, VIDEOROPE.layout),
    ],
)
def test_it_is_what_attention_gives(model, segments, layout):
    spec = model if isinstance(model, Spec) else mrope.load(model).text
    seen = torch.tensor([not isinstance(each, Text) for each in segments for _ in range(each.tokens)])
    ids = mrope.place(segments, layout=layout).ids[:, 0, seen]
    ones = torch.ones(ids.shape[1], 1, spec.head_dim, dtype=torch.float64)
    keys = Rope(spec)(ones, ones, ids)[1].reshape(FRAMES, SIDE, SIDE, -1)
    logits = keys @ keys[-1, 2, 2] / math.sqrt(spec.head_dim)
    found = contrast({"it": model}, [FRAMES], SIDE)["it"]
    for axis, line in {"t": logits[:, 2, 2], "h": logits[-1, :, 2], "w": logits[-1, 2]}.items():
        best, second = line.topk(2).values.tolist()
        assert found[axis][FRAMES].margin == pytest.approx(best - second, rel=1e-5)
        assert found[axis][FRAMES].share == pytest.approx(line.softmax(0).max().item())


def test_a_period_that_fits_the_video_leaves_no_lead():
    spec = Spec(6, (0, 1, 2), (math.tau / 10, 1, 1))
    by_frames = contrast({"it": spec}, [10, 11])["it"]["t"]
    assert by_frames[10].margin > 0.1
    assert by_frames[11].margin == pytest.approx(0, abs=1e-12)


def test_each_axis_is_judged_by_its_own_heads():
    found = contrast({"it": Spec.by_head(48, "thw-")}, [16], 16)["it"]
    assert found["t"][16].margin == found["h"][16].margin == found["w"][16].margin > 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layouts": ["learned"]}, "rotates nothing"),
        ({"frames": [1]}, "each of frames must be"),
        ({"frames": []}, "frames must hold"),
        ({"side": 256}, "at most 4,194,304 tokens"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        contrast(**arguments)
