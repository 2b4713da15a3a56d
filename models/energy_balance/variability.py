"""Internal variability, after Cummins, Stephenson and Stott (2020), and the likelihood it gives.

The forcing has a red-noise anomaly, and white noise heats the surface layer. What they add to the
forced response is a stationary Gaussian process, whose state is the modes' amplitudes and, last,
the anomaly.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from mizzle.dist.base import Distribution, Shape
from mizzle.dist.missing import Missing
from mizzle.dist.noise import Noise
from mizzle.errors import DataError
from mizzle.execution.linalg import cholesky
from mizzle.execution.tensors import Value, as_tensor
from mizzle.models.energy_balance.kalman import Schedule, log_likelihood
from mizzle.models.energy_balance.modes import Modes, exactly, mean_decay

SERIES = ("tas", "rndt")


@dataclass(frozen=True)
class Variability:
    modes: Modes
    decay: Tensor
    red: Tensor
    white: Tensor

    @classmethod
    def of(cls, modes: Modes, params: Mapping[str, Tensor]) -> "Variability":
        names = ("forcing_decay", "forcing_noise", "surface_noise")
        values = (params[name].double()[..., None] for name in names)
        return cls(modes, *torch.broadcast_tensors(*values, modes.rates[..., :1])[:3])

    @property
    def covariance(self) -> Tensor:
        """That of the state in the long run: the Lyapunov equation, entry by entry."""
        rates, gains = self.modes.rates, self.modes.gains
        anomaly = self.red.square() / (2 * self.decay)
        shared = gains * anomaly / (self.decay + rates)
        half = gains[..., None] * (shared + gains * self.white.square() / 2)[..., None, :]
        among = (half + half.mT) / (rates[..., None] + rates[..., None, :])
        last = torch.cat([shared, anomaly], -1)
        return torch.cat([torch.cat([among, shared[..., None]], -1), last[..., None, :]], -2)

    def transitions(self, spans: Tensor) -> Tensor:
        """For each of `spans`, the matrix that carries the state over it."""
        rates, decay = self.modes.rates[..., None, :], self.decay[..., None, :]
        spans = spans[:, None]
        # (exp(-decay t) - exp(-rate t)) / (rate - decay), in a form that lets the two be equal.
        overlap = torch.exp(-rates.minimum(decay) * spans) * mean_decay(
            (rates - decay).abs() * spans
        )
        driven = self.modes.gains[..., None, :] * spans * overlap
        kept = torch.cat(
            [torch.exp(-rates * spans).expand_as(driven), torch.exp(-decay * spans)], -1
        )
        column = torch.nn.functional.pad(driven[..., None], (rates.shape[-1], 0, 0, 1))
        return torch.diag_embed(kept) + column

    def observed_form(self, series: Sequence[str], spans: Tensor) -> tuple[Tensor, Tensor]:
        """Each span's transition and noise, for a state that starts with `series`.

        A span of zero starts afresh, from the long-run covariance.
        """
        modes, pad = self.modes, torch.nn.functional.pad
        # From the amplitudes and the anomaly to the temperatures and rndt, and back.
        last = pad(modes.fluxes[..., None, :], (0, 1), value=1.0)
        into = torch.cat([pad(modes.shapes, (0, 1)), last], -2)
        last = pad(-modes.fluxes[..., None, :] @ modes.projection, (0, 1), value=1.0)
        back = torch.cat([pad(modes.projection, (0, 1)), last], -2)
        order = [*([0, -1] if series[0] == "tas" else [-1, 0]), *range(1, into.shape[-1] - 1)]
        into, back = into[..., order, :], back[..., order]

        covariance = (into @ self.covariance @ into.mT)[..., None, :, :]
        transitions = into[..., None, :, :] @ self.transitions(spans) @ back[..., None, :, :]
        transitions = transitions * (spans > 0)[:, None, None]
        return transitions, covariance - transitions @ covariance @ transitions.mT


def scatter(covariance: Tensor, normals: Tensor) -> Tensor:
    """Draws with `covariance`, which rounding may have left just short of positive definite."""
    ridge = 1e-8 * covariance.diagonal(0, -2, -1) + 1e-300
    return (cholesky(covariance + torch.diag_embed(ridge)) * normals[..., None, :]).sum(-1)


class StochasticResponse(Distribution):
    """`loc` plus internal variability, plus independent errors of deviation `error`.

    The event is year by series, or years alone for one series. Missing values are marginalised.
    """

    def __init__(
        self,
        loc: Tensor,
        error: Value | None,
        variability: Variability,
        years: NDArray[np.float64],
        series: str | Sequence[str],
    ) -> None:
        super().__init__(loc=loc, error=error)
        self.variability, self.years = variability, years
        self.series = (series,) if isinstance(series, str) else tuple(series)
        self.event_dim = 1 if isinstance(series, str) else 2

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        error = constraints.independent(constraints.nonnegative, self._event_dim_of("error"))
        return {"error": error}

    @property
    def support(self) -> Constraint:
        return constraints.real

    def _event_dim_of(self, name: str) -> int:
        return self.event_dim if name == "loc" else self.event_dim - 1

    @property
    def event_shape(self) -> Shape:
        return (len(self.years), len(self.series))[: self.event_dim]

    @property
    def mean(self) -> Tensor:
        return as_tensor(self.loc)

    @property
    def _error(self) -> Tensor:
        error = as_tensor(self.parameters.get("error", [0.0] * len(self.series))).double()
        return error[..., None] if self.event_dim == 1 and "error" in self._given else error

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._score(value, np.ones(self.event_shape, dtype=bool))

    def score_present(self, value: Tensor, missing: Missing) -> Tensor:
        if missing.mask.ndim > self.event_dim:
            raise DataError("Several records with gaps need a site each.")
        if missing.mask.all():
            return value.new_zeros(())
        score = self._score(value, ~missing.mask.cpu().numpy())
        for _, valid in self.parameter_checks():
            score = torch.where(valid, score, -math.inf)
        return score

    def _score(self, value: Tensor, present: NDArray[np.bool_]) -> Tensor:
        residuals = value.double() - self.loc.double()
        residuals = residuals[..., None] if self.event_dim == 1 else residuals
        present = present.reshape(len(self.years), -1)
        kept = present.any(1)
        if not present.all():
            residuals = torch.where(torch.as_tensor(present, device=value.device), residuals, 0.0)
            residuals = residuals[..., np.flatnonzero(kept).tolist(), :]
        exact = "error" not in self._given
        schedule = _plan(self.years[kept].tobytes(), present[kept].tobytes(), exact)
        matrices = self.variability.observed_form(self.series, exactly(schedule.spans, value))
        return as_tensor(log_likelihood(schedule, *matrices, self._error.square(), residuals))

    def _draw(self, noise: Noise) -> Tensor:
        batch, count = noise.shape[: -self.event_dim], len(self.series)
        spans, kinds = np.unique(np.diff(self.years, prepend=self.years[0]), return_inverse=True)
        transitions, noises = self.variability.observed_form(self.series, exactly(spans, self.loc))
        size = transitions.shape[-1]
        state, rows = transitions.new_zeros(size), []
        for kind in kinds.tolist():
            normals = Noise((*batch, size), noise.generator).normal()
            state = (transitions[..., kind, :, :] * state[..., None, :]).sum(-1)
            state = state + scatter(noises[..., kind, :, :], normals)
            rows.append(state[..., :count])
        errors = Noise((*batch, len(kinds), count), noise.generator).normal()
        departures = torch.stack(rows, -2) + errors * self._error[..., None, :]
        return as_tensor(self.loc + departures.reshape(noise.shape))


@functools.lru_cache(maxsize=16)
def _plan(years: bytes, present: bytes, exact: bool) -> Schedule:
    times = np.frombuffer(years)
    return Schedule.plan(times, np.frombuffer(present, bool).reshape(len(times), -1), exact)
