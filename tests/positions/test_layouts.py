"""Research layouts, against their definitions taken one token at a time."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mrope
from mrope import Image, Layout, Text, Video, place
from tests.positions.prompts import Clip, Picture, kinds_of, make_batch, media, pack, prompts, without

QWEN2, QWEN2_5 = mrope.load("qwen2-vl"), mrope.load("qwen2.5-vl")
LAYOUTS = [
    Layout.flat(),
    Layout.grid(time_step=1.25),
    Layout.reset(),
    Layout.reset(time_step=0.5),
    Layout.diagonal(time_step=2),
    Layout.diagonal(time_step=0.75),
    Layout.scaled((4, 8, 3), time_step=2),
    Layout.scaled((0.5, 2, 0.25)),
    Layout.v2pe(step=1 / 4),
    Layout.v2pe(span=5),
    Layout.circle(),
    Layout.circle(radius=3, alpha=0.2, time_step=2),
]


def ring_point(layout, y, x, height, width):
    def bearing(y, x):
        return math.atan2(y - (height - 1) / 2, x - (width - 1) / 2)

    bearings = [bearing(row, column) for row in range(height) for column in range(width)]
    low, high = min(bearings), max(bearings)
    by_bearing = math.tau * (bearing(y, x) - low) / (high - low) if high > low else low
    angle = layout.alpha * by_bearing + (1 - layout.alpha) * math.tau * (y * width + x) / (height * width)
    along, across = layout.radius * math.cos(angle) / 2**0.5, layout.radius * math.sin(angle) / 6**0.5
    return 2 * across, along - across, -along - across


def item_oracle(layout, s, frames, height, width):
    """An item's tokens from the cursor s, and where text resumes."""
    total, times = frames * height * width, [frame * (layout.time_step or 1) for frame in range(frames)]
    cells = [(time, y, x) for time in times for y in range(height) for x in range(width)]
    match layout.design:
        case "flat":
            return [(s + k,) * 3 for k in range(total)], s + total
        case "v2pe":
            span = layout.span or layout.step * total
            return [(s - 1 + span * (k + 1) / total,) * 3 for k in range(total)], math.ceil(s - 1 + span) + 1
        case "reset":
            return [(s + t, y, x) for t, y, x in cells], s + 1 + max(times[-1], height - 1, width - 1)
        case "diagonal":
            tokens = [
                (s + t, s + t + y - (height - 1) // 2, s + t + x - (width - 1) // 2) for t, y, x in cells
            ]
            return tokens, s + times[-1] + 1
        case "circle":
            tokens = [tuple(s + t + d for d in ring_point(layout, y, x, height, width)) for t, y, x in cells]
        case _:
            by_t, by_h, by_w = layout.scales or (1, 1, 1)
            tokens = [(s + by_t * t, s + by_h * y, s + by_w * x) for t, y, x in cells]
    return tokens, max(map(max, tokens)) + 1


def sides_of(part):
    return getattr(part, "frames", 1), part.height // 2, part.width // 2


def oracle(layout, prompt, cursor=0):
    tokens = []
    for part in prompt:
        if isinstance(part, int):
            new, cursor = [(cursor + k,) * 3 for k in range(part)], cursor + part
        else:
            new, cursor = item_oracle(layout, cursor, *sides_of(part))
        tokens += new
    return torch.tensor(tokens, dtype=torch.float64).view(-1, 3).T, cursor


def assert_near(ids, expected):
    torch.testing.assert_close(
        ids.double(), torch.as_tensor(expected, dtype=torch.float64), rtol=0, atol=1e-9
    )


@given(st.sampled_from(LAYOUTS), st.lists(st.tuples(prompts, st.integers(0, 99)), min_size=1, max_size=3))
def test_padded_packed_and_placed_rows_equal_the_definition(layout, turns):
    rows, starts = zip(*turns, strict=True)
    scheme, (row, bounds) = QWEN2.replace(layout=layout), pack("qwen2-vl", rows)
    batch = make_batch("qwen2-vl", rows)
    padded, packed = scheme.positions(batch, starts), scheme.positions(row, starts, bounds)
    assert padded.ids.dtype == padded.next.dtype == (torch.float64 if layout.fractional else torch.int64)
    assert not padded.ids[:, batch["attention_mask"] == 0].any()
    for index, (prompt, start) in enumerate(turns):
        ids, following = oracle(layout, prompt, start)
        segments = [Text(part) if isinstance(part, int) else Video(*sides_of(part)) for part in prompt]
        assert_near(place(segments, start=start, layout=layout).ids[:, 0], ids)
        assert_near(padded.ids[:, index, batch["attention_mask"][index] == 1], ids)
        assert_near(packed.ids[:, 0, bounds[index] : bounds[index + 1]], ids)
        assert_near(padded.deltas[index], [following - ids.shape[1]])


@given(st.sampled_from(LAYOUTS), prompts, media, st.data())
def test_a_later_turn_and_a_cut_sample_keep_their_positions(layout, head, last, data):
    scheme, whole = QWEN2.replace(layout=layout), oracle(layout, [*head, last])[0]
    first = scheme.positions(make_batch("qwen2-vl", [head]))
    kinds = kinds_of("qwen2-vl", [last])
    kept = data.draw(st.integers(1, len(kinds)))
    second = scheme.positions(
        make_batch("qwen2-vl", [[last]], kinds=[kinds[:kept]]), first.next, truncated=True
    )
    assert_near(torch.cat([first.ids, second.ids], dim=2)[:, 0], whole[:, : first.ids.shape[2] + kept])


def test_frames_keep_their_own_times_unless_the_layout_has_a_step():
    batch = make_batch("qwen2.5-vl", [[1, Clip(3, 2, 2, seconds=1.75)]])
    own = QWEN2_5.replace(layout=Layout.diagonal()).positions(batch)
    assert own.ids[:, 0].tolist() == [[0, 1, 4, 8]] * 3
    assert torch.equal(place([Text(1), Video(3, 1, 1, 3.5)], layout=Layout.diagonal()).ids, own.ids)
    stepped = QWEN2_5.replace(layout=Layout.diagonal(time_step=2))
    assert stepped.positions(without(batch, "second_per_grid_ts")).ids[0, 0].tolist() == [0, 1, 3, 5]


def test_text_is_equally_far_from_all_of_a_ring():
    ids = place([Text(1), Image(3, 5)], layout=Layout.circle(radius=7)).ids[:, 0]
    assert_near(ids[:, 1:].norm(dim=0), [math.hypot(7, 3**0.5)] * 15)


def test_fractions_survive_serving():
    batch = make_batch("qwen2-vl", [[1, Picture(2, 6)], [2]])
    positions = QWEN2.replace(layout=Layout.scaled((1, 1, 0.25))).positions(batch)
    assert positions.window(3, 6)[2].tolist() == [[1.5, 2.5, 3.5], [1, 2, 3]]
    assert positions.at([2, 5])[2].tolist() == [[1.25, 3.5], [0, 3]]
    assert positions.keep([[1, 0, 1, 0]] * 2).deltas.tolist() == [[0.5], [1]]
    assert positions.for_transformers()[[0, 3], 0].tolist() == [[0, 1, 2, 3], [0, 1, 1.25, 1.5]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Layout.diagonal(time_step=0), "time_step must be from"),
        (lambda: Layout.reset(time_step=float("nan")), "time_step must be a finite"),
        (lambda: Layout.scaled((1, 2)), "scales must hold 3"),
        (lambda: Layout.scaled((1, 2, -3)), "each of scales"),
        (lambda: Layout.circle(radius=-1), "radius must"),
        (lambda: Layout.circle(alpha=-1), "alpha must be from 0 to 1"),
        (lambda: Layout.v2pe(), "one of step and span; got neither"),
        (lambda: place([Text(1)], layout="flat"), "layout must be None or a Layout"),
        (lambda: place([Text(1)], layout=Layout.reset(), start=0.5), "start must hold integers"),
        (lambda: place([Text(1)], layout=Layout.circle(), start=float("nan")), "start must be from 0"),
        (lambda: place([Video(2, 1, 1, 2**39)], layout=Layout.scaled((4, 1, 1))), "must end within"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_float64_positions_stay_on_the_host_beside_mps(monkeypatch):
    batch = make_batch("qwen2-vl", [[2, Picture(4, 6), 1]])
    circle = QWEN2.variant("circlerope")
    expected = circle.positions(batch)
    monkeypatch.setattr("mrope.positions.batch.device_of", lambda tokens: torch.device("mps"))
    for positions in (circle.positions(batch), expected.to("mps")):
        assert positions.ids.dtype == torch.float64
        assert torch.equal(positions.ids, expected.ids)
        assert positions.next.is_cpu
    assert expected.to("meta").ids.is_meta
