"""Positions along one axis: between which points they lie, and the cells around those points."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import sparse

from mizzle.errors import DataError
from mizzle.io.arranging.coordinates import as_written, order_longitudes
from mizzle.io.matching import in_units
from mizzle.io.periods import Times, counts_years
from mizzle.io.roles import role_of
from mizzle.io.units import in_degrees
from mizzle.operators.frames import Frame

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Line:
    """An axis's `points` in ascending order, and the index of each in the axis.

    Positions repeat every `period`. A `closed` line goes all the way round.
    """

    points: Floats
    order: Indices
    size: int
    period: float | None = None
    closed: bool = False
    is_latitude: bool = False

    @classmethod
    def of(cls, frame: Frame, dim: str, values: Floats | None = None) -> "Line":
        """The axis `dim`, or `values` in place of its own numbers."""
        label = frame.coords[dim]
        values = axis_numbers(frame, dim) if values is None else values
        if np.isnan(values).any() or len(np.unique(values)) < len(values):
            raise DataError(f"The axis {dim!r} has missing or repeated values.")
        role = role_of(dim, label.attrs)
        if role == "longitude":
            order, points = order_longitudes(values)
            steps = np.diff(points)
            closed = bool(len(steps) and points[0] + 360 - points[-1] < 1.5 * steps.max())
            return cls(points, order, len(values), 360.0, closed)
        order = np.argsort(values, kind="stable")
        points, count = values[order], len(values)
        if dim in frame.periodic and count > 1:
            return cls(points, order, count, np.ptp(points) * count / (count - 1), closed=True)
        return cls(points, order, count, is_latitude=role == "latitude")

    @property
    def slack(self) -> float:
        """How far float32 rounding may move a position."""
        steps = np.diff(self.points)
        reach = max(np.abs(self.points).max(), self.period or 0)
        return float(min(2.0**-22 * reach, 1e-3 * steps.min() if len(steps) else np.inf))

    def bracket(self, positions: Floats) -> tuple[Indices, Indices, Floats, NDArray[np.bool_]]:
        """The points before and after each position, how far it is between them, and if inside."""
        points, order, slack = self.points, self.order, self.slack
        if self.period:
            positions = positions - self.period * np.floor(
                (positions - points[0] + slack) / self.period
            )
        if self.closed:
            points, order = (
                np.append(points, points[0] + (self.period or 0)),
                np.append(order, order[0]),
            )
        inside = (positions >= points[0] - slack) & (positions <= points[-1] + slack)
        if len(points) == 1:
            first = np.zeros(positions.shape, np.intp)
            return first, first, np.zeros(positions.shape), inside
        positions = np.where(inside, positions, points[0])
        steps = np.diff(points)
        if np.ptp(steps) < 1e-9 * steps[0]:
            cell = ((positions - points[0]) / steps.mean()).astype(np.intp)
        else:
            cell = np.searchsorted(points, positions, "right") - 1
        cell = cell.clip(0, len(steps) - 1)
        fraction = (positions - points[cell]) / steps[cell]
        # On a point, rounding must not bring in a neighbour that may be masked.
        near = min(slack / steps.max(), 1e-9)
        fraction[fraction < near], fraction[fraction > 1 - near] = 0, 1
        return order[cell], order[cell + 1], fraction, inside

    def cells(self, what: str) -> Floats:
        """The low and high edge of each entry's cell, halfway to its neighbours."""
        points = self.points
        if len(points) < 2:
            raise DataError(f"{what} has one point, so its cell has no known size. Give it bounds.")
        first, last = 2 * points[0] - points[1], 2 * points[-1] - points[-2]
        if self.closed:
            first, last = points[-1] - (self.period or 0), points[0] + (self.period or 0)
        padded = np.concatenate([[first], points, [last]])
        edges = (padded[1:] + padded[:-1]) / 2
        if self.is_latitude:
            edges[0], edges[-1] = -90 if first < -90 else edges[0], 90 if last > 90 else edges[-1]
        # A repeated meridian is left with no width.
        cells = np.zeros((self.size, 2))
        cells[self.order] = np.stack([edges[:-1], edges[1:]], axis=-1)
        return cells


