"""The ensemble adjustment Kalman filter, which takes one observation after another."""

import math
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mizzle.assimilation.domains import MAX_PAIRS, Domains, as_index, as_like
from mizzle.assimilation.geometry import Floats, Indices, Length
from mizzle.assimilation.method import Problem, Update
from mizzle.assimilation.transform import Localisable
from mizzle.errors import SettingsError

_PAIRS_A_SEARCH = 2**20


class _Round(NamedTuple):
    """Observations too far apart to touch the same variable, which can therefore go together."""

    observations: Tensor
    rows: Tensor
    tapers: Tensor


class EAKF(Localisable):
    """Anderson's serial filter. Its taper acts on the regression of each variable on each value."""

    name: ClassVar[str] = "eakf"

    half_width: Length | None = "auto"
    stride: Literal[1] = 1

    def analyse(self, problem: Problem, memory: None) -> Update:
        forecast, count, domains = problem.forecast, len(problem.values), problem.setup
        # Each observation's row is its negative misfit, so that its mean is minus the innovation.
        observed = problem.misfits(problem.predicted).T / -math.sqrt(len(forecast) - 1)
        mean = forecast.mean(0)
        if domains is None:
            # Unlocalised, the state follows the members' weights, which are fewer.
            identity = torch.eye(len(forecast), dtype=forecast.dtype, device=forecast.device)
            rows = torch.cat([identity, observed])
            for index in range(count):
                # Those that are done with need no further update.
                end = len(forecast) + count - index - 1
                anomalies, change = _adjustment(rows[end])
                rows = torch.addcmul(rows[:end], (rows[:end] @ anomalies)[:, None], change)
            return Update(torch.addmm(mean, rows.T, forecast - mean))
        rows = torch.cat([observed, (forecast - mean).T])
        for own, near, tapers in problem.network.remembered(
            "rounds", lambda: _rounds(domains, problem.network.places(domains.space), forecast)
        ):
            anomalies, change = _adjustment(rows.index_select(0, own))
            slopes = torch.bmm(rows[near], anomalies.unsqueeze(2)) * tapers
            rows.index_put_((near,), slopes * change.unsqueeze(1), accumulate=True)
        return Update(mean + rows[count:].T)


def _adjustment(observed: Tensor) -> tuple[Tensor, Tensor]:
    """An observation's anomalies, and what a row gains for each unit of its product with them."""
    mean = observed.mean(-1, keepdim=True)
    anomalies = observed - mean
    total = anomalies.square().sum(-1, keepdim=True) + 1
    return anomalies, torch.addcdiv(mean / -total, anomalies, total + total.sqrt(), value=-1)


def _rounds(domains: Domains, places: Floats, like: Tensor) -> list[_Round]:
    """The rows that each observation updates: first those of observations, then the state's."""
    space = domains.space
    targets = np.concatenate([places, domains.column_places()])
    unplaced = np.isnan(targets[:, :-1]).any(1)
    turn = _turns(places[:, :-1], space.box)
    order, company = np.argsort(turn, kind="stable"), np.bincount(turn)
    rounds, pairs = [], 0
    for centres, rows, tapers in space.neighbours(places[order], targets, _PAIRS_A_SEARCH):
        if (pairs := pairs + rows.size) > MAX_PAIRS:
            raise SettingsError(
                f"The observations would update over {MAX_PAIRS:,} variables between them. Thin "
                "them, shorten half_width, or use the LETKF."
            )
        own = order[centres]
        # What has no position takes the mean increment of a round.
        tapers = np.where(unplaced[rows], tapers / company[turn[own], None], tapers)
        for part in np.split(np.arange(len(own)), np.flatnonzero(np.diff(turn[own])) + 1):
            width = np.count_nonzero(tapers[part], axis=1).max()
            rounds.append(
                _Round(
                    as_index(own[part], like),
                    as_index(rows[part, :width], like),
                    as_like(tapers[part, :width, None], like),
                )
            )
    return rounds


def _turns(places: Floats, periods: list[float]) -> Indices:
    """A round for each observation. Those of one round lie four half-widths apart, or more."""
    lost = np.isnan(places).any(1)
    cells = np.floor(np.nan_to_num(places) / 4).astype(np.intp)
    for axis, period in enumerate(periods):
        if period:
            # An even number, so that neighbours across the seam differ too.
            number = max(1, 2 * math.floor(period / 8))
            cells[:, axis] = np.minimum(
                np.nan_to_num(places[:, axis]) * number / period, number - 1
            )
    _, cell, sizes = np.unique(cells, axis=0, return_inverse=True, return_counts=True)
    rank = np.empty(len(places), np.intp)
    rank[np.argsort(cell, kind="stable")] = np.arange(len(places)) - np.repeat(
        sizes.cumsum() - sizes, sizes
    )
    colour = rank * 2 ** places.shape[1] + (cells % 2) @ 2 ** np.arange(places.shape[1])
    colour[lost] = -1 - np.arange(lost.sum())
    return np.unique(colour, return_inverse=True)[1]
