"""The ids of padded and packed batches, against worked examples and the oracle."""

import copy
import multiprocessing
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

import mrope
from tests.positions.prompts import (
    A_IDS,
    PRESETS,
    TOKEN_IDS,
    A,
    Clip,
    Picture,
    ids_of,
    kinds_of,
    make_batch,
    media,
    oracle,
    pack,
    positions_of,
    presets,
    prompts,
    without,
)

MIXED = [[1, Picture(4, 6), 2, Clip(5, 6, 4, 0.75), 3], [2, Clip(3, 4, 8, 1.5), 1]]


@pytest.mark.parametrize("preset", PRESETS)
def test_an_image_between_text(preset):
    positions = positions_of(preset, A)
    assert positions.ids[:, 0].tolist() == A_IDS
    assert (positions.next.tolist(), positions.deltas.tolist()) == ([7], [[-3]])
    assert positions.ids.dtype == positions.next.dtype == positions.deltas.dtype == torch.int64


@pytest.mark.parametrize(
    ("preset", "prompt", "times"),
    [
        ("qwen2.5-vl", [Clip(4, 2, 2, 2 / 4)], [0, 1, 2, 3]),
        ("qwen2.5-vl", [Clip(4, 2, 2, 2 / 3)], [0, 1, 2, 4]),
        ("qwen2.5-vl", [Clip(4, 2, 2, 2 / 8)], [0, 0, 1, 1]),
        ("qwen2.5-vl", [Clip(4, 2, 2, 2 / 1.2)], [0, 3, 6, 10]),
        ("qwen2.5-vl", [1, Clip(3, 4, 4), 2], [0, *[1] * 4, *[3] * 4, *[5] * 4, 6, 7]),
        ("qwen2.5-vl", [3, Picture(4, 4), 1], [0, 1, 2, *[3] * 4, 5]),
        ("qwen2-vl", [1, Clip(4, 2, 2), 1], [0, 1, 2, 3, 4, 5]),
        ("qwen3-vl", [3, Clip(2, 4, 4), 1], [0, 1, 2, *[3] * 4, 5, 6, 7, 8, *[9] * 4, 11]),
        ("qwen3-vl", [1, Picture(4, 4), Picture(4, 6), 1], [0, *[1] * 4, *[3] * 6, 6]),
    ],
)
def test_worked_times(preset, prompt, times):
    positions = positions_of(preset, prompt)
    assert positions.ids[0, 0].tolist() == times
    assert positions.deltas.item() == times[-1] + 1 - len(times)


def test_padding_is_skipped():
    positions = positions_of("qwen2-vl", A, [4])
    assert positions.ids[:, 1].tolist() == [[0] * 6 + [0, 1, 2, 3]] * 3
    assert (positions.next.tolist(), positions.deltas.tolist()) == ([7, 4], [[-3], [0]])


def test_a_second_turn_begins_at_start():
    positions = positions_of("qwen3-vl", [1, Picture(4, 4), 1], start=10)
    assert positions.ids[:2, 0].tolist() == [[10, 11, 11, 11, 11, 13], [10, 11, 11, 12, 12, 13]]
    assert positions.next.item() == 14


@given(presets, st.lists(st.tuples(prompts, st.integers(0, 2**40)), min_size=1, max_size=4), st.data())
def test_padded_rows_equal_the_oracle(preset, turns, data):
    rows, starts = zip(*turns, strict=True)
    batch = make_batch(preset, rows, left=data.draw(st.booleans()))
    dropped = data.draw(st.sampled_from(["mm_token_type_ids", "input_ids", "nothing"]))
    positions = mrope.load(preset).positions(without(batch, dropped), starts)
    for row, real in enumerate(batch["attention_mask"].bool()):
        tokens, following = oracle(preset, rows[row], starts[row])
        assert positions.ids[:, row, real].tolist() == ids_of(tokens)
        assert not positions.ids[:, row, ~real].any()
        assert (positions.next[row], positions.deltas[row, 0]) == (following, following - len(tokens))
        assert positions.for_transformers()[0, row, real].tolist() == list(range(len(tokens)))