def axis_numbers(frame: Frame, dim: str) -> Floats:
    return numbers_like(frame, dim, frame.coords[dim], dim)


def numbers_like(frame: Frame, dim: str, label: xr.Variable, name: str) -> Floats:
    """`label`, called `name`, on the scale of the axis `dim`: in its units, or its seconds."""
    axis, values = frame.coords[dim], label.to_numpy()
    years = counts_years(dim, axis.attrs) or counts_years(name, label.attrs)
    ours = Times.of(axis.to_numpy()[:1], axis.attrs, years=years)
    theirs = Times.of(values, label.attrs, years=years)
    if ours and theirs:
        return theirs.in_calendar_of(ours)
    if ours or theirs or values.dtype.kind not in "fium" or axis.dtype.kind not in "fium":
        raise DataError(
            f"The source's {dim!r} ({axis.to_numpy()[0]}) and the target's {name!r} "
            f"({values.flat[0]}) are not of one kind. Give both dates, or both numbers."
        )
    if values.dtype == np.float32 and label.dims == (name,):
        values = as_written(values)
    role = role_of(dim, axis.attrs)
    if role in ("latitude", "longitude"):
        return as_angles(values, label.attrs)
    units = "s" if axis.dtype.kind == "m" else axis.attrs.get("units")
    numbers = in_units(values, label.attrs, units, f"The coordinate {name!r}")
    directions = {str(own.attrs.get("positive")).lower() for own in (axis, label)}
    return -numbers if directions == {"up", "down"} else numbers


def as_angles(values: NDArray[Any], attrs: Mapping[Any, Any]) -> Floats:
    """Degrees north or east. A fill value is no position, however often it goes round."""
    degrees = in_degrees(np.asarray(values, np.float64), attrs.get("units"))
    if degrees.min(initial=0) >= -720 and degrees.max(initial=0) <= 720:
        return degrees
    return np.where(np.abs(degrees) <= 720, degrees, np.nan)


def cells_of(frame: Frame, name: str, like: Frame, dim: str) -> Floats:
    """The cells of the axis `name`, on the scale of `like`'s axis `dim`."""
    label, bounds = frame.coords[name], frame.bounds(name)
    centres = numbers_like(like, dim, label, name)
    if bounds is None:
        return Line.of(frame, name, centres).cells(f"The axis {name!r}")
    edges = numbers_like(like, dim, xr.Variable((name, "edge"), bounds, label.attrs), name)
    if role_of(name, label.attrs) == "longitude" and np.ptp(edges, axis=-1).min() < 360:
        edges = centres[:, None] + (edges - centres[:, None] + 180) % 360 - 180
    return np.sort(edges, axis=-1)


def overlaps(targets: Floats, sources: Floats, period: float | None = None) -> sparse.csr_array:
    """The length that each of the cells `targets` shares with each of `sources`."""
    shape, columns = (len(targets), len(sources)), np.arange(len(sources))
    if period:
        targets, sources = (x - period * np.floor(x[:, :1] / period) for x in (targets, sources))
        sources = np.concatenate([sources + turn * period for turn in (-1, 0, 1)])
        columns = np.tile(columns, 3)
    order = np.argsort(sources[:, 0], kind="stable")
    lows, highs = sources[order].T
    first = np.searchsorted(np.maximum.accumulate(highs), targets[:, 0], "right")
    counts = (np.searchsorted(lows, targets[:, 1], "left") - first).clip(0)
    rows = np.repeat(np.arange(len(targets)), counts)
    found = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts - first, counts)
    lengths = np.minimum(highs[found], targets[rows, 1]) - np.maximum(lows[found], targets[rows, 0])
    real = lengths > 1e-9 * np.minimum(highs[found] - lows[found], np.ptp(targets, axis=1)[rows])
    entries = (lengths[real], (rows[real], columns[order[found[real]]]))
    return sparse.csr_array(entries, shape)


def scale_rows(matrix: sparse.csr_array, totals: Any) -> sparse.csr_array:
    """`matrix` with each row divided by its entry in `totals`."""
    divisors = np.repeat(np.where(totals > 0, totals, 1.0), np.diff(matrix.indptr))
    return sparse.csr_array((matrix.data / divisors, matrix.indices, matrix.indptr), matrix.shape)
