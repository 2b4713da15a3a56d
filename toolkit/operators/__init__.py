"""Observation operators: from a model's grid and times to those of the observations."""

from mizzle.lazy import attach

__getattr__, __dir__, __all__ = attach(__name__, __file__)
