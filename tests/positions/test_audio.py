"""Audio, and what else a few families add. Bit-equality with transformers is in tests/schemes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mrope

OMNI2_5, OMNI3 = mrope.load("qwen2.5-omni"), mrope.load("qwen3-omni")
KINDS = {".": 0, "i": 1, "v": 2, "a": 3}


def batch_of(letters, *videos, **more):
    """Each video is (frames, height, width, seconds), in tokens."""
    return {
        "mm_token_type_ids": [KINDS[letter] for letter in letters],
        "video_grid_thw": [[frames, 2 * height, 2 * width] for frames, height, width, _ in videos],
        "video_second_per_grid": [video[3] for video in videos],
        **more,
    }


def times_of(scheme, *arguments, **more):
    return scheme.positions(batch_of(*arguments, **more)).ids[0, 0].tolist()


# Samples with their tokens in the order of the family's processor.
SAMPLES = {
    OMNI2_5: [
        ("..." + "v" * 12 + "a" * 50 + "v" * 6 + "a" * 9 + "....", (3, 2, 3, 1.0)),
        ("..vvvv..", (2, 1, 2, 0.3)),
        (".aaa..",),
    ],
    OMNI3: [
        ("..." + "v" * 6 + "a" * 4 + "v" * 6 + "a" * 4 + "v" * 6 + "aa....", (3, 2, 3, 0.3)),
        ("..vvvv..", (2, 1, 2, 0.3)),
        (".aaa..",),
    ],
}
schemes = st.sampled_from(list(SAMPLES))


def test_qwen3_omni_keeps_fractions():
    positions = OMNI3.positions(batch_of("..vvvv.", (4, 1, 1, 0.5)))
    assert positions.ids[0, 0].tolist() == [0, 1, 2, 8.5, 15, 21.5, 22.5]
    assert (positions.ids.dtype, positions.next.item(), positions.deltas.item()) == (
        torch.float32,
        23.5,
        16.5,
    )


def test_qwen3_omni_merges_token_by_token():
    assert times_of(OMNI3, "..vaaaavaa..", (2, 1, 1, 0.25)) == [0, 1, 2, 2, 3, 4, 5, 5.25, 6, 7, 8, 9]


def test_qwen2_5_omni_shares_markers_and_follows_the_last_chunk():
    positions = OMNI2_5.positions(batch_of("...vvaa...", (2, 1, 1, 1.0)))
    assert positions.ids[0, 0].tolist() == [0, 1, 1, 2, 27, 2, 3, 4, 4, 5]
    assert positions.next.item() == 28


def test_silent_videos_and_videos_with_sound_mix():
    assert times_of(OMNI2_5, ".v...va..", (1, 1, 1, 1.0), (1, 1, 1, 1.0)) == [0, 1, 2, 3, 3, 4, 4, 5, 5]


@given(schemes, st.lists(st.tuples(st.integers(0, 2), st.integers(0, 999)), min_size=1, max_size=4))
def test_packed_samples_equal_their_solo_positions(scheme, choices):
    samples, starts = [SAMPLES[scheme][index] for index, _ in choices], [start for _, start in choices]
    solo = [scheme.positions(batch_of(*sample), start) for sample, start in zip(samples, starts, strict=True)]
    bounds = torch.tensor([0] + [len(sample[0]) for sample in samples]).cumsum(0)
    row = batch_of("".join(sample[0] for sample in samples), *(v for sample in samples for v in sample[1:]))
    packed = scheme.positions(row, starts, bounds)
    assert torch.equal(packed.ids, torch.cat([each.ids for each in solo], dim=2))
    assert torch.equal(packed.deltas, torch.cat([each.deltas for each in solo]))


@pytest.mark.parametrize("scheme", SAMPLES)
def test_a_second_turn_equals_one_prompt(scheme):
    with_sound, silent, _ = SAMPLES[scheme]
    whole = scheme.positions(batch_of(silent[0] + with_sound[0], silent[1], with_sound[1]))
    first = scheme.positions(batch_of(*silent))
    second = scheme.positions(batch_of(*with_sound), start=first.next)
    torch.testing.assert_close(torch.cat([first.ids, second.ids], dim=2), whole.ids)


@pytest.mark.parametrize("scheme", SAMPLES)
def test_truncation_anywhere_keeps_the_first_columns(scheme):
    letters, video = SAMPLES[scheme][0]
    whole = scheme.positions(batch_of(letters, video)).ids
    for kept in range(4, len(letters)):
        cut = scheme.positions(batch_of(letters[:kept], video, use_audio_in_video=True), truncated=True)
        assert torch.equal(cut.ids, whole[:, :, :kept])


@pytest.mark.parametrize("scheme", SAMPLES)
def test_padding_anywhere_in_text_changes_nothing(scheme):
    letters, video = SAMPLES[scheme][0]
    mask = torch.ones(len(letters) + 3, dtype=torch.bool).index_fill(0, torch.tensor([0, 3, -4]), False)
    ids = scheme.positions(batch_of(f"..{letters}.", video, attention_mask=mask)).ids
    assert torch.equal(ids[:, :, mask], scheme.positions(batch_of(letters, video)).ids)
    assert not ids[:, :, ~mask].any()


@pytest.mark.parametrize("scheme", SAMPLES)
@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_empty_batches(scheme, shape):
    positions = scheme.positions({"input_ids": torch.zeros(shape, dtype=torch.int64)})
    assert (positions.ids.shape, positions.next.tolist()) == ((3, *shape), [0] * shape[0])


def test_under_a_layout_audio_counts_like_text():
    ids = OMNI3.replace(layout=mrope.Layout.reset()).positions(batch_of(".aa.vv.", (2, 1, 1, 0.5))).ids
    assert ids[:2, 0].tolist() == [[0, 1, 2, 3, 4, 10.5, 11.5], [0, 1, 2, 3, 0, 0, 11.5]]


@pytest.mark.parametrize(
    ("scheme", "batch", "options", "message"),
    [
        (
            OMNI3,
            batch_of("..vava..", (3, 1, 1, 1)),
            {},
            "row 0, video 0 at index 2: 3 tokens expected, 2 found$",
        ),
        (OMNI3, batch_of("..vava..", (1, 1, 1, 1), (1, 1, 1, 1)), {}, "must hold one video; got 2"),
        (OMNI3, batch_of(".v.", (1, 1, 1, 1), video_second_per_grid=None), {}, "video_second_per_grid must"),
        (OMNI3, batch_of("..."), {"start": 2**24 - 2}, "float32, so positions must stay below"),
        (OMNI3, {"mm_token_type_ids": [0, 4]}, {}, r"or 3 \(audio\); got 4"),
        (OMNI2_5, batch_of("..v", (2, 1, 1, 1)), {"truncated": True}, "use_audio_in_video"),
        (OMNI2_5.variant("hope"), batch_of("..va..", (1, 1, 1, 1)), {}, "needs the model's own layout"),
        (
            mrope.load({"model_type": "ernie4_5_vl_moe"}),
            batch_of(".v.", (3, 1, 1, 1)),
            {},
            r"video 0 at index 1: .*temporal merge size, 2; got \(3, 2, 2\)",
        ),
    ],
)
def test_refusals(scheme, batch, options, message):
    with pytest.raises(ValueError, match=message):
        scheme.positions(batch, **options)


def test_a_glm_video_that_was_cut_does_not_claim_the_next_samples_image():
    scheme = mrope.load("glm-4.1v")
    opening, token = scheme.rule.video_markers[0], scheme.rule.image_token_id
    batch = {
        "input_ids": [opening, token, token, 11, token, token],
        "video_grid_thw": [[2, 2, 4]],
        "image_grid_thw": [[1, 4, 2]],
    }
    ids = scheme.positions(batch, cu_seqlens=[0, 3, 6], truncated=True).ids
    assert ids[1:, 0].tolist() == [[0, 1, 1, 0, 1, 2], [0, 1, 2, 0, 1, 1]]
