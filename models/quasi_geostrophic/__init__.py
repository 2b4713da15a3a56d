"""A two-layer quasi-geostrophic atmosphere on a beta plane."""
