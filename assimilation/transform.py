"""Ensemble Kalman filters that take all of a cycle's observations at once."""

from typing import Any, ClassVar

import torch
from pydantic import Field, model_validator
from torch import Tensor

from mizzle.assimilation.algebra import evidence, kalman_update
from mizzle.assimilation.domains import Block, Domains
from mizzle.assimilation.forecasting import Forecaster
from mizzle.assimilation.geometry import Length, Space
from mizzle.assimilation.inflation import FiniteSize
from mizzle.assimilation.method import EnsembleKalman, Problem, Update
from mizzle.assimilation.noise import standard_normals
from mizzle.errors import SettingsError


class Localisable(EnsembleKalman):
    """A filter that can taper each observation's influence with distance.

    `half_width` is Gaspari and Cohn's. "auto" suits it to the number of members, and does without
    where they outnumber the variables.
    """

    has_likelihood: ClassVar[bool] = True

    half_width: Length | None = None
    # The half-width along the vertical axis.
    vertical: Length | None = None
    stride: int | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _not_finite_size(self) -> Any:
        if isinstance(self.inflation, FiniteSize):
            raise SettingsError("Finite-size inflation belongs to the smoother, IEnKS.")
        return self

    def begin(self, forecaster: Forecaster, members: Tensor) -> Domains | None:
        system, half_width = forecaster.system, self.half_width
        if half_width == float("inf") or (half_width == "auto" and len(members) >= system.size):
            half_width = None
        if half_width is None and self.vertical is None:
            return None
        space = Space(system.dynamics, half_width, self.vertical, len(members))
        domains = Domains(system, space, self.stride)
        return domains if domains.lattices else None

    def log_likelihood(self, problem: Problem, memory: Domains | None) -> Tensor:
        """With localisation, a sum over local analyses in which each observation counts once."""
        table = problem.table()
        if memory is None:
            gained = evidence(table[None])[0]
        else:
            blocks, gained = local_blocks(problem, memory), table.new_zeros(())
            uses = torch.zeros_like(problem.precision)
            for block in blocks:
                uses.index_add_(0, block.observations.flatten(), block.weights.square().flatten())
            for block in blocks:
                tapers = block.weights[..., 0].square()
                share = tapers.sum(1) / (tapers * uses[block.observations]).sum(1)
                gained = gained + evidence(table[block.observations] * block.weights) @ share
        misfit = problem.misfits(problem.predicted.mean(0)).square().sum()
        return 0.5 * (gained - misfit) + problem.log_normaliser()


def local_blocks(problem: Problem, domains: Domains) -> list[Block]:
    network = problem.network
    return network.remembered(
        "blocks", lambda: domains.blocks(network.places(domains.space), problem.forecast)
    )


class _AtOnce(Localisable):
    def innovations(self, problem: Problem) -> Tensor | None:
        """One for each member; or None, to move the mean and shrink the anomalies."""
        raise NotImplementedError

    def analyse(self, problem: Problem, memory: Domains | None) -> Update:
        forecast, innovations = problem.forecast, self.innovations(problem)
        table, mean = problem.table(innovations), forecast.mean(0)

        def increments(table: Tensor, anomalies: Tensor) -> Tensor:
            shift, shrunk = kalman_update(table, anomalies, shrink=innovations is None)
            return shift if shrunk is None else (shrunk - anomalies).add_(shift)

        if memory is None:
            change = increments(table[None], (forecast - mean).T[None])
            return Update(forecast + change[0].T)
        # A batched tensor makes room for the draws, inside vmap.
        analysis = forecast + table.new_zeros(())
        for block in local_blocks(problem, memory):
            rows = table.index_select(0, block.observations.flatten())
            local = rows.unflatten(0, block.observations.shape).mul_(block.weights)
            change = increments(local, forecast.T[block.columns] - mean[block.columns, None])
            change = change if block.shares is None else change * block.shares
            analysis.T.index_put_((block.columns,), change, accumulate=True)
        return Update(analysis, memory=memory)


class ETKF(_AtOnce):
    """The ensemble transform Kalman filter, with the symmetric square root."""

    name: ClassVar[str] = "etkf"

    def innovations(self, problem: Problem) -> None:
        return None


class LETKF(ETKF):
    """The ETKF at each grid point, with the observations near it."""

    name: ClassVar[str] = "letkf"

    half_width: Length | None = "auto"


class EnKF(_AtOnce):
    """Each member assimilates its own perturbed observations. The perturbations sum to zero."""

    name: ClassVar[str] = "enkf"

    def innovations(self, problem: Problem) -> Tensor:
        return perturbed_values(problem) - problem.predicted


class DEnKF(_AtOnce):
    """Sakov and Oke's deterministic filter, which applies half the gain to the anomalies."""

    name: ClassVar[str] = "denkf"

    def innovations(self, problem: Problem) -> Tensor:
        return problem.values - (problem.predicted + problem.predicted.mean(0)) / 2


def perturbed_values(problem: Problem) -> Tensor:
    noise = standard_normals(tuple(problem.predicted.shape), problem.generator)
    errors = torch.where(problem.precision > 0, 1 / problem.precision, 0.0)
    return torch.addcmul(problem.values, noise - noise.mean(0), errors)
