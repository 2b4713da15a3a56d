"""A wind field with a uniform gust for each interval, and frames carried along it."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mizzle.models.advection.filters import odd_differences
from mizzle.models.advection.images import Level
from mizzle.models.advection.lattice import Lattice
from mizzle.models.advection.resampling import (
    depth_inside,
    fractions,
    look_up,
    look_up_linearly,
    to_grid,
)

# Differences understate the third derivative of the short waves that matter, by about this.
_PHASE = 1.4


@dataclass(frozen=True)
class Motion:
    lattice: Lattice
    # From the nodes to the lattice's points.
    basis: Tensor
    durations: Tensor
    # In m/s east and north: (2, node), and what each interval adds everywhere (interval, 2).
    field: Tensor
    uniform: Tensor

    @cached_property
    def _at_points(self) -> Tensor:
        return (self.field @ self.basis.T).view(2, *self.lattice.east.shape)

    def displacement(self, index: int, share: float, moved: Tensor | None = None) -> Tensor:
        """Pixels moved in `share` of an interval; backwards if that is negative."""
        velocity = self.lattice.velocity(self._at_points + self.uniform[index, :, None, None])
        return self.lattice.follow(velocity, share * float(self.durations[index]), moved)

    def carry(self, level: Level, image: Tensor, first: int, last: int) -> tuple[Tensor, Tensor]:
        """`image` from the time of frame `first` to that of `last`, and where it is known."""
        moved = self.displacement(last - 1, -1)
        for index in reversed(range(first, last - 1)):
            moved = self.displacement(index, -1, moved)
        return fetch(image, level.known[first], self.lattice, moved, level.factor)


def fetch(
    image: Tensor, known: Tensor, lattice: Lattice, moved: Tensor, factor: int
) -> tuple[Tensor, Tensor]:
    """`image` where each pixel has `moved` to, and a weight that fades where it is not known."""
    grid = to_grid(lattice.upsampled((moved / factor).to(image), factor))
    depth = depth_inside(grid, -1) / max(3, min(image.shape) / 48)
    across, down = depth.clamp_(0, 1).mul_(math.pi / 2).sin_()
    weight = across * down
    if not known.all():
        weight *= look_up_linearly(known[None].to(image), grid)[0]
    return _in_phase(look_up(image[None], grid)[0], fractions(grid)), weight.square_()


def _in_phase(image: Tensor, fraction: Tensor) -> Tensor:
    """Cubic convolution moves short waves too little, which would pass for a faster wind.

    Its error is t (1 - t) (1 - 2 t) / 6 times the third derivative along each axis.
    """
    for third, t in zip(odd_differences(image, 2)[::-1], fraction, strict=True):
        image = torch.addcmul(image, t * (1 - t) * (1 - 2 * t), third, value=_PHASE / 12)
    return image
