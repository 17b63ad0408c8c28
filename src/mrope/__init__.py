"""Exact, fast rotary position embeddings for multimodal models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mrope import integrations as integrations
    from mrope.analysis.bench import bench as bench
    from mrope.analysis.explain import explain as explain
    from mrope.analysis.spectrum import compare as compare
    from mrope.analysis.spectrum import spectrum as spectrum
    from mrope.analysis.trace import trace as trace
    from mrope.conversion.convert import convert as convert
    from mrope.evaluation.evaluate import evaluate as evaluate
    from mrope.integrations.hf.collator import PackingCollator as PackingCollator
    from mrope.integrations.hf.describe import describe as describe
    from mrope.integrations.hf.patch import patch as patch
    from mrope.integrations.hf.patch import unpatch as unpatch
    from mrope.integrations.hf.position_cache import next_position as next_position
    from mrope.integrations.hf.streaming import StreamingCache as StreamingCache
    from mrope.integrations.sampler import TokenBudgetSampler as TokenBudgetSampler
    from mrope.positions.layout import Layout as Layout
    from mrope.positions.result import Positions as Positions
    from mrope.positions.rule import Rule as Rule
    from mrope.positions.segments import Image as Image
    from mrope.positions.segments import Text as Text
    from mrope.positions.segments import Video as Video
    from mrope.positions.segments import place as place
    from mrope.rotary import QKNorm as QKNorm
    from mrope.rotary import Rope as Rope
    from mrope.rotary import Table as Table
    from mrope.schemes import Scheme as Scheme
    from mrope.schemes import load as load
    from mrope.spec import Dynamic as Dynamic
    from mrope.spec import Linear as Linear
    from mrope.spec import Llama3 as Llama3
    from mrope.spec import LongRoPE as LongRoPE
    from mrope.spec import Proportional as Proportional
    from mrope.spec import Spec as Spec
    from mrope.spec import YaRN as YaRN
    from mrope.verification.identify import NotARotation as NotARotation
    from mrope.verification.identify import identify as identify
    from mrope.verification.verify import verify as verify
    from mrope.verification.verify import verify_outputs as verify_outputs
    from mrope.verification.verify import write_probe as write_probe

# Modules load on first use, so that reading a config does not import torch.
_MODULES = {
    "spec": ("Dynamic", "Linear", "Llama3", "LongRoPE", "Proportional", "Spec", "YaRN"),
    "positions.layout": ("Layout",),
    "positions.result": ("Positions",),
    "positions.rule": ("Rule",),
    "positions.segments": ("Image", "Text", "Video", "place"),
    "schemes": ("Scheme", "load"),
    "rotary": ("QKNorm", "Rope", "Table"),
    "integrations.hf.collator": ("PackingCollator",),
    "integrations.hf.patch": ("patch", "unpatch"),
    "integrations.hf.describe": ("describe",),
    "integrations.hf.position_cache": ("next_position",),
    "integrations.hf.streaming": ("StreamingCache",),
    "conversion.convert": ("convert",),
    "evaluation.evaluate": ("evaluate",),
    "integrations.sampler": ("TokenBudgetSampler",),
    "analysis.bench": ("bench",),
    "analysis.explain": ("explain",),
    "verification.identify": ("NotARotation", "identify"),
    "analysis.spectrum": ("compare", "spectrum"),
    "analysis.trace": ("trace",),
    "verification.verify": ("verify", "verify_outputs", "write_probe"),
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names}
# These two can't be loaded without `mrope[hf]`, and `import *` must work without it.
__all__ = sorted(_MODULE_OF.keys() - {"convert", "evaluate"})


def __dir__() -> list[str]:
    return sorted(_MODULE_OF)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "integrations":  # A checkpoint's notice names mrope.integrations.from_pretrained.
            return import_module("mrope.integrations")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'mrope' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"mrope.{_MODULE_OF[name]}"), name)
        return value
