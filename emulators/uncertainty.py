"""Observation error and model discrepancy, as users state them and as covariances."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from mizzle.dist.base import Distribution
from mizzle.emulators.alignment import in_units_like, is_latitude, is_longitude, spread_over
from mizzle.emulators.outputs import Output
from mizzle.emulators.tables import as_numbers, tensor_of
from mizzle.errors import DataError, SettingsError, choices, listing
from mizzle.operators.sphere import EARTH_RADIUS, unit_vectors

MOST_DENSE_CELLS = 8000


@dataclass(frozen=True)
class Error:
    """A Gaussian error of standard deviation sqrt(scale^2 + (relative * observed)^2).

    - `scale`: a number, or an array or DataArray like the output.
    - `relative`: a share of the observed value.
    - `length`: errors at a distance d have the correlation exp(-d / length). A number is in km on a
      map, and otherwise in the coordinate's units, or days for dates. A mapping gives one for each
      dimension, with "km" for the sphere; errors are independent along those that it leaves out.
    - `covariance`: a matrix over the output's cells, in place of those three.
    - `factor`: the prior of an unknown that multiplies the deviations, and that calibration learns.
    """

    scale: Any = None
    relative: float = 0.0
    length: float | Mapping[str, float] | None = None
    covariance: Any = None
    factor: Distribution | None = None

    def __post_init__(self) -> None:
        stated = self.scale is not None or self.relative or self.length is not None
        if self.covariance is not None and stated:
            raise SettingsError("An Error with a `covariance` takes no scale, relative or length.")


@dataclass(frozen=True)
class Spread:
    """An `Error` for the cells of one output."""

    scale: Tensor
    # Between the cells that it is given; None if they are independent.
    correlation: Callable[[Tensor], Tensor] | None = None
    factor: Distribution | None = None

    def matrix(self, cells: Tensor) -> Tensor:
        if len(cells) > MOST_DENSE_CELLS:
            raise DataError(
                f"Correlated or learned errors take at most {MOST_DENSE_CELLS:,} observed cells an "
                f"output, not {len(cells):,}. Compare on a coarser grid."
            )
        scale = self.scale[..., cells]
        if self.correlation is None:
            return torch.diag_embed(scale.square())
        return scale[..., None] * self.correlation(cells) * scale[..., None, :]


def as_error(given: Any, output: Output) -> Error:
    """A prior stands for an unknown deviation, and a square matrix for a covariance."""
    if isinstance(given, Error):
        return given
    if isinstance(given, Distribution):
        return Error(1.0, factor=given)
    shape = tuple(given.shape) if hasattr(given, "shape") else np.shape(given)
    is_matrix = output.frame.ndim == 1 and shape == output.frame.shape * 2
    return Error(covariance=given) if is_matrix else Error(given)


def resolve(
    given: Any, output: Output, observed: Tensor | None, kind: str, slope: Tensor
) -> Spread:
    """`kind` is the argument's name. `slope` converts deviations that state no units."""
    error, what, like = as_error(given, output), f"The {kind} of {output.name}", output.offset
    if error.covariance is not None:
        return _from_matrix(error, output, what, slope)
    scale = 0.0 if error.scale is None else error.scale
    if error.scale is None and not error.relative and error.factor is not None:
        scale = 1.0
    if isinstance(scale, Tensor):
        # It may be a drawn value, which cannot be looked at.
        if scale.shape not in ((), output.frame.shape):
            raise DataError(f"{what} has shape {tuple(scale.shape)}, not {output.frame.shape}.")
        scale = scale.to(like).expand(output.frame.shape).reshape(-1)
        scale = torch.where(scale >= 0, scale, math.nan)
    else:
        slope = torch.ones_like(slope) if _states_units(scale, output) else slope
        scale = in_units_like(scale, output.frame, what, difference=True)
        scale = tensor_of(spread_over(scale, output.frame, what), like.device).flatten()
        if (scale < 0).any() or scale.isinf().any() or not error.relative >= 0:
            raise SettingsError(f"{what} is a standard deviation: finite, and not negative.")
        if observed is not None and (scale.isnan() & (observed + like).isfinite()).any():
            raise DataError(f"{what} is missing or NaN at places that are observed.")
    scale = scale * slope
    if error.relative:
        if observed is None:
            raise SettingsError(f"{what} is relative to observations. Give it as a `scale` here.")
        scale = torch.hypot(scale, error.relative * observed)
    correlation = None if error.length is None else _by_distance(error.length, output, what)
    return Spread(scale, correlation, error.factor)


