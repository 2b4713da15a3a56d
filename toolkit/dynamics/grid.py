"""The labelled axes that a model's state lives on."""

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from mizzle.errors import DataError, choices
from mizzle.io.units import convert


class Grid:
    """One coordinate for each dimension, as in `Grid(y=..., x=...)`.

    A DataArray keeps its attributes. Lengths without units are in metres.
    """

    def __init__(self, **axes: xr.DataArray | ArrayLike) -> None:
        self.coords: dict[str, xr.DataArray] = {}
        for name, axis in axes.items():
            values = np.asarray(axis)
            if values.ndim != 1:
                raise DataError(f"Axis {name!r} must be 1-D, but has shape {values.shape}.")
            attrs = axis.attrs if isinstance(axis, xr.DataArray) else {}
            self.coords[name] = xr.DataArray(values, dims=name, name=name, attrs=dict(attrs))

    def spacing(self, dim: str) -> float:
        """The distance in metres from each point to the next; negative if the axis descends."""
        if dim not in self.coords:
            raise DataError(f"The grid has no axis {dim!r}. {choices(dim, self.coords)}")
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
