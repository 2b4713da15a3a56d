"""Simulators that are not written in torch: NumPy functions and programs."""
