"""From what each interval says at each point, to a Gaussian likelihood for the wind's shape.

The wind of an interval is a steady field, plus a uniform part of its own, plus passing eddies. The
field has a Matern prior whose length and strength the data choose.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mizzle.models.advection.local_shifts import Evidence

# Matern lengths as shares of the frame's: those that the field may have, and that of eddies.
LENGTHS, _EDDY_LENGTH = (0.15, 0.3, 0.6, 1.2, 2.4), 0.25
# The log deviation of the priors on the strength of the field, and of the eddies.
_LOG_SPREAD = 1.5
# The variability of the uniform wind, times these, is their prior median.
_FIELD_STRENGTH, _EDDY_STRENGTH = 5.0, 0.25
# The power of the likelihood in weighing the field's strength. Frames too noisy to align well
# understate it, and a prior that is too tight costs more than one that is too wide.
_TRUST = 0.25
# The score's variance over its nominal one, where the intervals are too few to tell.
_DISPERSION = 1.5
# The score's real response to a wind over its nominal one, as the filters blur it. Twin
# experiments give 0.9 for clean frames and 0.75 for very noisy ones; a few showers need less.
_RESPONSE = 0.65
_FEWEST_FOR_SCATTER, _MOST_FOR_SCATTER = 3, 24
# From one interval to the next: the correlation of errors that last, and the least of all errors.
_LASTING, _MOST_CANCELLING = 0.7, -0.3


class Quadratic(NamedTuple):
    """A log likelihood, `score . change - change . information . change / 2`."""

    score: Tensor
    information: Tensor


def matern(distances: Tensor, length: float) -> Tensor:
    """With smoothness 3/2, for each of the wind's two components."""
    scaled = distances * (math.sqrt(3) / length)
    each = (1 + scaled) * torch.exp(-scaled) + 1e-8 * (distances == 0)
    both: Tensor = torch.block_diag(each, each)
    return both


def posterior_mean(likelihood: Quadratic, covariance: Tensor) -> Tensor:
    system = (
        torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
        + likelihood.information @ covariance
    )
    mean: Tensor = covariance @ torch.linalg.solve(system, likelihood.score)
    return mean


class Intervals:
    """The evidence on the nodes, with each interval's uniform part left free."""

    def __init__(self, evidence: Evidence, basis: Tensor, widest: Tensor) -> None:
        """`widest` is how far the uniform part of each interval might move, in m/s."""
        self._evidence, self._basis = evidence, basis
        self._scores = (evidence.score.mT @ basis).flatten(1)
        self._coupling = (evidence.information.permute(0, 2, 3, 1) @ basis).flatten(2)
        total = (
            evidence.information.sum(1)
            + torch.eye(2, dtype=basis.dtype, device=basis.device) / widest[:, None, None] ** 2
        )
        # The covariance of each uniform part, were the field known.
        self.errors: Tensor = torch.linalg.inv(total)
        # How it gives way to a change of the field.
        self.response = self.errors @ self._coupling
        self._free = (self.errors @ evidence.score.sum(1)[..., None])[..., 0]

    def uniform_change(self, change: Tensor) -> Tensor:
        return torch.sub(self._free, self.response @ change)

    def joined(self, chosen: Sequence[int] | slice = slice(None)) -> Quadratic:
        """The chosen intervals, taken as independent and free of eddies."""
        total = self._evidence.information[chosen].sum(0)
        uu, uv, vv = (
            self._basis.T @ (total[:, i, j, None] * self._basis)
            for i, j in ((0, 0), (0, 1), (1, 1))
        )
        information = torch.cat([torch.cat([uu, uv], 1), torch.cat([uv, vv], 1)])
        coupling = self._coupling[chosen].flatten(0, 1).T
        return Quadratic(
            self._scores[chosen].sum(0) - coupling @ self._free[chosen].flatten(),
            information - coupling @ self.response[chosen].flatten(0, 1),
        )

    def quickly(self) -> Quadratic:
        score, information = self.joined()
        return Quadratic(score / _DISPERSION, information / _DISPERSION)

    def with_scatter(self, distances: Tensor, variability: float) -> tuple[Quadratic, float]:
        """The likelihood that their scatter supports, and the score's dispersion.

        Errors in the frames make the scatter in proportion to the information, and eddies make it
        alike for well and badly measured patterns. Both may carry over to the next interval.
        """
        kernel = matern(distances, _EDDY_LENGTH)
        root = torch.linalg.cholesky(kernel)
        # Under so wide a prior, none of the field is left over to pass for scatter.
        change = posterior_mean(self.quickly(), (10 * variability) ** 2 * kernel)
        related = self._evidence.related.nonzero()[:, 0].tolist()
        # Runs of intervals stand in for single ones in a long sequence, which bounds the cost.
        size = math.ceil(len(related) / _MOST_FOR_SCATTER)
        groups = [related[i : i + size] for i in range(0, len(related), size)]
        strengths, vectors, scores, left = map(
            torch.stack, zip(*self._diagonal(groups, root, change), strict=True)
        )
        dispersion, eddies = _scatter(strengths, left, _EDDY_STRENGTH * variability)
        shrink = 1 / (dispersion + eddies**2 * strengths)
        # Standardised, and faded out for patterns that the frames say little about.
        standard = (
            left * (shrink * strengths).sqrt() / (strengths + 1 / variability**2 / len(groups))
        )
        shrink = shrink / _carry_over((vectors @ standard[..., None])[..., 0])
        back = torch.linalg.solve_triangular(root.T, torch.cat(list(vectors), 1), upper=True)
        information = (back * (shrink * strengths).flatten()) @ back.T
        return Quadratic(
            _RESPONSE * back @ (shrink * scores).flatten(), _RESPONSE**2 * information
        ), dispersion

    def _diagonal(
        self, groups: list[list[int]], root: Tensor, change: Tensor
    ) -> Iterator[tuple[Tensor, ...]]:
        for group in groups:
            score, information = self.joined(group)
            strengths, vectors = torch.linalg.eigh(root.T @ information @ root)
            onto = vectors.T @ root.T
            yield (
                strengths.clamp(min=0),
                vectors,
                onto @ score,
                onto @ (score - information @ change),
            )


