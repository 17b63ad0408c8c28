"""Batches that cannot be placed, and what the error tells."""

import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mrope
from tests.positions.prompts import (
    A_IDS,
    PRESETS,
    TOKEN_IDS,
    A,
    Clip,
    Picture,
    kinds_of,
    make_batch,
    media,
    presets,
    without,
)

QWEN2, QWEN2_5, QWEN3 = map(mrope.load, PRESETS)


def test_truncation_inside_an_image_needs_a_request():
    batch = make_batch("qwen2-vl", [A], kinds=[[0, 0, 1, 1, 1]])
    with pytest.raises(ValueError, match=r"row 0, image 0 .*6 tokens expected, 3 found.*truncated=True"):
        QWEN2.positions(batch)
    assert QWEN2.positions(batch, truncated=True).ids[:, 0].tolist() == [row[:5] for row in A_IDS]


def test_truncation_between_frames_needs_a_request():
    prompt = [1, Clip(3, 4, 6)]
    batch = make_batch("qwen3-vl", [[2], prompt], kinds=[[0, 0], kinds_of("qwen3-vl", prompt)[:-6]])
    with pytest.raises(ValueError, match=r"row 1, video 0: 3 frames expected, 2 found"):
        QWEN3.positions(batch)


@given(presets, media, st.sampled_from([-1, 1]), st.booleans())
def test_a_token_too_few_or_too_many_before_text_is_always_refused(preset, item, change, truncated):
    kinds = kinds_of(preset, [1, item, 1])
    kind, expected = kinds[1], kinds.index(0, 1) - 1
    kinds[1 : 1 + expected] = [kind] * (expected + change)
    batch = make_batch(preset, [[3], [1, item, 1]], kinds=[[0] * 3, kinds])
    if (preset, expected, change) == ("qwen3-vl", 1, 1) and getattr(item, "frames", 1) > 1:
        # Frames may touch, so the surplus passes for the next frame, and the last frame is the one too many.
        with pytest.raises(ValueError, match=r"row 1, video 1 .*1 tokens found, 0 expected"):
            mrope.load(preset).positions(batch, truncated=truncated)
    elif expected + change:
        place = f"row 1, {'image' if kind == 1 else 'video'} 0 "
        with pytest.raises(ValueError, match=rf"{place}.*\b{expected}\b") as refusal:
            mrope.load(preset).positions(batch, truncated=truncated)
        assert str(expected + change) in str(refusal.value)


def test_a_surplus_that_spills_into_the_next_grid_names_both():
    batch = make_batch("qwen2-vl", [A, A], kinds=[[0, *[1] * 8, 0], kinds_of("qwen2-vl", A)])
    with pytest.raises(ValueError, match=r"row 0, image 1 .*2 found \(the run has 8 tokens.* take 6\)"):
        QWEN2.positions(batch)


def test_packed_errors_name_the_sample():
    with pytest.raises(ValueError, match=r"sample 1, image 0 at index 1: 6 tokens expected, 3 found"):
        QWEN2.positions(make_batch("qwen2-vl", [A]), cu_seqlens=[0, 1, 5, 10])


@pytest.mark.parametrize(("placeholder", "item"), [(TOKEN_IDS[1], "image 1"), (TOKEN_IDS[2], "video 0")])
def test_a_placeholder_without_a_grid(placeholder, item):
    batch = without(make_batch("qwen2.5-vl", [[*A, 3]]), "mm_token_type_ids")
    batch["input_ids"][0, 11] = placeholder
    with pytest.raises(ValueError, match=rf"row 0, {item} at index 11: .*mm_token_type_ids"):
        QWEN2_5.positions(batch)


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize(("item", "kind"), [(Picture(2, 4), "image"), (Clip(3, 2, 4), "video")])
def test_leftover_grids(item, kind, truncated):
    batch = make_batch("qwen3-vl", [[item, item]], kinds=[kinds_of("qwen3-vl", [item, 1])])
    with pytest.raises(ValueError, match=rf"{kind} 1 .*row 0: 2 grids given in {kind}_grid_thw, 1 used"):
        QWEN3.positions(batch, truncated=truncated)


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ([1, 5, 6], r"merge size, 2; got \(1, 5, 6\)"),
        ([1, 4, 7], r"merge size, 2; got \(1, 4, 7\)"),
        ([0, 4, 6], "from 1 to"),
        ([1, -4, -6], "from 1 to"),
        ([1, 2**33, 2**33], "from 1 to"),
        ([2**33, 4, 6], "from 1 to"),
        ([2**22, 2**22, 2**22], "at most"),
    ],
)
def test_impossible_grids(grid, message, truncated):
    batch = make_batch("qwen2-vl", [[1], A[:2]]) | {"image_grid_thw": [grid]}
    with pytest.raises(ValueError, match=rf"row 1, image 0 .*{message}"):
        QWEN2.positions(batch, truncated=truncated)
    with pytest.raises(ValueError, match=rf"grid_thw\[1\].*{message}"):
        QWEN2.vision_ids([[1, 2, 2], grid])


