"""Observations of one run: where each lies among the model's times and on its grid."""

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle.dynamics.base import Dynamics
from mizzle.dynamics.clock import require_time
from mizzle.errors import DataError, listing
from mizzle.io.matching import match_labels, with_dimensions
from mizzle.io.units import in_units_of

if TYPE_CHECKING:
    from mizzle.operators.base import Operator


class Observation:
    """One field. Its `values` are in the model's units, along the `dims` of its site."""

    def __init__(self, dynamics: Dynamics, name: str, data: xr.DataArray) -> None:
        self.grid, self.name, self.data = dynamics.grid, name, data
        self.units, self.time = str(data.attrs["units"]), str(data.dims[0])
        self.own = dynamics.fields[name].dims
        self.dims: dict[str, Any] = {self.time: xr.DataArray(data[self.time].variable)}
        self.dims |= {dim: self.grid.coords[dim] for dim in self.own}
        # None where the data lie on points of the grid.
        self.operator = None if self._is_on_grid() else self._interpolation()
        self.dims = self.operator.dims if self.operator else self.dims
        self.values = self._laid_out(data)

    def expected(self, field: Tensor) -> Tensor:
        return self.operator(field) if self.operator else field

    def deviations(self, error: xr.DataArray) -> NDArray[np.float64]:
        """`error`, which has some of the data's labels, laid out like `values`."""
        owner = f"The error of {self.name!r}"
        error = in_units_of(error, self.units, owner, {"long_name": "error"})
        if not set(error.dims) <= set(self.data.dims):
            raise DataError(
                f"{owner} lies along {error.dims}, and the data along {self.data.dims}."
            )
        try:
            spread = error.reindex_like(self.data).variable.set_dims(dict(self.data.sizes))
        except ValueError as cause:
            raise DataError(f"{owner} does not line up with the data: {cause}") from None
        values, seen = self._laid_out(self.data.copy(data=spread.data)), ~np.isnan(self.values)
        if not (values[seen] > 0).all():
            raise DataError(f"{owner} must be positive wherever there is an observation.")
        return np.where(seen, values, values[seen].mean())

    def _laid_out(self, array: xr.DataArray) -> NDArray[np.float64]:
        if self.operator is None:
            owner = f"Variable {self.name!r}"
            return self.grid.align(array, self.own, owner, [self.time], gaps=True)
        valid = self.operator.valid
        return np.where(valid, array.transpose(*valid.dims), np.nan)

    def _is_on_grid(self) -> bool:
        named = with_dimensions(self.data, {dim: axis.attrs for dim, axis in self.dims.items()})
        if set(named.dims) != self.dims.keys():
            return False
        # Those without labels are matched by position.
        for dim in filter(named.coords.__contains__, self.own):
            axis, labels = self.grid.coords[dim], named[dim]
            if not labels.to_index().is_unique:
                return False
            found = match_labels(
                dim, axis.to_index(), axis.attrs, labels, f"Variable {self.name!r}"
            )
            if np.count_nonzero(found >= 0) < len(labels):
                return False
        return True

    def _interpolation(self) -> "Operator":
        # Only now, since it brings in SciPy's sparse matrices and trees.
        from mizzle.operators import Frame, interpolate

        data, time = self.data, self.time
        if self.own:
            source = Frame.of(self.grid, self.own, **{time: data[time]})
            moves = any(time in label.dims for key, label in data.coords.items() if key != time)
            operator = interpolate(source, data, over=list(self.dims) if moves else self.own)
            if operator.valid.size == data.size and set(operator.valid.dims) <= set(data.dims):
                return operator
        raise DataError(
            f"The observations of {self.name!r} lie along {data.dims}. They need one dimension of "
            f"time, and a position on each of its axes ({listing(self.own) or 'it has none'})."
        )


def own_fields(dynamics: Dynamics, observations: xr.Dataset | xr.DataArray) -> xr.Dataset:
    """The model's fields among `observations`, under its names."""
    if isinstance(observations, xr.DataArray) and observations.name is not None:
        observations = observations.to_dataset()
    if not isinstance(observations, xr.Dataset):
        raise DataError(
            "The observations must be a Dataset, as from mz.open_observations, or a DataArray with "
            "a name."
        )
    if not (fields := dynamics.fields_in(observations)):
        raise DataError(
            f"The observations ({listing(observations.data_vars)}) hold none of the fields of "
            f"{type(dynamics).__name__} ({listing(dynamics.fields)}). Rename those that are, or "
            "name them under [observations.sites]."
        )
    return xr.Dataset(fields)


def placed(dynamics: Dynamics, fields: xr.Dataset) -> tuple[dict[str, Observation], xr.DataArray]:
    """Each of the `own_fields`, and their times."""
    dim = require_time(fields, dynamics, "The observed data")
    data, observed = fields.sortby(dim), {}
    if not data.indexes[dim].is_unique:
        repeated = data.indexes[dim][data.indexes[dim].duplicated()]
        raise DataError(f"The observations repeat {dim} = {listing(repeated.unique(), 3)}.")
    for name in map(str, data.data_vars):
        array = dynamics.fields[name].converted(data[name], f"Variable {name!r}")
        if dim not in array.dims or array.isnull().all():
            raise DataError(f"Every observation of {name!r} is missing, or has no {dim}.")
        observed[name] = Observation(dynamics, name, array.transpose(dim, ...))
    return observed, data[dim]