def _scatter(strengths: Tensor, left: Tensor, typical: float) -> tuple[float, float]:
    """The dispersion and eddy strength for which var(left) = dispersion s + (eddies s)^2."""
    count = len(strengths)
    if count < _FEWEST_FOR_SCATTER:
        return _DISPERSION, typical
    telling = strengths > 1e-5 * strengths.amax(1, keepdim=True)
    strengths, squares = strengths[telling], left[telling].square() / strengths[telling]
    dispersions = torch.logspace(-0.3, 1.5, 16, dtype=strengths.dtype, device=strengths.device)
    standard = torch.linspace(-4, 3, 36, dtype=strengths.dtype, device=strengths.device)
    eddies = typical * torch.exp(_LOG_SPREAD * standard)
    costs = []
    for dispersion in dispersions:
        variance = dispersion + eddies[:, None] ** 2 * strengths
        costs.append(((1 - 1 / count) * variance.log() + squares / variance).sum(1) + standard**2)
    row, column = divmod(int(torch.stack(costs).argmin()), len(eddies))
    return float(dispersions[row]), float(eddies[column])


def _carry_over(residuals: Tensor) -> float:
    """The variance of a mean of these rows, over what it would be were they independent.

    A frame's noise enters two intervals with opposite signs, and hides at one lag what lasts for
    many, such as a growing cell. So the lasting part is found from how rows further apart differ.
    """
    count = len(residuals)
    if count <= _FEWEST_FOR_SCATTER:
        return 1.0
    lags = np.arange(1, count)
    squares = [float((residuals[lag:] - residuals[:-lag]).square().sum()) for lag in lags]
    pairs, kept = count - lags, _LASTING**lags
    # Half the mean square difference, as a share of the rows' own variance.
    apart = np.array(squares) / pairs * (count - 1) / (2 * float(residuals.square().sum()))
    lasting = max(-np.polyfit(kept[1:], apart[1:], 1, w=np.sqrt(pairs[1:]))[0], 0.0)
    whole = np.average((apart + lasting * kept)[1:], weights=pairs[1:])
    adjacent = max(whole - apart[0], _MOST_CANCELLING * whole)
    return float(whole + 2 * (adjacent * pairs[0] + lasting * kept[1:] @ pairs[1:]) / count)


def prior_covariance(
    likelihood: Quadratic, distances: Tensor, lengths: Sequence[float], variability: float
) -> Tensor:
    """The Matern covariance, averaged over its length and strength as the data weigh them."""
    standard = torch.linspace(-4, 4, 49, dtype=distances.dtype, device=distances.device)
    variances = (_FIELD_STRENGTH * variability * torch.exp(_LOG_SPREAD * standard))[:, None] ** 2
    kernels, logs = [matern(distances, length) for length in lengths], []
    for kernel in kernels:
        modes = Modes.of(likelihood, kernel)
        ratios = variances * modes.strengths.square()
        explained = modes.estimates.square() * ratios / (1 + ratios)
        logs.append((_TRUST * (explained - ratios.log1p()).sum(1) - standard**2) / 2)
    weights = torch.cat(logs).softmax(0).view(len(kernels), -1) @ variances
    return (weights[..., None] * torch.stack(kernels)).sum(0)


class Modes(NamedTuple):
    """field = patterns @ amplitudes, where estimates = strengths * amplitudes + error.

    The amplitudes under the prior, and the errors, are independent and standard normal.
    """

    patterns: Tensor
    strengths: Tensor
    estimates: Tensor

    @classmethod
    def of(cls, likelihood: Quadratic, covariance: Tensor) -> "Modes":
        """`likelihood` is about a field of zero. The best measured mode comes first."""
        root = torch.linalg.cholesky(covariance)
        values, vectors = torch.linalg.eigh(root.T @ likelihood.information @ root)
        patterns, values = (root @ vectors).flip(1), values.flip(0)
        strengths = torch.where(values > 1e-13 * values[0], values, 0.0).sqrt()
        estimates = torch.where(strengths > 0, likelihood.score @ patterns / strengths, 0.0)
        return cls(patterns, strengths, estimates)

    @property
    def mean(self) -> Tensor:
        return self.patterns @ (self.estimates * self.strengths / (1 + self.strengths.square()))

    @property
    def root(self) -> Tensor:
        """Of the posterior covariance."""
        return self.patterns / (1 + self.strengths.square()).sqrt()
