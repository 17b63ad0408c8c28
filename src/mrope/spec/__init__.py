"""Which channels rotate, how fast, and along which axis."""

from mrope.spec.allocation import AXIS_NAMES, UNROTATED, Pairing, Spec
from mrope.spec.numbers import MAX_HEAD_DIM
from mrope.spec.scaling import Dynamic, DynamicScaling, Linear, Llama3, LongRoPE, Proportional, Scaling, YaRN

__all__ = [
    "AXIS_NAMES",
    "MAX_HEAD_DIM",
    "UNROTATED",
    "Dynamic",
    "DynamicScaling",
    "Linear",
    "Llama3",
    "LongRoPE",
    "Pairing",
    "Proportional",
    "Scaling",
    "Spec",
    "YaRN",
]
