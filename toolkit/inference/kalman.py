"""Ensemble Kalman methods, which take the model's sensitivities from the ensemble itself.

They need no gradient and few runs of the model. They are exact for a linear model with Gaussian
priors and errors, and an approximation otherwise.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mizzle.errors import ModelError, SettingsError
from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key
from mizzle.inference.approximation import approximate_draws, gaussian_draws
from mizzle.inference.diagnostics import ess_between_runs
from mizzle.inference.engine import Method, Outcome
from mizzle.inference.weighting import Gaussian, covariance_root
from mizzle.program.checks import valid_prior_draws
from mizzle.program.density import Density
from mizzle.program.residuals import Residuals

MAX_SIZE = 1024
_LONGEST_STEP = 0.4
# Steps at full length before the sampler's draws count, and between one copy and the next.
_BURN_IN, _THINNING = 12, 2


@dataclass(frozen=True)
class _Ensemble:
    name: str
    members: Tensor  # run, member, variable
    steps: int = 0
    full_steps: int = 0
    kept: tuple[Tensor, ...] = ()
    converged: bool = False
    done: bool = False

    @property
    def status(self) -> Status:
        return Status(self.name, None, f"step {self.steps}")


class _Kalman(Method):
    # In an ensemble. By default 4 for each unknown, and at least 64, or 16 for a slow model.
    members: int | None = Field(default=None, ge=3)
    # The most steps before it gives up. Each runs the model once for each member.
    max_steps: int = Field(default=500, ge=1)

    def iterate(self, density: Density, runs: int, key: Key, progress: Progress) -> _Ensemble:
        size = density.size
        members = self.members or max(64 if density.batched else 16, 4 * size)
        if size > MAX_SIZE or members < size + 2:
            raise SettingsError(
                f"{self.name} takes at most {MAX_SIZE:,} unknowns and needs two more members than "
                f"unknowns, but has {size:,} unknowns and {members} members."
            )
        residuals = Residuals(density, key, self.name)
        points = valid_prior_draws(
            density, runs * members, key.child("prior"), at_least=runs * members
        )[0]
        if len(points) < runs * members:
            raise ModelError(
                "The model fails for too much of its prior to fill an ensemble. Use method='smc'."
            )
        state = _Ensemble(self.name, points[: runs * members].view(runs, members, size))
        return drive(partial(self._step, residuals), state, key.child("steps"), progress)

    def _step(self, residuals: Residuals, state: _Ensemble, key: Key) -> _Ensemble:
        members, generator = state.members, key.generator(state.members.device)
        misfits = residuals(members.flatten(0, 1)).unflatten(0, members.shape[:2])
        working = misfits.isfinite().all(-1)
        if (working.sum(1) < 2).any():
            raise ModelError(
                f"At step {state.steps} the model failed for a whole ensemble. Use method='smc'."
            )
        # A member that blew up gives way to a copy of one that did not.
        copies = torch.multinomial(
            working.to(members.dtype), working.shape[1], True, generator=generator
        )
        source = torch.where(
            working, torch.arange(working.shape[1], device=working.device), copies
        )[..., None]
        state = replace(state, members=members.take_along_dim(source, 1), steps=state.steps + 1)
        state = self.update(state, misfits.take_along_dim(source, 1), generator)
        return replace(state, done=state.converged or state.steps == self.max_steps)

    def update(self, state: _Ensemble, misfits: Tensor, generator: torch.Generator) -> _Ensemble:
        raise NotImplementedError

    def unfinished(self, state: _Ensemble) -> list[str]:
        message = (
            f"The ensemble was still moving after {state.steps} steps. Raise `max_steps` or "
            "`members`, or use method='smc'."
        )
        return [] if state.converged else [message]


def _anomalies(rows: Tensor) -> Tensor:
    """Departures from the ensemble mean, scaled so that their Gram matrix is the covariance."""
    return (rows - rows.mean(1, keepdim=True)) / math.sqrt(rows.shape[1])


class EKI(_Kalman):
    """Ensemble Kalman inversion, with the prior as a penalty. It gives a point estimate."""

    name: ClassVar[str] = "eki"
    point_estimate: ClassVar[bool] = True

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        state = self.iterate(density, 1, key, progress)
        point = state.members.mean(1)
        stats = {"lp": density.log_density(point)}
        return Outcome(
            density.values(point, key),
            (1, 1),
            stats,
            {"steps": state.steps},
            self.unfinished(state),
        )

    def update(self, state: _Ensemble, misfits: Tensor, generator: torch.Generator) -> _Ensemble:
        members, anomalies = state.members[0], _anomalies(state.members)[0]
        modes, spreads, directions = torch.linalg.svd(_anomalies(misfits)[0], full_matrices=False)
        # Only as many modes as unknowns come from the model's slope; the rest from its curvature.
        modes, spreads, directions = (
            modes[:, : members.shape[1]],
            spreads[: members.shape[1]],
            directions[: members.shape[1]],
        )
        remaining = directions @ misfits[0].mean(0)
        # The mean moves by a Kalman update of at most two spreads. The members close in on it
        # along the modes where it has caught up, until each is a tenth of the posterior's width.
        shift = (remaining / spreads.clamp(min=1e-30)).clamp(-2, 2)
        factor = torch.where(remaining.abs() > 2 * spreads, 1.3, (0.1 / spreads).clamp(0.5, 1.3))
        anomalies = anomalies + (modes * (factor - 1)) @ (modes.T @ anomalies)
        mean = members.mean(0) - (modes @ shift) @ _anomalies(state.members)[0]
        converged = bool(spreads.max() < 0.15 and remaining.norm() < 0.01)
        return replace(
            state, members=(mean + math.sqrt(len(members)) * anomalies)[None], converged=converged
        )


class EKS(_Kalman):
    """The ensemble Kalman sampler, with the correction for a finite ensemble (ALDI).

    It needs Gaussian errors of known size. A Gaussian with the draws' moments is weighed against
    the posterior, to say whether the model is linear enough for it.
    """

    name: ClassVar[str] = "eks"

    # Independent ensembles, whose spread gives the ESS.
    runs: int = Field(default=8, ge=4)
    # Copies of the ensembles are kept until every unknown has this effective sample size.
    ess: int = Field(default=1000, ge=1)

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        density.require_room(4 * self.ess)
        state = self.iterate(density, self.runs, key, progress)
        points = torch.cat(state.kept or (state.members,), 1)
        pooled = points.flatten(0, 1)
        draw = partial(gaussian_draws, density, Gaussian(pooled.mean(0), covariance_root(pooled).T))
        check = approximate_draws(density, draw, 2000 if density.batched else 500, key)
        diagnostics = {
            "ess": float(ess_between_runs(points).min()),
            "pareto_k": check.diagnostics["pareto_k"],
            "steps": state.steps,
        }
        return Outcome(
            density.values(pooled, key),
            (self.runs, points.shape[1]),
            {},
            diagnostics,
            self.unfinished(state) + check.problems,
        )

    def update(self, state: _Ensemble, misfits: Tensor, generator: torch.Generator) -> _Ensemble:
        members, anomalies, responses = (
            state.members,
            _anomalies(state.members),
            _anomalies(misfits),
        )
        _, count, size = members.shape
        pull = misfits @ (responses.mT @ anomalies) - (size + 1) / count * (
            members - members.mean(1, keepdim=True)
        )
        # The step is short while the ensemble is much wider than the posterior, or far from it.
        stiffness = torch.linalg.matrix_norm(responses, 2).square()
        distance = (misfits.mean(1, keepdim=True) @ responses.mT).flatten(1).norm(dim=1)
        step = torch.minimum(0.7 / stiffness, 2 / distance).clamp(max=_LONGEST_STEP)[:, None, None]
        noise = torch.randn(
            members.shape, generator=generator, dtype=members.dtype, device=members.device
        )
        # This variance, in place of 2 * step, makes a linear model's spread exact at any step.
        noise = torch.sqrt(step * (2 - step)) * noise @ covariance_root(members)
        members = members - step * pull + noise

        full_steps = state.full_steps + int(step.mean() > 0.5 * _LONGEST_STEP)
        state = replace(state, members=members, full_steps=full_steps)
        if full_steps <= _BURN_IN or state.steps % _THINNING:
            return state
        kept = (*state.kept, members)
        points = torch.cat(kept, 1)
        enough = points.shape[:2].numel() >= 3 * self.ess and bool(
            ess_between_runs(points).min() >= self.ess
        )
        return replace(state, kept=kept, converged=enough)
