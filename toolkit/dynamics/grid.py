"""The labelled axes that a model's state lives on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from mizzle.errors import DataError, choices
from mizzle.io.matching import counterpart
from mizzle.io.times import time_dimension
from mizzle.io.units import convert
from mizzle.program.labels import Axes


class Grid:
    """One coordinate for each dimension, as in `Grid(y=..., x=...)`.

    periodic: the axes along which the last point lies beside the first.
    axes: values, or a whole number to count from 0. A DataArray keeps its attributes. Lengths
        without units are in metres.
    """

    def __init__(
        self, periodic: str | Sequence[str] = (), **axes: xr.DataArray | ArrayLike
    ) -> None:
        self.coords: dict[str, xr.DataArray] = {}
        # Coordinates that are not axes, such as a latitude at each point, and any grid mapping.
        self.labels: dict[str, xr.Variable] = {}
        self.periodic = (periodic,) if isinstance(periodic, str) else tuple(periodic)
        self.sizes: dict[str, int] = {}
        for name, axis in axes.items():
            values = np.arange(axis) if isinstance(axis, int | np.integer) else np.asarray(axis)
            if values.ndim != 1:
                raise DataError(
                    f"Axis {name!r} must be 1-D, but has shape {values.shape}. For a grid with a "
                    "latitude and a longitude at each point, use Grid.of(data)."
                )
            attrs = axis.attrs if isinstance(axis, xr.DataArray) else {}
            self.coords[name] = xr.DataArray(values, dims=name, name=name, attrs=dict(attrs))
            self.sizes[name] = len(values)
        self.shape(self.periodic)

    @classmethod
    def of(
        cls,
        data: xr.DataArray | xr.Dataset,
        dims: Sequence[str] | None = None,
        periodic: str | Sequence[str] = (),
    ) -> "Grid":
        """The grid that `data` lie on: along `dims`, or else all their dimensions but time.

        It keeps their other coordinates, such as a 2-D latitude, and their grid mapping.
        """
        arrays = [data] if isinstance(data, xr.DataArray) else data.data_vars.values()
        sizes = {str(dim): size for array in arrays for dim, size in array.sizes.items()}
        time = time_dimension(data.coords.variables)
        dims = [dim for dim in sizes if dim != time] if dims is None else dims
        for dim in set(dims) - sizes.keys():
            raise DataError(f"The data have no dimension {dim!r}. {choices(dim, sizes)}")
        grid = cls(periodic, **{dim: data[dim] for dim in dims})
        for name, label in data.coords.variables.items():
            is_placing = label.ndim or "grid_mapping_name" in label.attrs
            if name not in dims and is_placing and set(label.dims) <= set(dims):
                grid.labels[str(name)] = label.to_base_variable()
        return grid

    def dims_of(self, array: xr.DataArray) -> list[str]:
        """Our axes that `array` lies along, though it may call `lat` `latitude`."""
        theirs = {dim: array[dim].attrs for dim in array.dims}
        return [dim for dim, axis in self.coords.items() if counterpart(dim, axis.attrs, theirs)]

    def align(
        self,
        array: xr.DataArray,
        dims: Sequence[str],
        owner: str,
        leading: Sequence[str] = (),
        *,
        gaps: bool = False,
    ) -> NDArray[Any]:
        """The values of `array` along `leading`, and then along `dims` with our labels.

        Labels that it lacks are NaN with `gaps`, and otherwise an error that names its `owner`.
        """
        axes = Axes()
        axes.declare(self.coords, "The grid")
        return axes.align(array, dims, owner, gaps=gaps, leading=leading)

    def shape(self, dims: Sequence[str]) -> tuple[int, ...]:
        """The size of each of `dims`."""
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
