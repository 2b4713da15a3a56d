"""Ensemble Kalman filters that take all of a cycle's observations at once."""

from functools import partial
from typing import Any, ClassVar

import torch
from pydantic import Field, model_validator
from torch import Tensor

from mizzle.assimilation.domains import Domains, Region
from mizzle.assimilation.forecasting import Forecaster
from mizzle.assimilation.geometry import Length, Space
from mizzle.assimilation.inflation import FiniteSize
from mizzle.assimilation.method import EnsembleKalman, Problem, Update
from mizzle.assimilation.noise import standard_normals
from mizzle.errors import SettingsError
from mizzle.execution.workers import Workers
from mizzle.kalman import evidence, kalman_update


class Localisable(EnsembleKalman):
    """A filter that can taper each observation's influence with distance."""

    has_likelihood: ClassVar[bool] = True

    # Gaspari and Cohn's, in the grid's units or as text such as "500 km". None is no localisation.
    # "auto" suits it to the number of members, and does without if they outnumber the variables.
    half_width: Length | None = None
    # The half-width along the vertical axis.
    vertical: Length | None = None
    # Analyse every so many points, and blend between them. By default 1, or more on a large plane.
    stride: int | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _not_finite_size(self) -> Any:
        if isinstance(self.inflation, FiniteSize):
            raise SettingsError("Finite-size inflation belongs to the smoother, IEnKS.")
        return self

    def prepare(self, forecaster: Forecaster, members: Tensor) -> Domains | None:
        system, half_width = forecaster.system, self.half_width
        if half_width == float("inf") or (half_width == "auto" and len(members) >= system.size):
            half_width = None
        if half_width is None and self.vertical is None:
            return None
        space = Space(system.dynamics, half_width, self.vertical, len(members))
        domains = Domains(system, space, self.stride, forecaster.workers)
        return domains if domains.lattices else None

    def log_likelihood(self, problem: Problem, memory: None) -> Tensor:
        """With localisation, a sum over local analyses in which each observation counts once."""
        table = problem.table()
        if problem.setup is None:
            gained = evidence(table[None])[0]
        else:
            blocks = [
                (region.observations[block.observations], block.weights)
                for region in _regions(problem)[0]
                for block in region.blocks
            ]
            uses, gained = torch.zeros_like(problem.precision), table.new_zeros(())
            for rows, weights in blocks:
                uses.index_add_(0, rows.flatten(), weights.square().flatten())
            for rows, weights in blocks:
                tapers = weights[..., 0].square()
                share = tapers.sum(1) / (tapers * uses[rows]).sum(1)
                gained = gained + evidence(table[rows] * weights) @ share
        misfit = problem.misfits(problem.expected).square().sum()
        return 0.5 * (gained - misfit) + problem.log_normaliser()


def _regions(problem: Problem) -> tuple[list[Region], Workers]:
    """The regions of the problem's network, and workers that are sent them once."""
    network, domains = problem.network, problem.setup

    def find() -> tuple[list[Region], Workers]:
        regions = domains.regions(network.places(domains.space), problem.forecast)
        workers = Workers(domains.workers.client if len(regions) > 1 else None)
        workers.share(*regions)
        return regions, workers

    return network.remembered("regions", find)


class _AtOnce(Localisable):
    def innovations(self, problem: Problem) -> Tensor | None:
        """One for each member; or None, to move the mean and shrink the anomalies."""
        raise NotImplementedError

    def analyse(self, problem: Problem, memory: None) -> Update:
        forecast, innovations = problem.forecast, self.innovations(problem)
        table, anomalies = problem.table(innovations), (forecast - forecast.mean(0)).T
        shrink = innovations is None
        if problem.setup is None:
            return Update(forecast + _increments(table[None], anomalies[None], shrink)[0].T)
        regions, workers = _regions(problem)
        if len(regions) == 1 and regions[0].covers(table, anomalies):
            return Update(forecast + _analyse_region(shrink, (regions[0], table, anomalies)).T)
        jobs = ((r, table[r.observations], anomalies[r.columns]) for r in regions)
        # Adding a zero of the table's makes room for its draws, inside vmap.
        analysis = forecast + table.new_zeros(())
        changes = workers.map(partial(_analyse_region, shrink), jobs)
        for region, change in zip(regions, changes, strict=True):
            analysis[:, region.columns] += change.T
        return Update(analysis)


def _increments(table: Tensor, anomalies: Tensor, shrink: bool) -> Tensor:
    shift, shrunk = kalman_update(table, anomalies, shrink=shrink)
    return shift if shrunk is None else (shrunk - anomalies).add_(shift)


def _analyse_region(shrink: bool, job: tuple[Region, Tensor, Tensor]) -> Tensor:
    region, table, anomalies = job
    table, anomalies = table.contiguous(), anomalies.contiguous()
    total = table.new_zeros(anomalies.shape)
    for block in region.blocks:
        local = _rows(table, block.observations).mul_(block.weights)
        change = _increments(local, _rows(anomalies, block.columns), shrink)
        change = change if block.shares is None else change * block.shares
        total.index_put_((block.columns,), change, accumulate=True)
    return total


def _rows(matrix: Tensor, indices: Tensor) -> Tensor:
    return matrix.index_select(0, indices.view(-1)).view(*indices.shape, -1)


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
        return problem.values - problem.predicted.lerp(problem.expected, 0.5)


def perturbed_values(problem: Problem) -> Tensor:
    noise = standard_normals(tuple(problem.predicted.shape), problem.generator)
    errors = torch.where(problem.precision > 0, 1 / problem.precision, 0.0)
    return torch.addcmul(problem.values, noise - noise.mean(0), errors)
