"""Windows, beams, pruning and shards."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mrope
from mrope import Image, Text, Video, place
from tests.positions.prompts import (
    A,
    Picture,
    ids_of,
    make_batch,
    oracle,
    pack,
    positions_of,
    presets,
    prompts,
)

batches = st.lists(prompts, min_size=1, max_size=3)


def packed(preset, samples):
    batch, bounds = pack(preset, samples)
    return mrope.load(preset).positions(batch, cu_seqlens=bounds)


def with_generated(preset, rows, left, count):
    """The oracle's ids for the padded rows and `count` generated tokens."""
    real = make_batch(preset, rows, left=left)["attention_mask"].bool()
    real = torch.cat([real, torch.ones(len(rows), count, dtype=torch.bool)], 1)
    ids = torch.zeros(3, *real.shape, dtype=torch.int64)
    ids[:, real] = torch.tensor(ids_of([token for row in rows for token in oracle(preset, [*row, count])[0]]))
    return ids


def test_decoding_is_not_affected_by_another_prompt():
    scheme = mrope.load("qwen3-vl")
    first = scheme.positions(make_batch("qwen3-vl", [A]))
    scheme.positions(make_batch("qwen3-vl", [[1, Picture(8, 12)]]))
    assert first.window(10, 11).tolist() == [[[7]]] * 3


def test_a_window_runs_into_generated_tokens():
    assert positions_of("qwen2-vl", A).window(8, 13).tolist() == [[[5, 6, 7, 8, 9]]] * 3


@given(presets, batches, st.booleans(), st.data())
def test_any_window_and_any_columns(preset, rows, left, data):
    positions, expected = positions_of(preset, *rows, left=left), with_generated(preset, rows, left, 9)
    column = st.integers(0, expected.shape[2] - 1)
    begin, end = sorted(data.draw(st.tuples(column, column)))
    assert torch.equal(positions.window(begin, end), expected[:, :, begin:end])
    assert torch.equal(positions.at([end, begin]), expected[:, :, [end, begin]])
    own = torch.tensor([data.draw(st.tuples(column, column)) for _ in rows])
    assert torch.equal(positions.at(own), expected.gather(2, own.expand(3, -1, -1)))


def test_beams_repeat_each_row_in_place():
    positions = positions_of("qwen2-vl", A, [1, Picture(8, 8), 1])
    assert positions.repeat(2).deltas.flatten().tolist() == [-3, -3, -12, -12]


@given(presets, batches, st.data())
def test_selected_rows_equal_a_batch_of_those_rows(preset, rows, data):
    order = data.draw(st.permutations([*range(len(rows)), data.draw(st.integers(0, len(rows) - 1))]))
    selected = positions_of(preset, *rows).select(order)
    rebuilt = positions_of(preset, *(rows[row] for row in order))
    assert torch.equal(selected.for_transformers(), rebuilt.for_transformers())
    assert torch.equal(selected.next, rebuilt.next)
    assert torch.equal(selected.deltas, rebuilt.deltas)


def test_pruned_video_tokens_leave_the_rest_in_place():
    positions = place([Text(1), Video(2, 2, 2, time_step=2), Text(2)])
    pruned = positions.keep([1, 1, 1, 1, 1, 0, 0, 0, 1, 1, 1])
    assert pruned.ids[:, 0, 5:].T.tolist() == [[3, 2, 2], [4, 4, 4], [5, 5, 5]]
    assert (pruned.next.item(), pruned.deltas.item()) == (6, -2)
    assert pruned.for_transformers()[0, 0].tolist() == list(range(8))


@given(presets, batches, st.booleans(), st.integers(0, 99))
def test_any_subset_of_padded_rows(preset, rows, left, seed):
    positions = positions_of(preset, *rows, left=left)
    real = make_batch(preset, rows, left=left)["attention_mask"].bool()
    kept = torch.rand(real.shape, generator=torch.Generator().manual_seed(seed)) < 0.6
    pruned = positions.keep(kept)
    assert pruned.ids.shape[2] == (kept & real).sum(1).max()
    for row, prompt in enumerate(rows):
        tokens, following = oracle(preset, prompt)
        survivors = [token for token, keep in zip(tokens, kept[row, real[row]], strict=True) if keep]
        gap = [0] * (pruned.ids.shape[2] - len(survivors))
        expected = [gap + axis for axis in [list(range(len(survivors))), *ids_of(survivors)]]
        assert pruned.for_transformers()[:, row].tolist() == expected
        assert (pruned.next[row], pruned.deltas[row, 0]) == (following, following - len(survivors))


