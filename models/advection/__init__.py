"""Cloud images moved by a wind: the physics, and its calibration on a sequence of frames.

Physics          dynamics, wind_dynamics; synthetic makes sequences with it
Any image        frames and ground find it; filters, resampling and lattice work on it
Both fits        images, matching and first_look start; regression, series and change go on
A uniform wind   uniform_tracking, then the model in calibration, with fluctuation
A wind field     motion, local_shifts, field_fit and field_tracking, then the model in wind_field
After a fit      wind_draws, and nowcast with evolution
"""
