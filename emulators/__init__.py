"""Gaussian-process emulators that stand in for expensive simulators."""

from mizzle.lazy import attach

__getattr__, __dir__, __all__ = attach(__name__, __file__)
