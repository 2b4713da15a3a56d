"""The map from an output to the standardised scale on which it is a Gaussian process."""

import functools
import math
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor

from mizzle.emulators import warping
from mizzle.scores import crps_normal

_BEND_WIDTH = 4.0
_SHARES_OF_BEND = (0.0, 0.25, 0.5, 0.7, 0.85, 1.0)
_TAIL_QUANTILES = (0.92, 0.97, 1.0)
# The gain in log score that each longer exponential tail must bring.
_PRICE_OF_TAIL = 3.0
# In standard deviations.
_SURE = 2.0


@dataclass(frozen=True)
class OutputWarp:
    """latent = (warp((value - low) / span, bend) - centre) / spread, with outputs on the last axis.

    The way back is exponential, so past `edge`, on the stretched side, it goes on in a straight
    line. Otherwise one uncertain prediction could be many times the largest run. For a prediction
    that is surely past the edge, the edge moves out, so that at a run the way back is exact.
    """

    low: Tensor
    span: Tensor
    bend: Tensor
    edge: Tensor
    centre: Tensor
    spread: Tensor

    @classmethod
    def of(cls, values: Tensor, bend: Tensor, tail: Tensor | None = None) -> "OutputWarp":
        """For `values` by run and output, with NaN for gaps. `bend` may have leading axes.

        `tail` is the quantile of the values at which to put the edge.
        """
        low = values.nan_to_num(math.inf).amin(0)
        span = values.nan_to_num(-math.inf).amax(0) - low
        span = torch.where(span > 0, span, 1.0)
        unit = (values - low) / span
        warped = warping.warp(unit, bend)
        centre = warped.nanmean(-2, keepdim=True)
        spread = (warped - centre).square().nanmean(-2, keepdim=True).sqrt()
        edge = (bend > 0).to(bend.dtype)
        if tail is not None:
            ranks = torch.where(bend > 0, tail, 1 - tail) * (unit.isfinite().sum(0) - 1)
            ordered = unit.sort(0).values
            places = ordered.gather(0, ranks.round().long().reshape(-1, unit.shape[1]))
            edge = warping.warp(places.view(ranks.shape), bend)
        if bend.ndim == 1:
            centre, spread = centre[0], spread[0]
        return cls(low, span, bend, edge, centre, torch.where(spread > 0, spread, 1.0))

    def __getitem__(self, outputs: slice | Tensor) -> "OutputWarp":
        return OutputWarp(*(getattr(self, field.name)[outputs] for field in fields(self)))

    def about_zero(self) -> "OutputWarp":
        """Without a bend, the map that takes zero to zero."""
        return replace(self, centre=-self.low / self.span)

    def forward(self, values: Tensor) -> Tensor:
        warped = warping.warp((values - self.low) / self.span, self.bend)
        return (warped - self.centre) / self.spread

    def log_slope(self, values: Tensor) -> Tensor:
        slope = warping.log_slope((values - self.low) / self.span, self.bend)
        return slope - (self.span * self.spread).log()

    def inverse(self, latent: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Of draws from a Gaussian with these moments."""
        middle, width = self.centre + self.spread * mean, self.spread * variance.sqrt()
        return self.low + self.span * self._unit(self.centre + self.spread * latent, middle, width)

    def _unit(self, warped: Tensor, middle: Tensor, width: Tensor) -> Tensor:
        bend = torch.where(self.bend == 0, 1e-17, self.bend)
        assured = torch.minimum(bend * middle - _SURE * bend.abs() * width, bend.clamp(min=0))
        exponent = bend * warped
        inside = torch.minimum(exponent, torch.maximum(bend * self.edge, assured))
        growth, beyond = inside.expm1(), exponent - inside
        return torch.addcmul(growth + beyond, growth, beyond) / bend.expm1()

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of `inverse` of a Gaussian, by quadrature."""
        nodes, weights = _quadrature(mean.dtype, mean.device)
        shape = (-1, *[1] * max(mean.ndim, self.edge.ndim))
        middle, width = self.centre + self.spread * mean, self.spread * variance.sqrt()
        unit = self._unit(torch.addcmul(middle, width, nodes.view(shape)), middle, width)
        expected = torch.tensordot(weights, unit, 1)
        deviation = torch.tensordot(weights, (unit - expected).square(), 1).clamp(min=1e-30).sqrt()
        return self.low + self.span * expected, self.span * deviation


@functools.cache
def _quadrature(dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(10)
    return tuple(torch.from_numpy(x).to(device, dtype) for x in (nodes, weights / weights.sum()))


def likeliest_bends(values: Tensor, precision: Tensor | None = None) -> Tensor:
    """The bend under which each column is likeliest, as independent draws or with `precision`."""
    grid = warping.candidate_bends(values)[:, None, None]
    warp = OutputWarp.of(values, grid)
    score = warp.log_slope(values).nansum(1) - 0.5 * (grid[:, 0] / _BEND_WIDTH).square()
    if precision is not None:
        latent = warp.forward(values)
        score -= 0.5 * len(values) * (latent * (precision @ latent)).sum(1).log()
    return grid.flatten()[score.nan_to_num(-math.inf).argmax(0)]


def best_predicting(values: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
    """The bend and the tail of each column that predict left-out runs best, in its own units.

    The likeliest bend is only an upper limit. It spends the fit on runs that pile up near a
    floor, and is then far off for the large values that matter.
    """
    shares, tails = values.new_tensor(_SHARES_OF_BEND), values.new_tensor(_TAIL_QUANTILES)
    bends = shares[:, None, None] * likeliest_bends(values, precision)
    warp = OutputWarp.of(values, bends, tails[:, None, None, None])
    latent, diagonal = warp.forward(values), precision.diagonal()[:, None]
    residual = precision @ latent / diagonal
    variance = (residual.square() * diagonal).mean(1, keepdim=True) / diagonal
    loss = crps_normal(*warp.moments(latent - residual, variance), values).mean(2).log()
    price = _PRICE_OF_TAIL * torch.arange(len(tails), device=values.device)[:, None, None]
    best = (len(values) * loss + price).nan_to_num(math.inf).flatten(0, 1).argmin(0)
    return bends[:, 0].gather(0, best[None] % len(shares))[0], tails[best // len(shares)]
