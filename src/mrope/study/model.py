"""The small transformer. Its position encoding is all that differs between the runs of a task."""

from copy import deepcopy
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from mrope.positions.segments import Text, Video, place
from mrope.rotary import Rope, Table
from mrope.spec import YaRN
from mrope.spec.origin import rescale
from mrope.study.encodings import Encoding
from mrope.study.tasks import VOCABULARY, Task

WIDTH = 48


class Attention(nn.Module):
    """Every token sees the whole video and nothing else. A causal mask would give positions away."""

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key = nn.Linear(WIDTH, 2 * heads * head_dim)
        self.value = nn.Linear(WIDTH, heads * head_dim, bias=False)
        self.output = nn.Linear(heads * head_dim, WIDTH, bias=False)
        # Small weights and large biases: attention starts out led by position, not by content.
        nn.init.normal_(self.query_key.weight, std=0.02)
        nn.init.normal_(self.query_key.bias, std=0.3)

    def forward(
        self, states: Tensor, rope: Rope | None, table: Table | None, patches: int, first: int
    ) -> Tensor:
        """The new states of the tokens from `first` on. The video is the first `patches` tokens."""
        normed = _normalise(states)
        q, k = self.query_key(normed).unflatten(2, (2 * self.heads, -1)).chunk(2, 2)
        if rope is not None:
            q, k = rope(q, k, table)
        v = self.value(normed[:, :patches]).unflatten(2, (self.heads, -1))
        mixed = functional.scaled_dot_product_attention(
            *(each.transpose(1, 2) for each in (q[:, first:], k[:, :patches], v))
        )
        change: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        return states[:, first:] + change


class Model(nn.Module):
    """Reads a video and answers questions. Each question stands at the first position after the video."""

    def __init__(self, task: Task, encoding: Encoding, heads: int, head_dim: int) -> None:
        super().__init__()
        self.layout = encoding.layout
        self.rope = Rope(encoding.spec) if encoding.spec else None
        self.patches, self.first_words, self.second_words = (
            nn.Embedding(VOCABULARY, WIDTH) for _ in range(3)
        )
        self.layers = nn.ModuleList(Attention(heads, head_dim) for _ in range(task.layers))
        self.readout = nn.Linear(WIDTH, VOCABULARY)
        # Made last, so that one seed gives all encodings the same other weights.
        longest = max(video.tokens for video in task.tests().values())
        self.learned = nn.Embedding(longest + 1, WIDTH) if encoding.learned else None

    def table(self, video: Video, questions: int) -> Table | None:
        if self.rope is None:
            return None
        ids = self._ids(video).to(self.readout.weight.device)
        return self.rope.table(ids[..., _indices(video.tokens, questions, ids.device)])

    def with_yarn(self, trained: Video, tested: Video) -> Self | None:
        """A copy whose YaRN stretches the trained positions over the tested ones. None if it can't."""
        if self.rope is None:
            return None
        known, needed = (int(self._ids(video).max()) + 1 for video in (trained, tested))
        try:
            spec = rescale(self.rope.spec, YaRN(needed / known, known))
        except ValueError:  # YaRN needs the base, which frequencies that were given one by one lack.
            return None
        scaled = deepcopy(self)
        scaled.rope = Rope(spec)
        return scaled

    def _ids(self, video: Video) -> Tensor:
        return place([video, Text(1)], layout=self.layout).ids

    def forward(self, videos: Tensor, questions: Tensor, table: Table | None) -> tuple[Tensor, Tensor]:
        """The answers' logits, and the states that the last layer read them from."""
        text = self.first_words(questions[..., 0]) + self.second_words(questions[..., 1])
        states = torch.cat([self.patches(videos.flatten(1)), text], 1)
        patches = videos[0].numel()
        if self.learned is not None:
            states = states + self.learned(_indices(patches, text.shape[1], states.device))
        *earlier, last = self.layers
        for layer in earlier:
            states = layer(states, self.rope, table, patches, 0)
        return self.logits(last(states, self.rope, table, patches, patches)), states

    def logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self.readout(_normalise(states))
        return logits


def _indices(patches: int, questions: int, device: torch.device) -> Tensor:
    return torch.arange(patches + questions, device=device).clamp(max=patches)


def _normalise(states: Tensor) -> Tensor:
    return functional.layer_norm(states, (WIDTH,))
