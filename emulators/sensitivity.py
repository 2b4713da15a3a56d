"""Which parameters an emulator's outputs respond to, and how."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle.emulators.designs import require_count, sobol_points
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
    the mean of `emulator`, so they leave out what it takes for noise. `priors` are as for
    `Calibration`, and each index is an average over `draws` points, which `seed` places.
    """
    inner = fitted(emulator)
    chosen = Priors.of(priors, inner.inputs)
    require_count(draws, 2 * len(chosen), "draws")
    points = sobol_points(draws, 2 * len(chosen), Key.from_seed(seed)).to(inner.device)
    base, other = points.chunk(2, 1)
    at_base, at_other = _means(inner, chosen, base), _means(inner, chosen, other)
    both = torch.cat([at_base, at_other])
    anomalies, at_other = both - both.mean(0), at_other - both.mean(0)

    def covariances(left: Tensor, right: Tensor) -> Tensor:
        """Of every cell, which is linear in its output's columns."""
        own = ((o.basis, left[:, o.columns].T @ right[:, o.columns]) for o in inner.outputs)
        return torch.cat([(basis @ matrix * basis).sum(1) for basis, matrix in own]) / len(left)

    first, total = [], []
    for column in range(len(chosen)):
        mixed = base.clone()
        mixed[:, column] = other[:, column]
        change = _means(inner, chosen, mixed) - at_base
        first.append(covariances(at_other, change))
        total.append(covariances(change, change) / 2)
    shares = (torch.stack([*first, *total]) / covariances(anomalies, anomalies)).clamp(0, 1)
    labels = {"order": ["first", "total"], "parameter": list(chosen.unknown)}
    frame = frame_of({name: len(own) for name, own in labels.items()}, labels)
    parts = shares.split([len(output.offset) for output in inner.outputs], 1)
    return xr.Dataset(
        {
            output.name: output.label(part, frame).drop_attrs(deep=False).assign_attrs(units="1")
            for output, part in zip(inner.outputs, parts, strict=True)
        }
    ).sel(parameter=inner.inputs.in_order(chosen.unknown))


@torch.no_grad()
def main_effects(
    emulator: Any,
    priors: GivenPriors | None = None,
    *,
    points: int = 15,
    draws: int = 128,
    seed: int | None = 0,
) -> xr.Dataset:
    """The mean of `emulator` over the other parameters, as one moves through its prior.

    The dimensions are `parameter` and `quantile`, with `points` of those. The coordinates `value`
    and `value_units` say where each is. `priors`, `draws` and `seed` are as for `sobol_indices`.
    """
    inner = fitted(emulator)
    chosen = Priors.of(priors, inner.inputs)
    require_count(draws, len(chosen), "draws")
    require_count(points, draws * len(chosen), "points")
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
    units = [inner.inputs.units.get(name, "") for name in chosen.unknown]
    where = {"value": (tuple(labels), values), "value_units": ("parameter", units)}
    frame = frame_of({name: len(own) for name, own in labels.items()}, labels | where)
    columns = torch.stack(curves)
    return xr.Dataset(
        {o.name: o.label(o.values(columns[..., o.columns]), frame) for o in inner.outputs}
    ).sel(parameter=inner.inputs.in_order(chosen.unknown))
