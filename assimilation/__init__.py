"""Data assimilation: cycling a model through observations."""

from mizzle.lazy import attach

__getattr__, __dir__, __all__ = attach(__name__, __file__)
