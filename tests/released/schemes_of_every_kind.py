"""What the files in `schemes/` were saved from. It uses only the API of the release that saved them."""

import mrope
from mrope import Dynamic, Layout, Linear, Llama3, LongRoPE, Proportional, Scheme, Spec, YaRN


def narrow(source):
    """A family's rule beside small tables, which keeps the files small."""
    return mrope.load(source).replace(text=Spec.chunked(16, (4, 2, 2), base=100), vision=Spec.axial(8))


SCALINGS = {
    "linear": Linear(2.5),
    "yarn": YaRN(3, 64, beta_fast=8, truncate=False),
    "llama3": Llama3(8, 64, 2, 6),
    "proportional": Proportional(0.5, 2),
    "dynamic": Dynamic(2, 64),
    "longrope": LongRoPE([1, 1.5, 2, 2.5], [2, 3, 5, 7], 64, 1.2),
}
VARIANTS = ("vanilla", "v2pe", "mrope", "mrope-i", "videorope", "hope", "circlerope", "omnirope", "mmrope")
SCHEMES = {
    "qwen3-vl": mrope.load("qwen3-vl"),
    "partial": Scheme(Spec.shared(16, rotary_dim=12, pairing="adjacent")),
    "axial": Scheme(Spec.axial(16, sections=(2, 3, 3), base=256)),
    **{name: Scheme(Spec.interleaved(8, (2, 1, 1), scaling=each)) for name, each in SCALINGS.items()},
    **{name: narrow(name) for name in ("qwen2.5-omni", "qwen3-omni", "glm-4.1v")},
    **{name: narrow({"model_type": name}) for name in ("ernie4_5_vl_moe", "paddleocr_vl")},
    **{name: narrow("qwen2.5-vl").variant(name) for name in VARIANTS},
    "mhrope": narrow("qwen2-vl").variant("mhrope", kv_heads=4),
    "span": narrow("qwen2-vl").replace(layout=Layout.v2pe(span=16)),
}
