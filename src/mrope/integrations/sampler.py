"""Batches that fill a packed row up to a number of tokens."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from mrope.positions.arrays import Array
from mrope.positions.limits import MAX_TOKENS
from mrope.spec.numbers import check_int

# Noise on the lengths gives other batches in each epoch. The first level that packs well enough counts.
_NOISE_LEVELS = (0.3, 0.1, 0.03, 0.0)
_BATCHES_FOR_A_SPARE = 200
_LARGEST = 2**63 - 1


class TokenBudgetSampler(Sampler[list[int]]):
    """A `batch_sampler` for `PackingCollator`. The samples of a batch have at most `max_tokens` together.

    `lengths` are the samples' numbers of tokens. An epoch has each sample once, and as many batches as any
    other, on every rank. `rank` and `num_replicas` default to those of `torch.distributed`. Each pass over
    the sampler is the next epoch, unless `set_epoch` says which.
    """

    def __init__(
        self,
        lengths: Iterable[int],
        max_tokens: int,
        *,
        seed: int = 0,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> None:
        self.max_tokens = check_int("max_tokens", max_tokens, 1, MAX_TOKENS)
        self.lengths = _read_lengths(lengths, self.max_tokens)
        self.seed, self.epoch = check_int("seed", seed, 0, _LARGEST), 0
        is_distributed = dist.is_available() and dist.is_initialized()
        if num_replicas is None:
            num_replicas = dist.get_world_size() if is_distributed else 1
        self.num_replicas = check_int("num_replicas", num_replicas, 1, _LARGEST)
        if rank is None and self.num_replicas > 1 and not is_distributed:
            raise ValueError("rank must be given with num_replicas, or torch.distributed be initialized")
        if rank is None:
            rank = dist.get_rank() if self.num_replicas > 1 else 0
        self.rank = check_int("rank", rank, 0, self.num_replicas - 1)

        fewest = len(self._pack(np.argsort(-self.lengths)))
        wanted = -(-(fewest + fewest // _BATCHES_FOR_A_SPARE) // self.num_replicas)
        self._batches_per_rank = min(wanted, len(self.lengths) // self.num_replicas)
        if self._batches_per_rank * self.num_replicas < fewest:
            raise ValueError(
                f"the samples must suffice to give {self.num_replicas} ranks equal numbers of batches; got "
                f"{len(self.lengths)} samples, which need {fewest} batches. Leave some out"
            )

    def __len__(self) -> int:
        return self._batches_per_rank

    def set_epoch(self, epoch: int) -> None:
        self.epoch = check_int("epoch", epoch, 0, _LARGEST)

    def __iter__(self) -> Iterator[list[int]]:
        random = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        count = self._batches_per_rank * self.num_replicas
        for noise in _NOISE_LEVELS:
            noisy = self.lengths * random.lognormal(0, noise, len(self.lengths))
            batches = self._pack(np.lexsort([random.random(len(noisy)), -noisy]))
            if len(batches) <= count:
                break
        while len(batches) < count:
            most = max(batches, key=len)
            batches.append(most[1::2])
            del most[1::2]
        for index in random.permutation(count)[self.rank :: self.num_replicas]:
            yield batches[index]

    def _pack(self, order: Array) -> list[list[int]]:
        """Best fit: each sample goes to the fullest batch that has room for it."""
        batches: list[list[int]] = []
        spaces: list[tuple[int, int]] = []  # Sorted, each with its batch.
        for sample, length in zip(order.tolist(), self.lengths[order].tolist(), strict=True):
            found = bisect_left(spaces, (length, 0))
            if found < len(spaces):
                space, batch = spaces.pop(found)
            else:
                space, batch = self.max_tokens, len(batches)
                batches.append([])
            batches[batch].append(sample)
            if space > length:
                insort(spaces, (space - length, batch))
        return batches


def _read_lengths(lengths: Iterable[int], max_tokens: int) -> Array:
    values = np.asarray(list(lengths) if isinstance(lengths, Iterable) else lengths)
    if values.ndim != 1 or not len(values) or values.dtype.kind not in "iu":
        raise ValueError(f"lengths must be a list of at least one integer; got {lengths!r:.80}")
    if (wrong := np.flatnonzero((values < 1) | (values > max_tokens))).size:
        raise ValueError(
            f"lengths must be from 1 to max_tokens={max_tokens}; got {values[wrong[0]]} for sample {wrong[0]}"
        )
    return values.astype(np.int64)
