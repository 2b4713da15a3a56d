"""The energy-balance model of two or three ocean layers."""