def test_pruning_moves_the_bounds_of_packed_samples():
    pruned = packed("qwen2-vl", [A, [3]]).keep([1, 0, 0, 0, 0, 0, 0, 1, 0, 1, 0, 1, 1])
    assert pruned.for_transformers()[:, 0].tolist() == [
        [0, 1, 2, 0, 1],
        [0, 2, 6, 1, 2],
        [0, 3, 6, 1, 2],
        [0, 4, 6, 1, 2],
    ]
    assert pruned.varlen()["cu_seq_lens_q"].tolist() == [0, 3, 5]
    assert pruned.deltas.tolist() == [[4], [1]]


@pytest.mark.parametrize(("evicted", "span"), [(Image(2, 3), 3), (Video(4, 2, 3, time_step=2), 7)])
def test_the_gap_left_by_eviction_is_the_span_and_not_the_token_count(evicted, span):
    survivors = place([Text(2), evicted, Text(2)]).keep([1, 1] + [0] * evicted.tokens + [1, 1])
    assert (survivors.ids - place([Text(4)]).ids).tolist() == [[[0, 0, span, span]]] * 3


def test_zigzag_takes_a_part_from_each_end():
    ids, columns = positions_of("qwen2-vl", [*A, 2]).shard(0, 2, zigzag=True)
    assert columns.tolist() == [0, 1, 2, 9, 10, 11]
    assert ids[2, 0].tolist() == [0, 1, 2, 6, 7, 8]


@pytest.mark.parametrize("zigzag", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 3, 6])
def test_shards_cover_each_row_once(ranks, zigzag):
    positions = positions_of("qwen2-vl", [*A, Picture(6, 8), 2], A)
    parts = torch.arange(24).chunk(2 * ranks)
    for rank in range(ranks):
        ids, columns = positions.shard(rank, ranks, zigzag=zigzag)
        own = (rank, -1 - rank) if zigzag else (2 * rank, 2 * rank + 1)
        assert columns.tolist() == [column for part in own for column in parts[part].tolist()]
        assert torch.equal(ids, positions.ids[:, :, columns])


def test_zigzag_cuts_each_packed_sample():
    positions = packed("qwen2-vl", [[*A, 2], [4]])
    assert positions.shard(0, 2, zigzag=True)[1].tolist() == [0, 1, 2, 9, 10, 11, 12, 15]
    assert positions.shard(1, 2, zigzag=True)[1].tolist() == [3, 4, 5, 6, 7, 8, 13, 14]
    assert positions.shard(1, 2)[1].tolist() == list(range(8, 16))


def test_to_moves_every_part():
    moved = packed("qwen2-vl", [A, [2]]).to("meta")
    assert all(part.is_meta for part in (moved.ids, moved.next, moved.deltas, moved.cu_seqlens))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda positions: positions.window(-1, 2), "begin must"),
        (lambda positions: positions.window(3, 2), "end must"),
        (lambda positions: positions.window(0, 2**40), "end must"),
        (lambda positions: positions.at([-1]), "columns must be from 0"),
        (lambda positions: positions.at([[1]] * 3), r"columns must have shape \[n\] or \[2, n\]"),
        (lambda positions: positions.select([2]), "rows must be from 0 to 1; got 2"),
        (lambda positions: positions.select([True, False]), "rows must hold integers"),
        (lambda positions: positions.select(1), "rows must be a list"),
        (lambda positions: positions.repeat(0), "times must"),
        (lambda positions: positions.repeat(2**28), "times must"),
        (lambda positions: positions.keep([1] * 10), r"kept must have shape \[2, 10\]"),
        (lambda positions: positions.keep([list(range(10))] * 2), "kept must hold 0 or 1; got 2"),
        (lambda positions: positions.shard(2, 2), "rank must"),
        (lambda positions: positions.shard(0, 2, zigzag=True), "divide by 4 for 2 ranks; got 10"),
        (lambda positions: positions.varlen(), "cu_seqlens"),
    ],
)
def test_bad_arguments(use, message):
    with pytest.raises(ValueError, match=message):
        use(positions_of("qwen2-vl", A, [4]))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda positions: positions.window(8, 17), "one sample a row"),
        (lambda positions: positions.at([16]), "one sample a row"),
        (lambda positions: positions.repeat(2), "one sample a row"),
        (lambda positions: positions.shard(0, 2, zigzag=True), "sample 1 must divide by 4 .*got 10"),
    ],
)
def test_what_a_packed_row_cannot_do(use, message):
    with pytest.raises(ValueError, match=message):
        use(packed("qwen2-vl", [[4], A, [2]]))
