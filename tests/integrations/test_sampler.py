"""`TokenBudgetSampler` fills rows, loses no sample, and keeps ranks in step."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mrope
from examples import tiny
from mrope import TokenBudgetSampler
from tests.integrations.models import IMAGE, VIDEO, stock


def images_and_videos(count, videos):
    random = np.random.default_rng(0)
    pictures = np.where(
        random.random(count) < videos, random.integers(8, 49, count) * 128, random.integers(64, 1281, count)
    )
    return pictures + random.lognormal(5, 0.7, count).astype(int).clip(max=2000)


@pytest.mark.parametrize("videos", [0.05, 0.3, 0.7])
@pytest.mark.parametrize("max_tokens", [8192, 32_768])
def test_rows_are_at_least_98_percent_full(videos, max_tokens):
    lengths = images_and_videos(5000, videos)
    batches = list(TokenBudgetSampler(lengths, max_tokens))
    assert max(lengths[batch].sum() for batch in batches) <= max_tokens
    assert lengths.sum() >= 0.98 * max_tokens * len(batches)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 50), min_size=12, max_size=60), st.integers(100, 400), st.integers(1, 4))
def test_ranks_get_equal_numbers_of_batches_and_each_sample_once(lengths, max_tokens, ranks):
    samplers = [TokenBudgetSampler(lengths, max_tokens, rank=n, num_replicas=ranks) for n in range(ranks)]
    for _ in range(2):
        shares = [list(sampler) for sampler in samplers]
        assert {len(share) for share in shares} == {len(samplers[0])}
        batches = [batch for share in shares for batch in share]
        assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
        assert all(0 < sum(lengths[index] for index in batch) <= max_tokens for batch in batches)


def test_the_seed_and_the_epoch_decide_the_batches():
    lengths = images_and_videos(2000, 0.3)
    sampler = TokenBudgetSampler(lengths, 8192, seed=1)
    first, second = list(sampler), list(sampler)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 4
    assert first != list(TokenBudgetSampler(lengths, 8192, seed=2))
    resumed = TokenBudgetSampler(torch.from_numpy(lengths), 8192, seed=1)
    resumed.set_epoch(1)
    assert list(resumed) == second


def test_a_loader_gives_rows_within_the_budget():
    model = stock().cpu()
    samples = [tiny.sample(model, n, VIDEO if n % 3 else IMAGE) for n in range(1, 13)]
    lengths = [sample["input_ids"].shape[1] for sample in samples]
    sampler, collator = TokenBudgetSampler(lengths, 128), mrope.PackingCollator(model.config)
    loader = torch.utils.data.DataLoader(samples, batch_sampler=sampler, collate_fn=collator)
    widths = [batch["input_ids"].shape[1] for batch in loader]
    assert (len(widths), sum(widths)) == (len(loader), sum(lengths))
    assert max(widths) <= 128


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([], {}, "at least one integer"),
        ([1.5], {}, "at least one integer"),
        (7, {}, "at least one integer"),
        ([3, 11], {}, "got 11 for sample 1"),
        ([0], {}, "got 0 for sample 0"),
        ([3], {"seed": -1}, "seed"),
        ([3, 3], {"num_replicas": 2}, "rank must be given"),
        ([3, 3], {"num_replicas": 2, "rank": 2}, "rank must be an integer from 0 to 1"),
        ([9, 9, 9], {"num_replicas": 2, "rank": 0}, "3 samples, which need 3 batches"),
    ],
)
def test_bad_arguments(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        TokenBudgetSampler(lengths, 10, **options)
