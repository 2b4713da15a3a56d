"""Finding the image sequence in a Dataset: its variable, times, and place on the ground."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle.errors import DataError, choices, listing
from mizzle.io.times import claims_time, elapsed_seconds, holds_dates, is_time
from mizzle.models.advection.ground import UNEVEN, mean_steps, role

MIN_SIDE = 16
MAX_FRAMES = 1500
MAX_PIXELS = 2**28
_GIVEN = "mizzle_place_"


@dataclass(frozen=True)
class Frames:
    # With dimensions time, row and column, in order of time.
    images: xr.DataArray
    seconds: NDArray[np.float64]
    # Metres east and north (rows) for one step along the images' rows and columns (columns).
    ground: NDArray[np.float64]

    @property
    def time(self) -> Hashable:
        return self.images.dims[0]

    @property
    def durations(self) -> Tensor:
        return torch.from_numpy(self.seconds).diff()

    @property
    def pixel(self) -> float:
        """The side in metres of a square as large as a pixel."""
        return float(np.sqrt(abs(np.linalg.det(self.ground))))

    @property
    def to_wind(self) -> Tensor:
        """For each interval, the matrix from its shift in pixels to the wind east and north."""
        return torch.from_numpy(self.ground) / self.durations[:, None, None]

    def without_missing(self) -> "Frames":
        """A frame with no values then counts as absent, and costs one interval rather than two."""
        images = self.images.load()
        present = np.array([np.isfinite(frame).any() for frame in images.to_numpy()])
        if present.all() or present.sum() < 2:
            return self
        return Frames(images[present], self.seconds[present], self.ground)

    def as_given(self, array: xr.DataArray) -> xr.DataArray:
        """`array`, which has the coordinates of `images`, back in the order of the user's file."""
        marks = sorted(str(name) for name in array.coords if str(name).startswith(_GIVEN))
        dims = [array[mark].dims[0] for mark in marks]
        orders = {dim: np.argsort(array[m].to_numpy()) for dim, m in zip(dims, marks, strict=True)}
        return array.isel(orders).drop_vars(marks).transpose(..., *dims)


def find_frames(observations: xr.Dataset | xr.DataArray, variable: str | None) -> Frames:
    images = _choose_variable(observations, variable)
    name = images.name
    images, time = _index_by_time(images)
    space = [dim for dim in images.dims if dim != time and images.sizes[dim] > 1]
    if (time is None and len(space) == 2) or (time is not None and images.sizes[time] < 2):
        raise DataError(
            f"{name!r} has only one frame. Motion needs two or more, at different times."
        )
    if time is None or len(space) != 2:
        raise DataError(
            f"{name!r} has dimensions {dict(images.sizes)}, but a sequence of images has a time "
            "coordinate and two dimensions in space. Select one level, or add the times."
        )
    images = images.squeeze([dim for dim in images.dims if dim not in (time, *space)], drop=True)
    if min(images.sizes[dim] for dim in space) < MIN_SIDE:
        raise DataError(f"{name!r} has shape {images.shape}; frames need {MIN_SIDE} pixels a side.")
    if images.sizes[time] > MAX_FRAMES or images.size > MAX_PIXELS:
        raise DataError(
            f"{name!r} has {images.sizes[time]:,} frames and {images.size:,} pixels; the limits "
            f"are {MAX_FRAMES:,} and {MAX_PIXELS:,}. Use a shorter period, or coarsen the frames."
        )
    if not images.get_index(time).is_monotonic_increasing:
        images = images.sortby(time)
    seconds = elapsed_seconds(images[time])
    if not (np.diff(seconds) > 0).all():
        repeated = images[time].to_numpy()[1:][~(np.diff(seconds) > 0)]
        raise DataError(
            f"Frames of {name!r} have repeated or missing times: {listing(repeated, 3)}."
        )
    marks = {f"{_GIVEN}{i}": (dim, np.arange(images.sizes[dim])) for i, dim in enumerate(space)}
    images = images.assign_coords(marks)
    return _turn_upright(_joined_at_seam(images.transpose(time, *space)), seconds)