@given(presets, prompts, prompts)
def test_two_turns_equal_one_prompt(preset, first, second):
    earlier = positions_of(preset, first)
    later = positions_of(preset, second, start=earlier.next)
    whole = positions_of(preset, first + second)
    assert torch.equal(torch.cat([earlier.ids, later.ids], 2), whole.ids)
    assert torch.equal(later.next, whole.next)


@pytest.mark.parametrize("preset", PRESETS)
def test_long_text_and_large_frames_equal_the_oracle(preset):
    prompt = [2049, Picture(90, 92), 2048, Clip(2, 94, 90), 1]
    assert positions_of(preset, prompt).ids[:, 0].tolist() == ids_of(oracle(preset, prompt)[0])


def test_packing():
    batch, bounds = pack("qwen3-vl", [A, [3]])
    positions = mrope.load("qwen3-vl").positions(batch, cu_seqlens=bounds)
    assert positions.for_transformers()[:, 0].tolist() == [[*row, 0, 1, 2] for row in [range(10), *A_IDS]]
    varlen = positions.varlen()
    assert varlen["cu_seq_lens_q"].tolist() == varlen["cu_seq_lens_k"].tolist() == [0, 10, 13]
    assert varlen["cu_seq_lens_q"].dtype == torch.int32
    assert varlen["max_length_q"] == varlen["max_length_k"] == 10


@given(presets, st.lists(prompts, min_size=1, max_size=4), media, st.booleans())
def test_packed_samples_equal_the_oracle_also_where_media_touch(preset, samples, edge, touching):
    samples = [[edge, *sample, edge] for sample in samples] if touching else samples
    batch, bounds = pack(preset, samples)
    positions = mrope.load(preset).positions(batch, list(range(len(samples))), bounds)
    for index, sample in enumerate(samples):
        tokens, following = oracle(preset, sample, index)
        own = positions.for_transformers()[:, 0, bounds[index] : bounds[index + 1]]
        assert own.tolist() == [list(range(len(tokens))), *ids_of(tokens)]
        assert (positions.next[index], positions.deltas[index, 0]) == (following, following - len(tokens))


def test_a_batch_that_says_it_is_packed_is_read_as_packed():
    batch, bounds = pack("qwen2-vl", [[2], A])
    positions = mrope.load("qwen2-vl").positions(batch | {"cu_seq_lens_q": torch.tensor(bounds)})
    assert positions.ids[:, 0, 2:].tolist() == A_IDS


def test_a_packed_row_may_end_in_padding():
    batch = {"input_ids": [[5] * 7], "attention_mask": [[1, 1, 1, 1, 1, 0, 0]]}
    positions = mrope.load("qwen2-vl").positions(batch, cu_seqlens=[0, 2, 7])
    assert positions.for_transformers()[:, 0].tolist() == [[0, 1, 0, 1, 2, 0, 0]] * 4


@given(presets, prompts, media, prompts, st.booleans(), st.data())
def test_truncation_keeps_the_first_columns_and_spares_later_rows(preset, head, last, other, left, data):
    tokens, _ = oracle(preset, [*head, last])
    kept = tokens[: data.draw(st.integers(len(kinds_of(preset, head)) + 1, len(tokens)))]
    kinds = [[token[0] for token in kept], kinds_of(preset, other)]
    batch = make_batch(preset, [[*head, last], other], left=left, kinds=kinds)
    positions = mrope.load(preset).positions(batch, truncated=True)
    real = batch["attention_mask"].bool()
    assert positions.ids[:, 0, real[0]].tolist() == ids_of(kept)
    assert positions.next[0] == 1 + np.max(ids_of(kept))
    assert positions.ids[:, 1, real[1]].tolist() == ids_of(oracle(preset, other)[0])


