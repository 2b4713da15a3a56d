"""Inference engines and what they share."""
