"""Means over years, seasons, months and days, and anomalies from a baseline, in any calendar."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy import sparse

from mizzle.errors import DataError, SettingsError, choices, listing
from mizzle.io.calendars import is_dated
from mizzle.io.matching import in_units
from mizzle.io.periods import DAY, YEARS, Times, counts_years
from mizzle.operators.axes import Floats, overlaps, scale_rows
from mizzle.operators.base import Operator
from mizzle.operators.frames import Frame, Labelled, source_frame
from mizzle.operators.regridding import check_coverage
from mizzle.operators.steps import Average, Departure, Matrix, sparse_rows

PERIODS = ("year", "season", "month", "day", "all")


@dataclass(frozen=True)
class Record:
    """A time axis, and the interval that each of its values stands for.

    `cells` are in the seconds of `times`. An axis of plain numbers has no `times`, and keeps them.
    """

    dim: str
    cells: Floats
    times: Times | None
    units: Any = None

    @classmethod
    def of(cls, frame: Frame, what: str, *, years: bool = False) -> "Record":
        dim = frame.find("time")
        if dim is None or dim not in frame.sizes:
            raise DataError(f"The {what} has no time axis. Its dimensions are {frame.dims}.")
        label, bounds = frame.coords[dim], frame.bounds(dim)
        values = label.to_numpy() if bounds is None else bounds
        times = Times.of(values, label.attrs, years=years or counts_years(dim, label.attrs))
        units = "s" if values.dtype.kind == "m" else label.attrs.get("units")
        numbers = times.seconds if times else in_units(values, label.attrs, units, dim)
        if bounds is not None:
            middles = times and Times(numbers.mean(axis=1), times.calendar)
            return cls(dim, np.sort(numbers, axis=1), middles, units)
        if np.isnan(numbers).any() or len(np.unique(numbers)) < len(numbers):
            raise DataError(f"The {what}'s {dim!r} has missing or repeated times.")
        period = times and (times.resolution or ("year" if _whole_years(times) else None))
        if times and period:
            return cls(dim, _periods(times, period, times.periods(period)), times, units)
        if len(numbers) < 2:
            raise DataError(f"The {what} has one time, whose length is not known. Give it bounds.")
        # A value holds until the next, but not across a gap in the record.
        order = np.argsort(numbers)
        gaps = np.diff(numbers[order])
        lengths = np.full(len(numbers), usual := np.median(gaps))
        lengths[order[:-1]] = np.where(
            gaps < 3 * usual * (1 - 0.5 * _is_regular(gaps)), gaps, usual
        )
        return cls(dim, np.stack([numbers, numbers + lengths], -1), times, units)

    def shares(self, cells: Floats) -> sparse.csr_array:
        """The part of each of `cells` that each value covers."""
        return scale_rows(overlaps(cells, self.cells), np.ptp(cells, axis=1))

    def span(self) -> str:
        ends = np.array([self.cells.min(), self.cells.max()])
        return " to ".join(
            str(end)[:16] for end in (self.times.labels(ends) if self.times else ends)
        )


def time_mean(
    source: Labelled,
    period: "str | float | Labelled" = "all",
    *,
    mask: xr.DataArray | None = None,
    min_coverage: float = 0.9,
) -> Operator:
    """Means over periods. Values count by the time they stand for, so February counts for less.

    source: the times that values come at: labelled data or a `Frame`.
    period: "year", "season", "month", "day" or "all"; observations, whose periods and labels are
        then used; or a length, on an axis of plain numbers.
    mask: true where the source has data.
    min_coverage: the share of a period that must have data. Periods at the ends of the source that
        fall short of it are left out.
    """
    check_coverage(min_coverage)
    frame = source_frame(source, mask)
    coords: dict[str, xr.Variable] = {}
    if isinstance(period, str | float | int | np.number):
        record = Record.of(frame, "source")
        weights, labels = _regular(record, period, min_coverage)
        sizes = {} if labels is None else {record.dim: len(labels)}
        if labels is not None:
            attrs = {k: v for k, v in frame.coords[record.dim].attrs.items() if k != "bounds"}
            dropped = ("units", "calendar") if is_dated(attrs.get("units")) else ()
            attrs = {key: value for key, value in attrs.items() if key not in dropped}
            coords = {record.dim: xr.Variable(record.dim, labels, attrs)}
    else:
        target = Frame.of(period)
        record, name, cells = _observed(frame, target)
        weights, sizes, coords = (
            record.shares(cells),
            {name: len(cells)},
            target.coords_along([name]),
        )
    if not (weights.sum(axis=1) >= max(min_coverage - 1e-9, 1e-9)).any():
        raise DataError(
            f"The source runs from {record.span()}, which covers no period to {min_coverage:.0%}. "
            "Check the dates, or lower min_coverage."
        )
    step = Average(Matrix(weights, {record.dim: len(record.cells)}, sizes), min_coverage)
    result = frame.changed([record.dim], sizes, coords)
    return Operator(frame, result, [step], [{"cell_methods": "time: mean"}])


def anomalies(
    source: Labelled,
    baseline: slice | Sequence[Any] | None = None,
    *,
    by: str | None = None,
    mask: xr.DataArray | None = None,
    min_coverage: float = 0.5,
) -> Operator:
    """Departures from the mean over a baseline.

    source: the times that values come at: labelled data or a `Frame`.
    baseline: its ends, which are both included, as in (1961, 1990); by default all the times.
    by: "month", "day" or "all": whether each calendar month or day has a mean of its own. By
        default months do, if there are several values a year and the baseline has every month.
    mask: true where the source has data.
    min_coverage: the share of its part of the baseline for which a mean needs data.
    """
    check_coverage(min_coverage)
    frame = source_frame(source, mask)
    record = Record.of(frame, "source")
    window = _window(record, baseline)
    lengths = overlaps(window, record.cells).toarray()[0]
    if (
        record.cells.min() > window[0, 0] + (slack := 0.01 * np.ptp(window))
        or record.cells.max() < window[0, 1] - slack
    ):
        raise DataError(f"The baseline {baseline} is not within the source's {record.span()}.")
    groups = _groups(record, by, lengths > 0)
    count = int(groups.max()) + 1
    spread = sparse_rows(groups[:, None], np.ones((len(groups), 1)), count)
    weights = sparse.csr_array(spread.T.multiply(lengths))
    weights.eliminate_zeros()
    own, means = {record.dim: len(groups)}, {"/group": count}
    mean = Average(Matrix(scale_rows(weights, weights.sum(axis=1)), own, means), min_coverage)
    step = Departure(mean, Average(Matrix(spread, means, own), 0.0))
    note = {"units_metadata": "temperature: difference", "standard_name": ""}
    return Operator(frame, frame, [step], [note])


def _is_regular(gaps: Floats) -> bool:
    return bool(np.mean(np.abs(gaps / np.median(gaps) - 1) < 0.01) > 0.5)


def _whole_years(times: Times) -> bool:
    return times.calendar == YEARS and len(times.seconds) == 1


def _periods(times: Times, period: str, numbers: Any) -> Floats:
    return np.stack([times.starts(period, numbers), times.starts(period, numbers + 1)], -1)


def _regular(record: Record, period: str | float, least: float) -> tuple[sparse.csr_array, Any]:
    """The weights and labels of every `period` that the record covers."""
    times, first, last = record.times, record.cells.min(), record.cells.max()
    if period == "all":
        lengths = np.ptp(record.cells, axis=1)
        return sparse.csr_array(lengths[None] / lengths.sum()), None
    if isinstance(period, str) and period not in PERIODS:
        raise SettingsError(f"There is no period {period!r}. {choices(period, PERIODS)}")
    if isinstance(period, str) and times:
        ends = Times(np.array([first, last]), times.calendar).periods(period)
        cells = _periods(times, period, np.arange(ends[0], ends[1] + 1))
    elif isinstance(period, str) or (times and times.calendar != YEARS) or period <= 0:
        raise DataError(
            f"Cannot take means over {period!r} along {record.dim!r}. Dates take a named period, "
            "and plain numbers a length above 0."
        )
    else:
        length = period * (360 * DAY if times else 1)
        cells = first + length * (np.arange(np.ceil((last - first) / length))[:, None] + [0, 1])
    weights = record.shares(cells)
    covered = np.flatnonzero(weights.sum(axis=1) >= max(least - 1e-9, 1e-9))
    kept = slice(covered[0], covered[-1] + 1) if len(covered) else slice(None)
    return weights[kept], times.labels(cells[kept, 0]) if times else cells[kept, 0]


def _observed(source: Frame, target: Frame) -> tuple[Record, str, Floats]:
    """The source's record, and the target's time axis with its periods in the source's terms."""
    names = [(name, f.coords[name].attrs) for f in (source, target) if (name := f.find("time"))]
    years = any(counts_years(*name) for name in names)
    record, wanted = (
        Record.of(source, "source", years=years),
        Record.of(target, "target", years=years),
    )
    if record.times and wanted.times:
        cells = Times(wanted.cells, wanted.times.calendar).in_calendar_of(record.times)
    elif record.times or wanted.times:
        raise DataError("One of the two time axes holds dates, and the other plain numbers.")
    else:
        cells = in_units(wanted.cells, {"units": wanted.units}, record.units, "The target's time")
    return record, wanted.dim, cells


