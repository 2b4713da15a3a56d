"""Cloud images moved by a wind: the physics, and its calibration on a sequence of frames."""
