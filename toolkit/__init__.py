"""Inference on physics models of climate and weather."""

from mizzle.lazy import attach

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = attach(__name__, __file__)
