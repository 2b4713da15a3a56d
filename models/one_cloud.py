"""The smallest model: one cloud, moving along a line."""

from torch import Tensor

from mizzle import dist
from mizzle.program.primitives import sample


def one_cloud(elapsed: float = 10.0, error: float = 10.0) -> Tensor:
    """A cloud leaves the origin, and is seen `elapsed` seconds later to within `error` metres."""
    speed = sample("speed", dist.Normal(5.0, 2.0), units="m s-1")
    return sample("position", dist.Normal(elapsed * speed, error), units="m")
