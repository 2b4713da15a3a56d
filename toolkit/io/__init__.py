"""Observations in, results out."""
