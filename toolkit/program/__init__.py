"""Probabilistic programs: primitives, labels, traces and densities."""
