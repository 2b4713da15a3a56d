"""The labelled axes that a model's state lives on."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from mizzle.errors import DataError, choices
from mizzle.io.units import convert


class Grid:
    """One coordinate for each dimension, as in `Grid(y=..., x=...)`.

    A DataArray keeps its attributes, and a whole number counts from 0. Lengths without units are
    in metres. Along a `periodic` axis the last point lies beside the first.
    """

    def __init__(
        self, periodic: str | Sequence[str] = (), **axes: xr.DataArray | ArrayLike
    ) -> None:
        self.coords: dict[str, xr.DataArray] = {}
        self.periodic = (periodic,) if isinstance(periodic, str) else tuple(periodic)
        self.sizes: dict[str, int] = {}
        for name, axis in axes.items():
            values = np.arange(axis) if isinstance(axis, int) else np.asarray(axis)
            if values.ndim != 1:
                raise DataError(f"Axis {name!r} must be 1-D, but has shape {values.shape}.")
            attrs = axis.attrs if isinstance(axis, xr.DataArray) else {}
            self.coords[name] = xr.DataArray(values, dims=name, name=name, attrs=dict(attrs))
            self.sizes[name] = len(values)
        self.shape(self.periodic)

    def shape(self, dims: Sequence[str]) -> tuple[int, ...]:
        try:
            return tuple(self.sizes[dim] for dim in dims)
        except KeyError as error:
            (dim,) = error.args
            raise DataError(f"The grid has no axis {dim!r}. {choices(dim, self.sizes)}") from None

    def spacing(self, dim: str) -> float:
        """The distance in metres from each point to the next; negative if the axis descends."""
        self.shape([dim])
        axis = self.coords[dim]
        values = axis.to_numpy().astype(np.float64)
        metres = convert(values, str(axis.attrs.get("units", "m")), "m", f"Coordinate {dim!r}")
        steps = np.diff(metres)
        # Loose enough for coordinates that were rounded, or stored as float32.
        if not len(steps) or not (np.abs(steps - steps.mean()) < 0.05 * abs(steps.mean())).all():
            raise DataError(
                f"Coordinate {dim!r} needs two or more evenly spaced points. Interpolate the data "
                "to an even grid first."
            )
        return float(steps.mean())
