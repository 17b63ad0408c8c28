"""Recurrent layers in a row of segments. Each segment starts afresh, or from the state after its prefix."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

from mrope.integrations.hf.overrides import Override
from mrope.integrations.hf.segments import VARLEN, Segments


class Recurrent(Override):
    """A module whose state or convolution would carry one segment into the next.

    It is split above `forward`, so that a `forward` that someone puts on the instance gets segments too.
    """

    layer_idx: int

    def __call__(self, *args: Any, segments: Segments | None = None, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        if segments is None:
            return call(*args, **kwargs)
        kwargs = {name: value for name, value in kwargs.items() if name not in VARLEN}
        if segments.unmasked and "attention_mask" in kwargs:
            kwargs["attention_mask"] = None
        if segments.rows is None:
            return _call_by_sample(call, segments, args, kwargs)
        return _call_by_branch(call, self.layer_idx, segments, *args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_by_sample(call: Any, segments: Segments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    shape = (args[0] if args else kwargs["hidden_states"]).shape[:2]

    def split(value: Any) -> Sequence[Any]:
        if isinstance(value, Tensor) and value.shape[:2] == shape:
            return torch.split(value.flatten(0, 1)[None], list(segments.lengths), dim=1)
        return [value] * len(segments.lengths)

    positional = [split(value) for value in args]
    named = {name: split(value) for name, value in kwargs.items()}
    outputs = [
        call(*(parts[index] for parts in positional), **{name: named[name][index] for name in named})
        for index in range(len(segments.lengths))
    ]
    return torch.unflatten(torch.cat(outputs, dim=1)[0], 0, shape)


class _State(LinearAttentionLayer):
    """A cache layer that overwrites nothing, so that branches and their gradients can go through it."""

    def __init__(self, earlier: "_State | None") -> None:
        super().__init__()
        self.record_past = True  # Or the model would update the convolution of a lone token in place.
        if earlier is not None:
            self.conv_states[0] = earlier.conv_states[0]
            self.recurrent_states[0] = earlier.recurrent_states[0]
            self.has_previous_state[0] = True

    def update_conv_state(self, conv_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        conv_kernel_size = kwargs["conv_kernel_size"]
        before = self.conv_states[0]
        if before is None:
            before = conv_states.new_zeros(*conv_states.shape[:2], conv_kernel_size)
        joined = torch.cat([before, conv_states], dim=-1)
        self.conv_states[0] = joined[..., -conv_kernel_size:].clone()
        return joined

    def update_recurrent_state(self, recurrent_states: Any, *args: Any, **kwargs: Any) -> Any:
        self.recurrent_states[0] = recurrent_states
        return recurrent_states


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_by_branch(
    call: Any, layer: int, segments: Segments, hidden_states: Tensor, **kwargs: Any
) -> Tensor:
    rows = segments.rows
    assert rows is not None
    cache_name = "cache_params" if "cache_params" in kwargs else "cache"  # The first is that of 5.17.
    cache = kwargs.pop(cache_name, None)
    begins = [0, *accumulate(segments.lengths)]
    continues = dict(zip(begins, rows.prefix_ends, strict=False))
    # A segment is cut wherever another branches off, so that the state there is at hand.
    cuts = sorted({*begins, *rows.prefix_ends, *rows.ends})
    pieces = torch.split(hidden_states, [end - begin for begin, end in pairwise(cuts)], dim=1)
    states: dict[int, Any] = {0: None}
    outputs = []
    for (begin, end), piece in zip(pairwise(cuts), pieces, strict=True):
        states[end] = _State(states[continues.get(begin, begin)])
        outputs.append(call(piece, **{cache_name: Cache(layers=[states[end]] * (layer + 1))}, **kwargs))
    if cache is not None:
        _fill(cache, layer, [states[end] for end in rows.ends], rows.places.shape[1])
    return torch.cat(outputs, dim=1)


def _fill(cache: Any, layer: int, states: list[Any], width: int) -> None:
    """Leave in the caller's cache the state after each row."""
    last_inputs = torch.cat([state.conv_states[0] for state in states])
    kernel = last_inputs.shape[-1]
    # The cache counts the columns that it gets, and keeps the last.
    inputs = torch.nn.functional.pad(last_inputs, (width - kernel, 0))
    cache.update_conv_state(inputs, layer, conv_kernel_size=kernel)
    cache.update_recurrent_state(torch.cat([state.recurrent_states[0] for state in states]), layer)
