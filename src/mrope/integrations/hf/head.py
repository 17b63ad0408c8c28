"""Telling the decoder which of its outputs the model's head is about to read.

The head does not hand its labels down, and a replaced `forward` may drop any argument that we add. So they
are kept for the thread while the head runs.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mrope.integrations.hf.overrides import Override, stock_class

IGNORED = -100  # The label that the loss leaves out.


class _Running(threading.local):
    def __init__(self) -> None:
        self.labels: Any = None
        self.shift_labels: Any = None
        self.has_other_head = False
        self.is_generating = False


_running = _Running()


class Head(Override):
    """Trainers replace `forward` on the instance, and others call it directly, so both ways are watched."""

    optional = True
    outlives_patch = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return run_head(self, super().__call__, args, kwargs)  # type: ignore[misc]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = stock_class(self).forward
        return run_head(self, lambda *args, **kwargs: forward(self, *args, **kwargs), args, kwargs)


def run_head(head: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not isinstance(head, Head):
        return run(*args, **kwargs)
    named = dict(zip(head._arguments, args, strict=False)) | kwargs
    labels, shift_labels = named.get("labels"), named.get("shift_labels")
    has_other_head = not hasattr(head, "generate")
    if labels is None and shift_labels is None and not has_other_head:
        return run(*args, **kwargs)
    before = _running.labels, _running.shift_labels, _running.has_other_head
    try:
        _running.labels, _running.shift_labels, _running.has_other_head = labels, shift_labels, has_other_head
        return run(*args, **kwargs)
    finally:
        _running.labels, _running.shift_labels, _running.has_other_head = before


@contextmanager
def generating() -> Iterator[None]:
    before, _running.is_generating = _running.is_generating, True
    try:
        yield
    finally:
        _running.is_generating = before


def why_padding_counts(real: Tensor) -> str | None:
    """Why the running head needs the stock outputs at the padding of a batch, or None."""
    if _running.has_other_head:
        return "the model's head is not a language model's, and may read padded positions"
    if _running.is_generating and not real[:, -1].all():
        return "generate goes on from a padded position"
    is_shifted = _running.shift_labels is not None
    labels = _running.shift_labels if is_shifted else _running.labels
    if labels is None:
        return None
    if not isinstance(labels, Tensor) or labels.shape != real.shape:
        return "the labels have another shape than the padded batch"
    is_read = labels.to(real.device) != IGNORED
    if not is_shifted:
        is_read = torch.nn.functional.pad(is_read[:, 1:], (0, 1))
    return "a label is predicted from a padded position" if (is_read & ~real).any() else None
