"""Estimates for each interval between frames, and the covariance of their errors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.models.advection.regression import Bands, Problem, stationary_covariance, weighted

# What interpolation may add to every estimate of a shift alike, in pixels.
SHIFT_FLOOR = 0.01


class Series(NamedTuple):
    """A quantity over the intervals, NaN where an interval says nothing."""

    estimates: Tensor  # component, interval
    covariance: Tensor  # component, interval, interval


class Tracks(NamedTuple):
    """In SI units. The wind's components are east and north."""

    wind: Series
    growth: Series
    diffusivity: Series


class Fit(NamedTuple):
    """One interval's last step, and what each tile and a stationary model say of its error."""

    step: Tensor
    influence: Tensor
    covariance: Tensor


class Score(NamedTuple):
    """A `Fit` before it is divided by a Jacobian. `gram` is the instrument's."""

    value: Tensor
    tiles: Tensor
    covariance: Tensor
    jacobian: Tensor
    gram: Tensor

    @classmethod
    def of(cls, bands: Bands, problem: Problem, weights: Tensor, shift: Tensor) -> "Score":
        spectra = bands.spectra(problem)
        sums = bands.sums(spectra)
        return cls(
            weighted(sums.score, weights),
            bands.tile_scores(spectra, weights, shift),
            stationary_covariance(sums, weights, problem.window),
            weighted(sums.jacobian, weights),
            weighted(sums.gram, weights),
        )

    def fit(self, inverse: Tensor) -> Fit:
        return Fit(
            inverse @ self.value, inverse @ self.tiles, inverse @ self.covariance @ inverse.T
        )


def to_series(estimates: Tensor, fits: dict[int, Fit], to_units: Tensor, floors: Tensor) -> Series:
    """The covariance of the estimates' errors, from one interval to another too.

    A frame's noise enters two intervals, and parts of the frame that move unlike the whole do so
    in all of them. Both show in how the tiles' influences correlate between intervals.
    """
    count = len(estimates)
    covariance = floors.T[:, :, None] * floors.T[:, None] + torch.diag_embed(floors.T.square())
    if not fits:
        return Series(estimates.T, covariance)
    tiles = next(iter(fits.values())).influence.shape[-1]
    influence, variance = estimates.new_zeros(2, 2, count, tiles), estimates.new_zeros(2, count)
    for index, fit in fits.items():
        influence[:, :, index] = to_units[index] @ fit.influence
        variance[:, index] = (to_units[index] @ fit.covariance @ to_units[index].T).diagonal()
    scatter = influence.square().sum(-1).mean(0)
    spread = torch.maximum(variance, scatter * tiles / max(tiles - 1, 1)).sqrt()

    at_end, at_start = (influence / scatter.sqrt()[..., None]).nan_to_num(0.0)
    present = (scatter > 0)[:, :, None] & (scatter > 0)[:, None]
    places = torch.arange(count, device=estimates.device)
    ahead = places - places[:, None]
    lags = ahead.abs()
    adjacent, distant = (
        ((at_end @ at_start.mT) * chosen).sum((1, 2), keepdim=True)
        / (present & chosen).sum((1, 2), keepdim=True).clamp(min=1)
        for chosen in (ahead == 1, ahead > 1)
    )
    lasting = (distant - 1 / math.sqrt(tiles * count * max(count - 3, 1) / 2)).clamp(0, 0.9)
    # These bounds keep the matrix positive definite.
    passing = ((adjacent - lasting) / (1 - lasting)).clamp(-0.48, 0.48)
    correlation = lasting + (1 - lasting) * ((lags == 0) + passing * (lags == 1))
    return Series(estimates.T, covariance + spread[:, :, None] * correlation * spread[:, None])