@pytest.mark.parametrize("placeholder", TOKEN_IDS[1:])
def test_token_types_outrank_a_sampled_placeholder(placeholder):
    batch = make_batch("qwen2.5-vl", [[*A, 3]])
    batch["input_ids"][0, 11] = placeholder
    assert mrope.load("qwen2.5-vl").positions(batch).ids[:, 0, 10:].tolist() == [[7, 8, 9]] * 3


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.tolist,
        torch.Tensor.numpy,
        list,
        lambda tensor: tensor if tensor.is_floating_point() else tensor.int(),
        lambda tensor: tensor.bfloat16() if tensor.is_floating_point() else tensor,
        lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
    ],
    ids=["lists", "numpy", "lists of tensors", "int32", "bf16", "strided"],
)
def test_any_container_gives_the_same_ids(preset, convert):
    batch = {key: convert(value) for key, value in make_batch(preset, MIXED).items()}
    assert torch.equal(mrope.load(preset).positions(batch).ids, positions_of(preset, *MIXED).ids)


def test_a_single_sequence_is_one_row():
    batch = {"input_ids": [TOKEN_IDS[kind] for kind in kinds_of("qwen2-vl", A)], "video_grid_thw": []}
    assert (
        mrope.load("qwen2-vl").positions(batch | {"image_grid_thw": [[1, 4, 6]]}).ids[:, 0].tolist() == A_IDS
    )


@pytest.mark.parametrize("shape", [(0, 0), (0, 5), (2, 0)])
def test_empty_batches(shape):
    positions = mrope.load("qwen3-vl").positions({"input_ids": torch.zeros(shape, dtype=torch.int64)}, 4)
    assert positions.ids.shape == (3, *shape)
    assert positions.deltas.shape == (shape[0], 1)
    assert positions.next.tolist() == [4] * shape[0]


def test_text_models_have_one_axis():
    batch = {"input_ids": [[1, 151_655, 3], [0, 4, 5]], "attention_mask": [[True] * 3, [False, True, True]]}
    positions = mrope.load("qwen3").positions(batch, [0, 7])
    assert positions.ids.tolist() == [[[0, 1, 2], [0, 7, 8]]]
    assert positions.for_transformers().tolist() == [[0, 1, 2], [0, 7, 8]]
    assert mrope.load({"model_type": "qwen3_vl_text"}).positions(batch).ids.shape == (3, 2, 3)


@pytest.mark.parametrize("preset", PRESETS)
def test_calls_share_nothing_with_the_batch_or_each_other(preset):
    scheme, batch = mrope.load(preset), make_batch(preset, MIXED)
    original = copy.deepcopy(batch)
    first = scheme.positions(batch)
    expected = first.ids.clone()
    first.ids.fill_(-1)
    first.mask.fill_(False)
    assert all(torch.equal(batch[key], original[key]) for key in original)
    assert torch.equal(scheme.positions(batch).ids, expected)


class CallCounter(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("preset", PRESETS)
def test_torch_calls_and_so_transfers_do_not_grow_with_rows_or_frames(preset):
    def count(rows, frames):
        batch = make_batch(preset, [[1]] + [[*A, Clip(frames, 4, 6), 1]] * rows)
        with CallCounter() as counter:
            mrope.load(preset).positions(batch)
        return counter.calls

    assert 0 < count(rows=1, frames=2) == count(rows=9, frames=30)


def test_results_go_to_the_device_of_input_ids_which_is_not_read():
    batch = make_batch("qwen3-vl", MIXED)
    positions = mrope.load("qwen3-vl").positions(batch | {"input_ids": batch["input_ids"].to("meta")})
    assert all(part.is_meta for part in (positions.ids, positions.next, positions.deltas, positions.mask))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_loader_workers():
    collate = partial(positions_of, "qwen3-vl")
    loader = torch.utils.data.DataLoader(
        MIXED, batch_size=None, collate_fn=collate, num_workers=1, multiprocessing_context="fork", timeout=30
    )
    assert [each.ids.tolist() for each in loader] == [collate(row).ids.tolist() for row in MIXED]
