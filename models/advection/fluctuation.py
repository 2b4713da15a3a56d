"""Estimates of a quantity that fluctuates about its long-run mean, and may drift as it does."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from mizzle.dist.base import Distribution, Shape
from mizzle.dist.continuous import HALF_LOG_2PI
from mizzle.dist.discrete import Categorical
from mizzle.dist.noise import Noise
from mizzle.execution.linalg import cholesky, log_diagonal
from mizzle.execution.tensors import Value, as_tensor

# The correlation from one interval to the next, and its prior. A dozen frames say little about it,
# so the prior matters. Its weight at zero keeps intervals tight for a wind that does not drift,
# and its long tail keeps them honest for one that does.
PERSISTENCE = {0.0: 0.75, 0.65: 0.1, 0.8: 0.07, 0.9: 0.06, 0.95: 0.02}
# The chance that the components of a wind share one persistence.
_SHARED = 0.9
# The deviation of the log variability under its prior, and the most points in its quadrature.
_LOG_SPREAD = 1.5
_MAX_NODES = 160


class Fluctuations:
    """Every persistence and variability that a series may have, with its prior weight.

    With errors E and correlation R, the covariance `variability^2 R + E` is diagonal in the
    generalised eigenvectors of E and R, whatever the variability. Axes are named in the comments:
    component, persistence, variability, interval.
    """

    def __init__(
        self, times: Tensor, seen: Tensor, errors: Tensor, typical_variability: float
    ) -> None:
        """`seen` is the series, over component and interval."""
        count = len(times)
        self.log_persistence_weights = times.new_tensor(list(PERSISTENCE.values())).log()
        # The posterior of the log variability is about 1 / sqrt(2 count) wide.
        nodes = min(_MAX_NODES, round(7.5 * math.sqrt(count + 2)))
        standard = torch.linspace(-4.5, 4.5, nodes, dtype=times.dtype, device=times.device)
        log_variability_weights = torch.log_softmax(-standard.square() / 2, 0)
        variability = typical_variability * torch.exp(_LOG_SPREAD * standard)

        lags = (times[:, None] - times).abs()
        roots = cholesky(times.new_tensor(list(PERSISTENCE))[:, None, None] ** lags)
        identity = torch.eye(count, dtype=times.dtype, device=times.device)
        inverses = torch.linalg.solve_triangular(roots, identity, upper=False)
        error_variances, vectors = torch.linalg.eigh(inverses @ errors[:, None] @ inverses.mT)
        self.to_independent = vectors.mT @ inverses  # c, p, i, i
        self.from_independent = roots @ vectors
        self.variances = (
            error_variances.clamp(min=0)[:, :, None] + variability[:, None] ** 2
        )  # c, p, v, i
        log_normaliser = log_diagonal(roots)[:, None] + 0.5 * self.variances.log().sum(-1)
        self.log_peaks = log_variability_weights - log_normaliser - count * HALF_LOG_2PI
        self._last: tuple[Tensor, tuple[Tensor, ...]] | None = None
        # Given the series: each cell's log weight, and the Normal that it gives the mean.
        height, slope, offset = self.parabolas(seen)
        logs = height + self.log_persistence_weights[:, None] - slope.log()
        self.log_weights = logs.flatten(1).log_softmax(1)  # c, p and v
        self._best, self._spread = (offset / slope).flatten(1), math.sqrt(0.5) / slope.flatten(1)

    def parabolas(self, series: Tensor) -> tuple[Tensor, ...]:
        """Each cell's log density as `height - (offset - slope * mean)^2`, for this series.

        A fit asks about the same series at every step, so the last answer is kept.
        """
        last = self._last
        if last is not None and last[0] is series:
            return last[1]
        basis, precisions = as_tensor(self.to_independent), 1 / as_tensor(self.variances)
        constant = basis.sum(-1)[..., None, :]
        independent = (basis @ series[..., None, :, None]).mT
        information = (constant.square() * precisions).sum(-1)
        best = (constant * independent * precisions).sum(-1) / information
        misfit = ((independent - best[..., None] * constant).square() * precisions).sum(-1)
        slope = (information / 2).sqrt()
        self._last = (series, (as_tensor(self.log_peaks) - misfit / 2, slope, slope * best))
        return self._last[1]

    def as_normal(self) -> tuple[Tensor, Tensor]:
        """For each component, the Normal with the central 95% of the likelihood of its mean."""
        weights, best, spread = self.log_weights.exp(), self._best, self._spread
        levels = best.new_tensor([[0.025], [0.975]])
        low, high = (best - 3 * spread).amin(1), (best + 3 * spread).amax(1)
        for _ in range(60):
            middle = (low + high) / 2
            shares = torch.special.ndtr((middle[..., None] - best) / spread)
            below = (weights * shares).sum(-1) < levels
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return low.mean(0), (low[1] - low[0]) / (2 * 1.96)


class Fluctuating(Distribution):
    """estimate = mean + variability * (autoregressive noise of unit variance) + error

    The event is component by interval. Variability and persistence are summed out: left in, they
    make a funnel that slows chains and that a Gaussian guide cannot cover. A draw takes them as the
    series that was seen weighs them, as it would were they sites of the fit.
    """

    event_dim = 2
    _checks_itself = True

    def __init__(self, mean: Value, fluctuations: Fluctuations) -> None:
        super().__init__(loc=mean)
        self.fluctuations = fluctuations

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        return {"loc": constraints.real_vector}

    @property
    def support(self) -> Constraint:
        return constraints.real_vector

    @property
    def event_shape(self) -> Shape:
        components, _, _, intervals = self.fluctuations.variances.shape
        return (components, intervals)

    def _log_prob(self, value: Tensor) -> Tensor:
        height, slope, offset = self.fluctuations.parabolas(value)
        misses = torch.addcmul(offset, slope, self.loc[..., None, None], value=-1)
        cells = torch.addcmul(height, misses, misses, value=-1)
        each = torch.logsumexp(cells, -1)
        log_weights = as_tensor(self.fluctuations.log_persistence_weights)
        separate = torch.logsumexp(each + log_weights, -1).sum(-1)
        if self.event_shape[0] == 1:
            return separate
        shared = torch.logsumexp(each.sum(-2) + log_weights, -1)
        return torch.logaddexp(shared + math.log(_SHARED), separate + math.log(1 - _SHARED))

    def _draw(self, noise: Noise) -> Tensor:
        table, series = self.fluctuations, noise.shape[:-1]
        cell = Categorical(logits=as_tensor(table.log_weights)).draw(series, noise.generator)
        persistence = cell // table.variances.shape[2]
        component = torch.arange(series[-1], device=cell.device)
        spread = as_tensor(table.variances).flatten(1, 2)[component, cell].sqrt()
        pairs = zip(
            as_tensor(table.from_independent), (spread * noise.normal()).unbind(-2), strict=True
        )
        # Plain products, as vmap would give each draw its own copy of a batch of matrices.
        every = torch.stack([row @ mixing.flatten(0, 1).T for mixing, row in pairs], -2)
        every = torch.unflatten(every, -1, (len(PERSISTENCE), -1))
        index = persistence[..., None, None].expand(*series, 1, noise.shape[-1])
        return every.gather(-2, index)[..., 0, :].add(self.loc[..., None])
