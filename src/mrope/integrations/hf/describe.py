"""`describe`: the scheme that a model runs on, and which fast paths it takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mrope.integrations.hf.internals import accelerate_hook
from mrope.integrations.hf.patch import find_root
from mrope.integrations.hf.state import find_decoder, patch_of
from mrope.schemes import Scheme, load

_PATHS = ("text attention", "vision attention", "qk norm", "packed attention")
_SAVINGS = ("dropped padding", "shared prefixes", "equal frames", "prefill in pieces")


@dataclass(frozen=True)
class FastPath:
    """It is on if every layer takes it. Results are the same either way."""

    on: bool
    reason: str = ""


@dataclass(frozen=True)
class Description:
    patched: bool
    scheme: Scheme
    differences: tuple[str, ...]  # From the scheme that `unpatch` goes back to.
    fast_paths: Mapping[str, FastPath]
    latest_call: str | None = None  # How many tokens of the latest batch were computed, and why no fewer.
    prune_video: float = 0.0

    def __str__(self) -> str:
        scheme = "another than the model's own" if self.differences else "the model's own"
        lines = [f"scheme: {scheme}", *(f"  {line}" for line in self.differences)]
        lines += [
            f"{name}: {'on' if path.on else f'off; {path.reason}'}" for name, path in self.fast_paths.items()
        ]
        if self.prune_video:
            lines.append(
                f"pruned video: {self.prune_video:.0%} of its tokens are dropped, which changes results"
            )
        if self.latest_call is not None:
            lines.append(f"latest call: {self.latest_call}")
        return "\n".join(lines)


def describe(model: nn.Module) -> Description:
    """What `patch` has done to `model`, as things stand now: a hook that is added later can change it."""
    root = find_root(model)
    patch = patch_of(root)
    if patch is None:
        off = FastPath(False, "the model is not patched")
        return Description(False, load(root.config), (), dict.fromkeys(_PATHS + _SAVINGS, off))
    from mrope.integrations.hf.attention import TextAttention, VisionAttention, why_masked, why_needs_mask
    from mrope.integrations.hf.obstacles import (
        why_not_decoder,
        why_not_modules,
        why_not_repeated,
        why_not_shared,
        why_not_tower,
    )
    from mrope.integrations.hf.tower import towers_of

    modules = dict(root.named_modules())
    text, vision = (
        {path: x for path, x in modules.items() if isinstance(x, kind)}
        for kind in (TextAttention, VisionAttention)
    )
    decoder = find_decoder(root)[1]
    obstacles = _attention_obstacles(text) | _attention_obstacles(vision)
    normed = {path: module for path, module in (text | vision).items() if module._mrope.has_norm}
    masked = why_masked(decoder)
    reasons = (
        {path: obstacles[path] for path in text},
        {path: obstacles[path] for path in vision},
        {path: obstacles[path] or module._mrope.why_not_norm(module) for path, module in normed.items()},
        {path: masked or why_needs_mask(module) for path, module in text.items()},
    )
    differences = tuple(patch.original_scheme.differences(patch.scheme))
    paths = dict(zip(_PATHS, map(_summarize, reasons), strict=True))
    padding = why_not_decoder(decoder) or why_not_modules(decoder)
    prefixes = padding or why_not_shared(decoder)
    towers = towers_of(root)
    frames = next(filter(None, map(why_not_tower, towers)), None) if towers else "the model has no tower"
    window = "the model has a sliding window" if patch.window else None
    pieces = padding or why_not_repeated(decoder) or window
    for name, reason in zip(_SAVINGS, (padding, prefixes, frames, pieces), strict=True):
        paths[name] = FastPath(reason is None, reason or "")
    return Description(True, patch.scheme, differences, paths, patch.log.latest_call, patch.prune_video)


def _attention_obstacles(modules: dict[str, Any]) -> dict[str, str | None]:
    obstacles, first_device = {}, None
    for path, module in modules.items():
        fusion, weight = module._mrope, _as_run(module)
        first_device = first_device or weight.device
        obstacles[path] = fusion.why_not(module)
        if obstacles[path] is None and not fusion.required:
            if fusion.rope.kernel(weight) == "reference":
                obstacles[path] = f"there is no kernel for {weight.dtype} on {weight.device}"
            elif weight.device != first_device:
                obstacles[path] = "cos and sin reach it from another device"
    return obstacles


def _as_run(module: Any) -> Tensor:
    """An empty tensor like those that `module` computes on, though its weights be quantized or offloaded."""
    weights = list(module.parameters())
    dtypes = [weight.dtype for weight in weights if weight.is_floating_point() and weight.itemsize > 1]
    device = getattr(accelerate_hook(module), "execution_device", None)
    dtype = dtypes[0] if dtypes else module.config.dtype
    return torch.empty(0, dtype=dtype, device=weights[0].device if device is None else device)


def _summarize(obstacles: Mapping[str, str | None]) -> FastPath:
    if not obstacles:
        return FastPath(False, "the model has none that rotates")
    blocked = [path for path, obstacle in obstacles.items() if obstacle]
    if not blocked:
        return FastPath(True)
    return FastPath(
        False, f"in {len(blocked)} of {len(obstacles)} layers, first {blocked[0]}: {obstacles[blocked[0]]}"
    )