def _window(record: Record, baseline: slice | Sequence[Any] | None) -> Floats:
    """The baseline as one cell. An end such as 1990 or "1990-06" includes that year or month."""
    ends: Any = (baseline.start, baseline.stop) if isinstance(baseline, slice) else baseline
    ends = (None, None) if ends is None else ends
    if np.shape(ends) != (2,):
        raise SettingsError(f"A baseline has two ends, as in (1961, 1990), not {baseline!r}.")
    window = [record.cells.min(), record.cells.max()]
    for side, end in enumerate(ends):
        try:
            if end is not None:
                window[side] = _edge(record, end, side)
        except ValueError:
            raise SettingsError(f"A baseline's end is a year or a date, not {end!r}.") from None
    if window[0] >= window[1]:
        raise SettingsError(f"The baseline {listing(ends)} ends before it starts.")
    return np.array([window])


def _edge(record: Record, end: Any, side: int) -> float:
    if not record.times:
        within = record.cells[record.cells[:, 0] <= float(end), 1]
        return float(max(within.max(initial=-np.inf), float(end)) if side else end)
    year, *rest = (int(part) for part in str(end)[:10].removesuffix(".0").split("-"))
    month = 12 * year + (rest[0] - 1 + side * (len(rest) == 1) if rest else 12 * side)
    days = rest[1] - 1 + side if len(rest) > 1 else 0
    start, following = record.times.month_starts(np.array([month, month + 1]))
    return float(min(start + days * DAY, following))


def _groups(record: Record, by: str | None, in_baseline: Any) -> Any:
    if by not in (None, "month", "day", "all"):
        raise SettingsError(f"`by` is 'month', 'day' or 'all', not {by!r}.")
    times = record.times
    if by is None:
        seasonal = times and len(np.unique(times.months[in_baseline] % 12)) == 12
        by = "month" if seasonal and np.median(np.ptp(record.cells, axis=1)) < 32 * DAY else "all"
    if by == "all":
        return np.zeros(len(record.cells), np.int64)
    if not times:
        raise DataError(f"{record.dim!r} holds no dates, so it has no {by}s.")
    days = (times.within_month // DAY).astype(np.int64) * (by == "day")
    return np.unique(31 * (times.months % 12) + days, return_inverse=True)[1]
