"""Taking a wind from its own latitudes and longitudes to the model's."""

from typing import TypeAlias

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from mizzle.errors import DataError

_Floats: TypeAlias = NDArray[np.float64]


class Regridding:
    """Cubic interpolation from a wind's grid to other latitudes and longitudes.

    The result is NaN in the wind's gaps, and beyond its edges.
    """

    def __init__(self, wind: xr.DataArray, latitudes: _Floats, longitudes: _Floats) -> None:
        lat, self._rows = np.unique(wind["lat"].to_numpy().astype(np.float64), return_index=True)
        lon, self._columns = _eastward(wind["lon"].to_numpy().astype(np.float64))
        if min(len(lat), len(lon)) < 4:
            raise DataError(f"The wind {wind.name!r} needs four or more latitudes and longitudes.")
        west = (lon[0] + lon[-1]) / 2 - 180
        self._north = _Axis(lat, latitudes, pole=90)
        self._east = _Axis(lon, (longitudes - west) % 360 + west)

    def __call__(self, field: _Floats) -> _Floats:
        from scipy.ndimage import distance_transform_edt

        field = field[np.ix_(self._rows, self._columns)]
        gaps = np.isnan(field)
        if gaps.any():
            # A spline needs every value. The nearest ones disturb it least.
            nearest = distance_transform_edt(gaps, return_distances=False, return_indices=True)
            field = field[tuple(np.asarray(nearest))]
        values = self._north.weights @ np.nan_to_num(field) @ self._east.weights.T
        unknown = gaps[np.ix_(self._north.nearest, self._east.nearest)]
        return np.where(unknown | self._north.outside[:, None] | self._east.outside, np.nan, values)


class _Axis:
    """Spline weights from rising `points` to `targets`. Each point stands for its own cell."""

    def __init__(self, points: _Floats, targets: _Floats, pole: float | None = None) -> None:
        from scipy.interpolate import make_interp_spline

        first, last = points[1] - points[0], points[-1] - points[-2]
        low, high = points[0] - first / 2, points[-1] + last / 2
        if pole is not None:
            # A grid that stops within one spacing of a pole covers it.
            low = -pole if points[0] - first < -pole + 1e-3 else low
            high = pole if points[-1] + last > pole - 1e-3 else high
        self.outside = (targets < low) | (targets > high)
        self.nearest = np.searchsorted((points[1:] + points[:-1]) / 2, targets)
        self.weights = make_interp_spline(points, np.eye(len(points)))(targets.clip(low, high))


def _eastward(longitudes: _Floats) -> tuple[_Floats, NDArray[np.intp]]:
    """Rising longitudes from the western edge, and where each was. A whole circle overlaps."""
    # Rounding makes the 360 of a float32 file the same as its 0.
    lon, places = np.unique(np.round(longitudes % 360, 3) % 360, return_index=True)
    steps = np.diff(lon, append=lon[0] + 360)
    if steps.max() < 1.5 * np.median(steps):
        turns, order = np.divmod(np.arange(-6, len(lon) + 6), len(lon))
    else:
        turns, order = np.divmod(np.arange(len(lon)) + steps.argmax() + 1, len(lon))
    return lon[order] + 360 * turns, places[order]
