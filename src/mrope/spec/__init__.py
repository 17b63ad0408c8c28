"""Which channels rotate, how fast, and along which axis."""

from mrope.spec.allocation import AXIS_NAMES, UNROTATED, Pairing, Spec
from mrope.spec.numbers import MAX_HEAD_DIM
from mrope.spec.scaling import Dynamic, Linear, Llama3, LongRoPE, Proportional, Scaling, YaRN
from mrope.spec.stretch import DynamicScaling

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
