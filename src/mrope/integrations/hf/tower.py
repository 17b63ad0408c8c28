"""Each distinct image, frame or tile goes through the vision tower once, and a long video in pieces.

Every tower attends within one frame only, and places all frames alike, so a frame's features depend on its
own pixels alone.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from mrope.integrations.hf.inputs import setting
from mrope.integrations.hf.obstacles import why_not_repeated, why_not_tower
from mrope.integrations.hf.overrides import Override, by_name
from mrope.integrations.hf.state import TowerSettings
from mrope.rotary.internals import is_transformed

# Enough to keep the matrix products at full speed.
PATCHES = {"cpu": 8192, "cuda": 32_768}
_VALUES_IN_A_PATCH = 3 * 16**2  # Near enough, for towers that cut their own.
_GRIDS, _PATCH_MASK = "grid_thw", "patch_attention_mask"
_SAMPLED_VALUES = 1024
_MOST_COMPARED = 8  # Or many frames that differ only in a corner would take quadratic time.
_ONE_ROW_DIMS = 5  # PaddleOCR-VL takes `[1, patches, 3, side, side]`.
Features = dict[Hashable, Any]  # For each frame that was encoded, its part of the tower's output.


class _Frame(NamedTuple):
    pixels: Tensor
    sides: tuple[int, ...]  # Its grid, if the tower takes patches.
    mask: Tensor | None

    @property
    def patches(self) -> int:
        return len(self.pixels) if self.sides else self.pixels.numel() // _VALUES_IN_A_PATCH


class DistinctFrames(Override):
    _mrope: TowerSettings
    optional = True

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        stock, settings = super().forward, self._mrope  # type: ignore[misc]
        if not settings.deduplicate or is_tracing() or is_transformed():
            return stock(*args, **kwargs)
        inputs, name = by_name(self, args, dict(kwargs)), self._arguments[0]
        frames = _split_frames(self, inputs)
        if settings.remembered is not None and frames:
            return _encode_remembering(stock, inputs, name, frames, settings.remembered)
        keys = _first_equal(frames)
        distinct: dict[Hashable, _Frame] = dict(zip(keys, frames, strict=True))
        pieces = _cut(distinct)
        in_pieces = len(pieces) > 1 and not why_not_repeated(self)
        if (not in_pieces and len(distinct) == len(frames)) or why_not_tower(self):
            return stock(*args, **kwargs)
        if in_pieces:
            return _encode_in_pieces(stock, inputs, name, frames, keys, pieces)
        features = _encode(stock, inputs, name, distinct)
        return _join_output([features[key] for key in keys])


@contextmanager
def remembering(model: nn.Module, features: Features) -> Iterator[None]:
    """Keep in `features` what the frozen tower of a patched model gives, and use it again in later calls."""
    settings = {tower: tower._mrope for tower in towers_of(model)}
    try:
        for tower, own in settings.items():
            vars(tower)["_mrope"] = replace(own, deduplicate=True, remembered=features)
        yield
    finally:
        for tower, own in settings.items():
            vars(tower)["_mrope"] = own


def towers_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, DistinctFrames)]


def _split_frames(tower: Any, inputs: dict[str, Any]) -> list[_Frame]:
    """None at all for a call that says more about its pixels than we can split, or wants more back."""
    name = tower._arguments[0]
    pixels, grids, mask = inputs[name], inputs.get(_GRIDS), inputs.get(_PATCH_MASK)
    has_more = any(isinstance(inputs[key], Tensor) for key in inputs.keys() - {name, _GRIDS, _PATCH_MASK})
    wants_weights = setting(tower, inputs, "output_attentions")
    wants_tuple = not setting(tower, inputs, "return_dict")
    if has_more or wants_weights or wants_tuple or pixels.requires_grad or not pixels.numel():
        return []
    if grids is None:
        masks = [None] * len(pixels) if mask is None else mask.split(1)
        return [_Frame(tile, (), own) for tile, own in zip(pixels.split(1), masks, strict=True)]
    sides = [(1, height, width) for frames, height, width in grids.tolist() for _ in range(frames)]
    patches = [height * width for _, height, width in sides]
    pixels = pixels[0] if pixels.dim() == _ONE_ROW_DIMS else pixels
    if sum(patches) != len(pixels):
        return []
    return [_Frame(part, own, None) for part, own in zip(pixels.split(patches), sides, strict=True)]


def _first_equal(frames: list[_Frame]) -> list[int]:
    """For each frame, the number of the first one that equals it."""
    if len(frames) < 2:
        return list(range(len(frames)))
    # A few values tell most frames apart, and reach the host in one transfer.
    flat = (frame.pixels.flatten() for frame in frames)
    sums = torch.stack([x[:: len(x) // _SAMPLED_VALUES | 1].sum(dtype=torch.float32) for x in flat]).tolist()
    alike: dict[Hashable, list[int]] = {}
    firsts = []
    for index, frame in enumerate(frames):
        earlier = alike.setdefault((frame.sides, sums[index]), [])
        first = next(
            (other for other in earlier[-_MOST_COMPARED:] if _are_equal(frame, frames[other])), index
        )
        if first == index:
            earlier.append(index)
        firsts.append(first)
    return firsts


def _are_equal(a: _Frame, b: _Frame) -> bool:
    return torch.equal(a.pixels, b.pixels) and (
        a.mask is None or b.mask is None or torch.equal(a.mask, b.mask)
    )


def _digest(frame: _Frame) -> Hashable:
    parts = [frame.pixels] if frame.mask is None else [frame.pixels, frame.mask]
    return frame.sides, digest_tensors(parts)


def digest_tensors(tensors: Any) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().flatten().contiguous().view(torch.uint8).cpu().numpy())
    return digest.hexdigest()


def _cut(frames: dict[Hashable, _Frame]) -> list[dict[Hashable, _Frame]]:
    """With gradients, every piece's activations would be kept anyway."""
    if torch.is_grad_enabled() or not frames:
        return [frames] if frames else []
    pieces: list[dict[Hashable, _Frame]] = []
    free = 0
    for key, frame in frames.items():
        if frame.patches > free or not pieces:
            pieces.append({})
            free = PATCHES.get(frame.pixels.device.type, PATCHES["cpu"])
        pieces[-1][key] = frame
        free -= frame.patches
    return pieces


