"""Time-stepping models and their grids."""
