"""Which parameters an emulator's outputs respond to, and how."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle.emulators.designs import sobol_points
from mizzle.emulators.emulator import Emulator, fitted
from mizzle.emulators.priors import GivenPriors, Priors
from mizzle.emulators.tables import frame_of
from mizzle.execution.random import Key


def _means(emulator: Emulator, priors: Priors, quantiles: Tensor) -> Tensor:
    return emulator.columns(emulator.inputs.unit_of(priors.values(quantiles)))[0]


@torch.no_grad()
def sobol_indices(
    emulator: Any, priors: GivenPriors | None = None, *, draws: int = 2048, seed: int | None = 0
) -> xr.Dataset:
    """The share of each output's variance over the priors that each parameter accounts for.

    Along `order`, "first" is the share of the parameter alone and "total" includes its
    interactions (Saltelli's and Jansen's estimators). A field has them for every cell. They are of
    the emulator's mean, so they leave out what it takes for noise.
    """
    inner = fitted(emulator)
    chosen = Priors.of(priors, inner.inputs)
    points = sobol_points(draws, 2 * len(chosen), Key.from_seed(seed)).to(inner.device)
    base, other = points.chunk(2, 1)
    at_base, at_other = _means(inner, chosen, base), _means(inner, chosen, other)
    both = torch.cat([at_base, at_other])
    anomalies, at_other = both - both.mean(0), at_other - both.mean(0)
    first, total = [], []
    for column in range(len(chosen)):
        mixed = base.clone()
        mixed[:, column] = other[:, column]
        change = _means(inner, chosen, mixed) - at_base
        first.append(at_other.T @ change / draws)
        total.append(change.T @ change / (2 * draws))
    # A cell is linear in the columns, so their covariances give its variances.
    covariances = [*first, *total, anomalies.T @ anomalies / len(both)]
    labels = {"order": ["first", "total"], "parameter": list(chosen.unknown)}
    frame, indices = frame_of({k: len(v) for k, v in labels.items()}, labels), {}
    for output in inner.outputs:
        own = (matrix[output.columns][:, output.columns] for matrix in covariances)
        variances = torch.stack([(output.basis @ m * output.basis).sum(1) for m in own])
        shares = output.label((variances[:-1] / variances[-1]).clamp(0, 1), frame)
        indices[output.name] = shares.drop_attrs(deep=False).assign_attrs(units="1")
    return xr.Dataset(indices)


@torch.no_grad()
def main_effects(
    emulator: Any,
    priors: GivenPriors | None = None,
    *,
    points: int = 15,
    draws: int = 128,
    seed: int | None = 0,
) -> xr.Dataset:
    """Each output's mean over the other parameters, as one moves through its prior.

    The dimensions are `parameter` and `quantile`, and the coordinate `value` is where that is.
    """
    inner = fitted(emulator)
    chosen = Priors.of(priors, inner.inputs)
    base = sobol_points(draws, len(chosen), Key.from_seed(seed)).to(inner.device)
    levels, curves = base.new_tensor(np.linspace(0.02, 0.98, points)), []
    for column in range(len(chosen)):
        moved = base.repeat(points, 1, 1)
        moved[..., column] = levels[:, None]
        means = _means(inner, chosen, moved.flatten(0, 1))
        curves.append(means.unflatten(0, (points, draws)).mean(1))
    places = chosen.values(levels[:, None].expand(-1, len(chosen)))
    labels: dict[str, Any] = {"parameter": list(chosen.unknown), "quantile": levels.cpu().numpy()}
    values = torch.stack([places[name] for name in chosen.unknown]).cpu().numpy()
    frame = frame_of(
        {k: len(v) for k, v in labels.items()}, {**labels, "value": (tuple(labels), values)}
    )
    columns = torch.stack(curves)
    return xr.Dataset(
        {o.name: o.label(o.values(columns[..., o.columns]), frame) for o in inner.outputs}
    )