def _states_units(given: Any, output: Output) -> bool:
    return isinstance(given, xr.DataArray) and all(
        x.attrs.get("units") for x in (given, output.frame)
    )


def _from_matrix(error: Error, output: Output, what: str, slope: Tensor) -> Spread:
    given, size = error.covariance, len(output.offset)
    if _states_units(given, output):
        squared = xr.DataArray(attrs={"units": f"({output.frame.attrs['units']})2"})
        given, slope = in_units_like(given, squared, what, difference=True), torch.ones_like(slope)
    if isinstance(given, xr.DataArray) and given.ndim == 2 and given.indexes:
        labels = next(iter(given.indexes.values()))
        axes = [given.indexes.get(dim, labels) for dim in given.dims]
        given = pd.DataFrame(given.to_numpy(), *axes)
    ours = output.frame.indexes.get(output.frame.dims[0]) if output.frame.ndim == 1 else None
    labelled = isinstance(given, pd.DataFrame) and not isinstance(given.index, pd.RangeIndex)
    if labelled and ours is not None:
        if lacking := [x for x in ours if x not in given.index or x not in given.columns]:
            raise DataError(f"{what} has no row and column for {listing(lacking, 5)}.")
        given = given.loc[ours, ours]
    matrix = tensor_of(as_numbers(given, what), output.offset.device)
    if matrix.shape != (size, size):
        raise DataError(f"{what} must be {size} by {size}, not {tuple(matrix.shape)}.")
    scale = matrix.diagonal().sqrt()
    correlation = (matrix / scale / scale[:, None]).where(scale * scale[:, None] != 0, 0.0)
    nudged = correlation + 1e-8 * torch.eye(size, dtype=matrix.dtype, device=matrix.device)
    symmetric = torch.allclose(correlation, correlation.T, atol=1e-6)
    if not symmetric or torch.linalg.cholesky_ex(nudged).info:
        raise DataError(f"{what} is not a covariance: symmetric, with no negative eigenvalue.")
    return Spread(scale * slope, lambda cells: correlation[cells][:, cells], error.factor)


def _by_distance(
    length: float | Mapping[str, float], output: Output, what: str
) -> Callable[[Tensor], Tensor]:
    frame = output.frame
    sphere = [
        next((c for c in frame.coords.values() if test(c) and c.ndim), None)
        for test in (is_latitude, is_longitude)
    ]
    latitude, longitude = sphere
    known = [*map(str, frame.dims), *(["km"] if all(c is not None for c in sphere) else [])]
    if not isinstance(length, Mapping):
        if "km" not in known and frame.ndim != 1:
            raise SettingsError(f"{what} needs a length for each of {listing(known)}, by name.")
        length = {known[-1]: length}
    columns, covered = [], set()
    for name, size in length.items():
        if name not in known or not size > 0:
            raise SettingsError(
                f"{what} cannot have a length of {size} along {name!r}. {choices(name, known)}"
            )
        if name == "km" and latitude is not None and longitude is not None:
            north, east = (c.variable.set_dims(frame.sizes) for c in (latitude, longitude))
            vectors = unit_vectors(north, east) * EARTH_RADIUS / (1e3 * size)
            columns += [xr.Variable(frame.dims, part) for part in np.moveaxis(vectors, -1, 0)]
            covered |= {*latitude.dims, *longitude.dims}
        else:
            columns.append(xr.Variable(name, _positions(frame[name], what) / size))
            covered.add(name)
    columns += [xr.Variable(d, 1e3 * np.arange(frame.sizes[d])) for d in set(frame.dims) - covered]
    spread_out = [xr.Variable.set_dims(c, frame.sizes).values.ravel() for c in columns]
    places = tensor_of(np.stack(spread_out, 1), output.offset.device)

    def correlation(cells: Tensor) -> Tensor:
        mode = "donot_use_mm_for_euclid_dist"
        return torch.cdist(places[cells], places[cells], compute_mode=mode).neg_().exp_()

    return correlation


def _positions(coordinate: xr.DataArray, what: str) -> Any:
    values = coordinate.to_numpy()
    if values.dtype.kind in "mM" or hasattr(values[0], "calendar"):
        return np.asarray(pd.to_timedelta(values - values[0]) / pd.Timedelta(days=1))
    return as_numbers(values, f"{what} has a length along {coordinate.name!r}, whose labels")
