"""From a config to all that a model needs to be run as it was trained."""

from mrope.schemes.scheme import Scheme
from mrope.schemes.sources import load
from mrope.schemes.stock import stock_settings

__all__ = ["Scheme", "load", "stock_settings"]