@pytest.mark.parametrize("grid", [[1, 2**15, 2**15], [2**24, 2, 8], [1, 2, 2**24], [1, 2**24, 2]])
def test_only_the_kept_part_of_a_huge_grid_is_made(grid):
    QWEN2.positions({"input_ids": [1]})
    tracemalloc.start()
    positions = QWEN2.positions({"mm_token_type_ids": [2] * 9, "video_grid_thw": [grid]}, truncated=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert positions.ids.shape == (3, 1, 9)
    assert peak < 2**20


@pytest.mark.parametrize(
    ("seconds", "message"),
    [
        (None, r"row 0, video 0 .*second_per_grid_ts .*fps.* 2 values expected, 0 found"),
        ([1.0], r"row 0, video 0 .*2 values expected, 1 found"),
        ([1.0, 1.0, 1.0], r"row 0, video 0 .*2 values expected, 3 found"),
        ([1.0, -0.5], r"row 1, video 1 .*second_per_grid_ts .*from 0 .*got -0.5"),
        (torch.tensor([1.0, float("nan")]), r"row 1, video 1 .*second_per_grid_ts .*got nan"),
        ([float("inf"), 1.0], r"row 0, video 0 .*got inf"),
        ([1.0, 1e12], r"row 1, video 1 .*must end within"),
        ([1.0, None], r"second_per_grid_ts must hold numbers"),
    ],
)
def test_bad_timing(seconds, message):
    batch = make_batch("qwen2.5-vl", [[Clip(3, 2, 4)]] * 2) | {"second_per_grid_ts": seconds}
    with pytest.raises(ValueError, match=message):
        QWEN2_5.positions(batch)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_ids": None, "mm_token_type_ids": None}, "must hold input_ids or"),
        ({"input_ids": [[1] * 9]}, r"mm_token_type_ids .*\[1, 9\]; got \[1, 10\]"),
        ({"input_ids": [[1, 2], [3]], "mm_token_type_ids": None}, "input_ids .*rows of one length"),
        ({"input_ids": torch.zeros(1, 10), "mm_token_type_ids": None}, "input_ids must hold integers"),
        ({"mm_token_type_ids": [[[0] * 10]]}, r"mm_token_type_ids must have shape"),
        ({"mm_token_type_ids": [[0, 3] + [0] * 8]}, "got 3 in row 0 at index 1"),
        ({"mm_token_type_ids": torch.tensor(0).expand(2**15, 2**15)}, "at most"),
        ({"attention_mask": [[1] * 11]}, r"attention_mask .*\[1, 10\]; got \[1, 11\]"),
        ({"attention_mask": torch.ones(1, 1, 10, 10)}, "attention_mask must have shape"),
        ({"attention_mask": [[1] * 8 + [2] * 2]}, "attention_mask must hold 0 or 1; got 2 .*index 8"),
        ({"attention_mask": [[-torch.inf] + [0.0] * 9]}, "attention_mask must hold 0 or 1; got -inf"),
        ({"attention_mask": [[1] * 4 + [0] + [1] * 5]}, "6 tokens expected, 2 found$"),
        ({"image_grid_thw": [1, 4, 6]}, r"image_grid_thw must have shape \[items, 3\]"),
        ({"image_grid_thw": [[1.0, 4.5, 6.0]]}, "image_grid_thw must hold integers"),
        ({"image_grid_thw": [[1, 2**70, 6]]}, "image_grid_thw must hold integers"),
    ],
)
def test_malformed_batches(changes, message):
    with pytest.raises(ValueError, match=message):
        QWEN2.positions(make_batch("qwen2-vl", [A]) | changes)


@pytest.mark.parametrize("start", [-3, 1.5, [1, 2], [[1]], 2**60, "1", True])
def test_bad_starts(start):
    with pytest.raises(ValueError, match="start must"):
        QWEN2.positions({"input_ids": [1, 2]}, start)


@pytest.mark.parametrize("bounds", [[], 4, [1, 4], [0, 3], [0, 5], [0, 3, 2, 4], [[0, 4]], [0.0, 4.0]])
def test_bad_cu_seqlens(bounds):
    with pytest.raises(ValueError, match="cu_seqlens must"):
        QWEN2.positions({"input_ids": [1] * 4}, cu_seqlens=bounds)


def test_packing_needs_one_row():
    with pytest.raises(ValueError, match="one row; got 2 rows"):
        QWEN2.positions({"input_ids": [[1, 2]] * 2}, cu_seqlens=[0, 2, 4])


def test_a_batch_must_be_a_mapping():
    with pytest.raises(ValueError, match=r"batch must be a mapping.*got Tensor"):
        QWEN2.positions(torch.ones(1, 3))


def test_a_text_scheme_refuses_media():
    scheme, batch = mrope.load("qwen3"), make_batch("qwen2-vl", [A])
    with pytest.raises(ValueError, match=r"text alone.*image_grid_thw"):
        scheme.positions(batch)
    with pytest.raises(ValueError, match="text alone; got 1 in row 0 at index 2"):
        scheme.positions(without(batch, "image_grid_thw"))
    with pytest.raises(ValueError, match="text alone"):
        scheme.vision_ids([[1, 4, 6]])
