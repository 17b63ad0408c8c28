"""What turns, how fast, and along which axis."""

from mrope.spec.allocation import AXIS_NAMES, MAX_HEAD_DIM, Pairing, Spec
from mrope.spec.scaling import YaRN

__all__ = ["AXIS_NAMES", "MAX_HEAD_DIM", "Pairing", "Spec", "YaRN"]
