"""Figures, as matplotlib `Figure` objects that need no display."""

from mizzle.plots.posterior import marginals

__all__ = ["marginals"]