def _encode(
    stock: Callable[..., Any], inputs: dict[str, Any], name: str, frames: dict[Hashable, _Frame]
) -> Features:
    pixels, sides, masks = zip(*frames.values(), strict=True)
    own = {name: torch.cat(pixels)[None] if inputs[name].dim() == _ONE_ROW_DIMS else torch.cat(pixels)}
    if inputs.get(_GRIDS) is not None:
        own[_GRIDS] = inputs[_GRIDS].new_tensor(sides)
    if inputs.get(_PATCH_MASK) is not None:
        own[_PATCH_MASK] = torch.cat(masks)
    return dict(zip(frames, _split_output(stock(**inputs | own), list(map(len, pixels))), strict=True))


def _encode_remembering(
    stock: Callable[..., Any], inputs: dict[str, Any], name: str, frames: list[_Frame], features: Features
) -> Any:
    keys = list(map(_digest, frames))
    for piece in _cut({key: frame for key, frame in zip(keys, frames, strict=True) if key not in features}):
        features.update(_encode(stock, inputs, name, piece))
    return _join_output([features[key] for key in keys])


def _encode_in_pieces(
    stock: Callable[..., Any],
    inputs: dict[str, Any],
    name: str,
    frames: list[_Frame],
    keys: list[int],
    pieces: list[dict[Hashable, _Frame]],
) -> Any:
    """Each piece's features go straight into the whole output. Joining them would hold all of them twice."""
    sizes, output = [len(frame.pixels) for frame in frames], None
    slots: dict[Hashable, list[Any]] = defaultdict(list)
    for piece in pieces:
        for key, features in _encode(stock, inputs, name, piece).items():
            if output is None:
                output = _enlarged(features, sum(sizes), sizes[0])
                for own, slot in zip(keys, _split_output(output, sizes), strict=True):
                    slots[own].append(slot)
            for slot in slots[key]:
                _map_outputs(Tensor.copy_, [slot, features])
    return output


def _enlarged(output: Any, total: int, own: int) -> Any:
    """Empty tensors for the output on `total` rows of pixels, from that on `own` rows."""
    return _map_outputs(lambda x: x.new_empty(len(x) * total // own, *x.shape[1:]), [output])


def _split_output(output: Any, sizes: list[int]) -> Sequence[Any]:
    """Each tensor of the output has rows in proportion to a frame's rows of pixels."""
    if output is None:
        return [None] * len(sizes)
    if isinstance(output, Tensor):
        return torch.split(output, [size * len(output) // sum(sizes) for size in sizes])
    values = output.values() if isinstance(output, dict) else output
    parts = [_split_output(value, sizes) for value in values]
    return [_like(output, [part[index] for part in parts]) for index in range(len(sizes))]


def _join_output(parts: Sequence[Any]) -> Any:
    return _map_outputs(lambda *tensors: torch.cat(tensors), parts)


def _map_outputs(function: Callable[..., Tensor], outputs: Sequence[Any]) -> Any:
    """Apply `function` to the tensors that stand at the same place in each output."""
    if outputs[0] is None:
        return None
    if isinstance(outputs[0], Tensor):
        return function(*outputs)
    rows = (each.values() if isinstance(each, dict) else each for each in outputs)
    return _like(outputs[0], [_map_outputs(function, column) for column in zip(*rows, strict=True)])


def _like(container: Any, values: list[Any]) -> Any:
    if isinstance(container, dict):
        return type(container)(**dict(zip(container, values, strict=True)))
    return type(container)(values)