def find_image(observations: xr.Dataset | xr.DataArray, variable: str | None) -> xr.DataArray:
    """The latest frame, as it lies in the file."""
    images, time = _index_by_time(_choose_variable(observations, variable))
    latest = images if time is None else images.isel({time: images.get_index(time).argmax()})
    if (latest := latest.squeeze()).ndim != 2:
        raise DataError(
            f"{images.name!r} has dimensions {dict(images.sizes)}, but an image has two in space. "
            "Select one level."
        )
    return latest


def _index_by_time(images: xr.DataArray) -> tuple[xr.DataArray, Hashable | None]:
    """`images` with its time coordinate as a dimension, and the name of that."""
    times = [c for c in images.coords.values() if c.ndim == 1 and is_time(c.name, c)]
    if not times:
        return images, None
    time = max(
        times, key=lambda c: (c.size > 1, holds_dates(c), claims_time(c.name, c), c.name in c.dims)
    )
    return images if time.name in time.dims else images.swap_dims(
        {time.dims[0]: time.name}
    ), time.name


def _choose_variable(observations: xr.Dataset | xr.DataArray, variable: str | None) -> xr.DataArray:
    if isinstance(observations, xr.DataArray):
        return observations.rename(observations.name or "the data")
    if not isinstance(observations, xr.Dataset):
        raise DataError(
            f"Observations are a Dataset or a DataArray, not a {type(observations).__name__}. "
            "Read files with mz.open_observations."
        )
    places = [
        name
        for name, array in observations.data_vars.items()
        if role(array) in ("longitude", "latitude") or "grid_mapping_name" in array.attrs
    ]
    observations = observations.set_coords(places)
    if variable is not None:
        if variable not in observations.data_vars:
            raise DataError(f"There is no variable {variable!r}. {choices(variable, observations)}")
        return observations[variable]
    images = {
        name: array.squeeze().ndim
        for name, array in observations.data_vars.items()
        if array.dtype.kind in "fiub"
        and array.squeeze().ndim >= 2
        and "flag_meanings" not in array.attrs
        and name not in ("u", "v")
    }
    candidates = [name for name, axes in images.items() if axes == max(images.values())]
    if not candidates:
        raise DataError(f"None of the variables ({listing(observations)}) holds images.")
    if len(candidates) > 1:
        raise DataError(
            f"Several variables hold images: {listing(candidates)}. Choose one, with "
            f"--set model.options.variable={candidates[0]} or variable={candidates[0]!r}."
        )
    return observations[candidates[0]]


def _joined_at_seam(images: xr.DataArray) -> xr.DataArray:
    """A region cut from a 0 to 360 file across Greenwich has its two halves swapped."""
    for coordinate in images.coords.values():
        if coordinate.ndim == 1 and role(coordinate) == "longitude":
            gaps = np.abs((np.diff(coordinate, append=coordinate[0]) + 180) % 360 - 180)
            if gaps[-1] < (1 + UNEVEN) * np.median(gaps) < gaps.max():
                return images.roll({coordinate.dims[0]: -1 - int(gaps.argmax())}, roll_coords=True)
    return images


def _turn_upright(images: xr.DataArray, seconds: NDArray[np.float64]) -> Frames:
    """Rows run most nearly north and columns east, so the order in the file changes nothing."""
    ground = mean_steps(images[0])
    if not abs(np.linalg.det(ground)) > 0:
        raise DataError(f"The coordinates of {images.name!r} do not span an area.")
    if abs(ground[0, 0] * ground[1, 1]) > abs(ground[0, 1] * ground[1, 0]):
        images, ground = images.transpose(images.dims[0], *images.dims[:0:-1]), ground[:, ::-1]
    signs = np.sign([ground[1, 0], ground[0, 1]]).astype(int)
    return Frames(
        images[:, :: signs[0], :: signs[1]], seconds, np.ascontiguousarray(ground * signs)
    )
