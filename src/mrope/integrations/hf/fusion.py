"""Our attention stands in for a model's only where we know its code, and nobody could tell."""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from mrope.integrations.hf.internals import accelerate_hook, is_device_hook, is_kernelized
from mrope.integrations.hf.overrides import instance_method, transformers_own
from mrope.integrations.hf.rotary_embedding import Rotary
from mrope.rotary import QKNorm
from mrope.rotary.internals import has_hooks

# Every name that the attention code which ours follows refers to. Any other is a step that ours would skip.
_COMMON_NAMES = """ALL_ATTENTION_FUNCTIONS _attn_implementation attention_dropout config contiguous
    eager_attention_forward get_interface head_dim k_norm k_proj q_norm q_proj reshape scaling shape torch
    training transpose v_proj view"""
_TEXT_NAMES = "apply_rotary_pos_emb chunk layer_idx o_proj sigmoid size sliding_window update"
_VISION_NAMES = """append apply_rotary_pos_emb_vision cat get_max_seqlen is_flash_attention_requested k
    num_heads out_proj permute proj q qkv split tolist unbind unsqueeze v zip"""
_PROJECTIONS = (("qkv", "proj"), ("q", "k", "v", "proj"), ("q_proj", "k_proj", "v_proj", "out_proj"))


class Fusion:
    """What the attention modules of one class share. It is read off transformers' code, not off a table."""

    def __init__(self, rotary: Rotary, stock: Any, norm_class: Any, is_vision: bool) -> None:
        self._arguments = rotary, stock, norm_class, is_vision
        self.rope, self.required = rotary.rope, rotary.table_only
        self.stock, self.norm_class = stock, norm_class
        self.forward = transformers_own(stock.forward)
        code = inspect.unwrap(self.forward or stock.forward)
        self.globals = code.__globals__
        self.rotation_name = "apply_rotary_pos_emb_vision" if is_vision else "apply_rotary_pos_emb"
        self.rotation = transformers_own(self.globals.get(self.rotation_name))

        names = set(_names_in(code.__code__))
        known = f"{_COMMON_NAMES} {_VISION_NAMES if is_vision else _TEXT_NAMES}".split()
        self.unknown = sorted(names.difference(known) | ({self.rotation_name} - names))
        self.gated = "sigmoid" in names  # Each head of q_proj holds a query, then a gate for its output.
        self.returns_weights = "append" in names
        self.projections = next((each for each in _PROJECTIONS if names.issuperset(each)), ())
        self.has_norm = "q_norm" in names
        self.norm_forward = transformers_own(getattr(norm_class, "forward", None))
        self.norm_offset = _measure_offset(norm_class, self.norm_forward) if self.norm_forward else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, self._arguments  # Functions can't be pickled under a name that is wrapped.

    def why_own_forward(self, module: Any) -> str | None:
        """Why the model's own attention must run, or None."""
        if self.stock.forward is not self.forward or instance_method(module) is not None:
            return "someone has wrapped or replaced its forward"
        if self.unknown:
            return f"its code uses {', '.join(self.unknown)}, which ours does not"
        return None

    def why_not(self, module: Any) -> str | None:
        """Why the model's own rotation must run, or None."""
        if obstacle := self.why_own_forward(module):
            return obstacle
        if self.rotation is None or self.globals[self.rotation_name] is not self.rotation:
            return f"someone has wrapped or replaced {self.rotation_name}"
        return f"kernelize has replaced {self.rotation_name}" if is_kernelized(module) else None

    def why_not_norm(self, module: Any) -> str | None:
        """Why `q_norm` and `k_norm` must be called, or None."""
        q_norm, k_norm = module.q_norm, module.k_norm
        for norm in (q_norm, k_norm):
            if type(norm) is not self.norm_class or self.norm_offset is None:
                return f"{type(norm).__name__} is not an RMS norm that we know"
            if type(norm).forward is not self.norm_forward or instance_method(norm) is not None:
                return "someone has wrapped or replaced the norm's forward"
            if has_hooks(norm):
                return "a hook watches the norm"
            if (hook := accelerate_hook(norm)) is not None and not _only_moves_inputs(hook, norm.weight):
                return "accelerate offloads the norm, or has another hook on it"
        if q_norm.weight.dtype != k_norm.weight.dtype or _eps(q_norm) != _eps(k_norm):
            return "q_norm and k_norm differ in dtype or epsilon"
        return None

    def rotate(self, module: Any, q: Tensor, k: Tensor, table: Any) -> tuple[Tensor, Tensor]:
        norm = None
        if self.has_norm:
            q_norm, k_norm = module.q_norm, module.k_norm
            if self.why_not_norm(module) is None and q_norm.weight.device == q.device:
                norm = QKNorm(q_norm.weight, k_norm.weight, _eps(q_norm), self.norm_offset or 0.0)
            else:
                q, k = q_norm(q), k_norm(k)
        # Never in place: a hook may hold what the projections returned.
        return self.rope.forward(q, k, table, norm)

    def rotate_as_stock(self, module: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        """With whatever function the model's own code would call. It returns heads first."""
        if self.has_norm:
            q, k = module.q_norm(q), module.k_norm(k)
        return self.globals[self.rotation_name](q.transpose(1, 2), k.transpose(1, 2), cos, sin)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _eps(norm: Any) -> float:
    return norm.eps if "eps" in norm.__dict__ else norm.variance_epsilon  # type: ignore[no-any-return]


@torch.no_grad()
def _measure_offset(norm_class: Any, forward: Any) -> float | None:
    """What the class adds to its weight, or None if it computes something else than an RMS norm."""
    x = torch.linspace(-1, 3, 8, dtype=torch.float32, device="cpu")
    weight = torch.linspace(2, 5, 8, dtype=torch.float32, device="cpu")
    try:
        norm = norm_class(len(x))
        norm.weight = torch.nn.Parameter(weight)
        gain = forward(norm, x) / torch.nn.functional.rms_norm(x, x.shape, eps=_eps(norm))
    except (AttributeError, TypeError):
        return None
    return next((offset for offset in (0.0, 1.0) if torch.allclose(gain, weight + offset)), None)


def _only_moves_inputs(hook: Any, weight: Tensor) -> bool:
    return is_device_hook(hook) and not (hook.offload or hook.no_grad or weight.is_meta)
