"""Figures, as matplotlib `Figure` objects that need no display."""

from mizzle.lazy import attach

__getattr__, __dir__, __all__ = attach(__name__, __file__)
