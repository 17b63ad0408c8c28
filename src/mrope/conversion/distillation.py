"""A model on a new scheme learns to compute what it computed on its old one."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mrope.conversion.samples import Sample
from mrope.integrations.hf.patch import patch
from mrope.integrations.hf.state import thinker_of
from mrope.positions.result import Positions
from mrope.schemes import Scheme

_TRAINED = ("q_proj", "k_proj")  # Positions act on nothing else.
_LEARNING_RATE = 2e-3  # As a share of each weight's own size, so that it suits any model.
_WARM_UP_STEPS = 10
_HIDDEN_LOSS_WEIGHT = 10


@dataclass(frozen=True)
class Agreement:
    """Of a converted model with its original, over the text after the pictures."""

    same_token: float  # The share of places at which both find the same next token likeliest.
    divergence: float  # Kullback-Leibler, in nats a token.


def trained_weights(model: Any) -> dict[str, nn.Parameter]:
    decoder = thinker_of(model).get_decoder()
    return {name: weight for name, weight in decoder.named_parameters() if name.split(".")[-2] in _TRAINED}


class Distillation:
    """The student shares all weights with the teacher but those that it trains."""

    def __init__(self, teacher: Any, scheme: Scheme, steps: int) -> None:
        own = set(map(id, trained_weights(teacher.requires_grad_(False)).values()))
        shared = {id(weight): weight for weight in teacher.parameters() if id(weight) not in own}
        self.teacher, self.student = teacher, patch(copy.deepcopy(teacher, shared), scheme)
        self.steps, self.done = steps, 0
        self._weights = {name: x.requires_grad_() for name, x in trained_weights(self.student).items()}
        # Most updates are too small for bfloat16 to hold.
        self.masters = {name: x.detach().to(torch.float32, copy=True) for name, x in self._weights.items()}
        sizes = [master.square().mean().sqrt().item() for master in self.masters.values()]
        groups = [{"params": [x], "size": size} for x, size in zip(self.masters.values(), sizes, strict=True)]
        self._optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)

    def step(self, sample: Sample, positions: Positions | None) -> float:
        """Train on one sample, which the student sees at `positions`. Returns the divergence."""
        expected, found = self._run(sample, positions, output_hidden_states=True)
        divergence = _divergence(expected.logits, found.logits)
        # Each layer's error at every token says far more than the logits of a few.
        pairs = zip(expected.hidden_states[1:], found.hidden_states[1:], strict=True)
        errors = torch.stack([_relative_error(*pair) for pair in pairs])
        loss = divergence + _HIDDEN_LOSS_WEIGHT * (errors.mean() + errors[..., -sample.scored :].mean())
        if not loss.isfinite():
            raise ValueError(f"the loss must stay finite; got {loss.item()} in step {self.done + 1}")
        gradients = torch.autograd.grad(loss, list(self._weights.values()), allow_unused=True)
        for master, gradient in zip(self.masters.values(), gradients, strict=True):
            master.grad = None if gradient is None else gradient.float()
        nn.utils.clip_grad_norm_(self.masters.values(), 1.0)
        schedule = min((self.done + 1) / _WARM_UP_STEPS, 1) * (1 - self.done / self.steps)
        for group in self._optimizer.param_groups:
            group["lr"] = _LEARNING_RATE * schedule * group["size"]
        self._optimizer.step()
        self._copy_masters()
        self.done += 1
        return divergence.item()

    @torch.no_grad()
    def agreement(self, samples: Sequence[Sample]) -> Agreement:
        same = divergence = 0.0
        for sample in samples:
            expected, found = (outputs.logits for outputs in self._run(sample, None))
            same += (expected.argmax(-1) == found.argmax(-1)).sum().item()
            divergence += _divergence(expected, found).item() * sample.scored
        tokens = sum(sample.scored for sample in samples)
        return Agreement(round(same / tokens, 4), round(divergence / tokens, 4))

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done, "masters": self.masters, "optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = state["done"]
        for name, master in self.masters.items():
            master.copy_(state["masters"][name])
        self._optimizer.load_state_dict(state["optimizer"])
        self._copy_masters()

    def _run(self, sample: Sample, positions: Positions | None, **options: Any) -> tuple[Any, Any]:
        inputs = {**sample.inputs, **options, "use_cache": False, "logits_to_keep": sample.scored}
        with torch.no_grad():
            expected = self.teacher(**inputs)
        return expected, self.student(**inputs, positions=positions)

    @torch.no_grad()
    def _copy_masters(self) -> None:
        for name, master in self.masters.items():
            self._weights[name].copy_(master)


def _divergence(expected: Tensor, found: Tensor) -> Tensor:
    target, log_probabilities = (logits[0].float().log_softmax(-1) for logits in (expected, found))
    return nn.functional.kl_div(log_probabilities, target, reduction="batchmean", log_target=True)


def _relative_error(expected: Tensor, found: Tensor) -> Tensor:
    """Relative to both, or a token at which only one has a huge activation would outweigh all others."""
    expected, found = expected.float().flatten(2), found.float().flatten(2)
    size = (expected.square() + found.detach().square()).sum(-1) / 2
    return (found - expected).square().sum(-1) / size.clamp(min=1e-12)
