"""Finding one axis's labels in another, whatever their units, calendar or convention."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from mizzle.errors import DataError
from mizzle.io.names import find_name
from mizzle.io.periods import DAY, YEARS, Times, counts_years
from mizzle.io.roles import OBSERVED, STATION_NAME, is_timing, role_of
from mizzle.io.units import convert, parse_units

Attributes = Mapping[Any, Any]
Positions = NDArray[np.intp]


def with_dimensions(
    array: xr.DataArray, dims: Mapping[str, Attributes], *, squeeze: bool = True
) -> xr.DataArray:
    """`array` with the names of `dims` for its own: `lat` for `latitude`, `year` for `time`.

    A scalar coordinate becomes a dimension if one is wanted, and others of length one go.
    """
    if set(array.dims) == set(dims):
        return array
    for dim in [dim for dim in dims if dim not in array.dims]:
        spare = {
            name: label.attrs
            for name, label in array.coords.items()
            if name not in dims or name == dim
            if name in array.dims or not label.ndim
        }
        own = counterpart(dim, dims[dim], spare)
        plain = dim.removeprefix(OBSERVED)
        own = plain if plain in array.dims and plain not in dims else own
        if own is None:
            # Stations are known by the labels along them, whatever their dimension is called.
            if dim in array.coords and array[dim].ndim == 1 and array[dim].dims[0] not in dims:
                array = array.swap_dims({array[dim].dims[0]: dim})
            continue
        if own != dim:
            array = array.drop_vars(dim, errors="ignore").rename({own: dim})
        array = array if dim in array.dims else array.expand_dims(dim)
    single = [dim for dim in array.dims if dim not in dims and array.sizes[dim] == 1]
    return array.squeeze(single) if squeeze and set(dims) <= set(array.dims) else array


def counterpart(name: str, attrs: Attributes, others: Mapping[Any, Attributes]) -> str | None:
    """The one of `others` that has this name or plays the same part."""

    def part(name: Hashable, attrs: Attributes) -> str | None:
        if STATION_NAME.fullmatch(str(name)):
            return "station"
        return "time" if is_timing(name, attrs) else role_of(name, attrs)

    plain = name.removeprefix(OBSERVED)
    wanted = part(plain, attrs)
    alike = [str(other) for other in others if wanted and part(other, others[other]) == wanted]
    named = find_name(name, others) or find_name(plain, others)
    return named or (alike[0] if len(alike) == 1 else None)


def match_labels(
    name: str,
    ours: "pd.Index[Any]",
    attrs: Attributes,
    theirs: xr.DataArray,
    owner: str,
    *,
    means: bool = False,
) -> Positions:
    """Where each of `ours` lies in `theirs`, or -1. `means` says that theirs stand for periods."""
    index = theirs.to_index()
    if not index.is_unique:
        raise DataError(f"{owner} repeats labels along {name!r}, so it cannot be matched.")
    if not len(index) or not len(ours):
        return np.full(len(ours), -1)
    mine, other = (plain_labels(labels) for labels in (ours, index))
    years = counts_years(name, attrs) or counts_years(name, theirs.attrs)
    times = Times.of(mine, attrs, years=years), Times.of(other, theirs.attrs, years=years)
    if times[0] and times[1]:
        return _match_times(times[0], times[1], f"{owner} along {name!r}", means=means)
    if mine.dtype.kind in "fium" and other.dtype.kind in "fium":
        what = f"The coordinate {name!r} of {owner[0].lower()}{owner[1:]}"
        units = "s" if mine.dtype.kind == "m" else attrs.get("units")
        numbers = in_units(mine, attrs, units, what), in_units(other, theirs.attrs, units, what)
        is_longitude = "longitude" in (role_of(name, attrs), role_of(name, theirs.attrs))
        found = _match_numbers(*numbers, period=360 if is_longitude else None)
        # A grid's lengths are in metres unless it says otherwise.
        if not units and _is_length(theirs.attrs.get("units")):
            metres = _match_numbers(numbers[0], in_units(other, theirs.attrs, "m", what))
            return metres if (metres >= 0).sum() > (found >= 0).sum() else found
        return found
    found = index.get_indexer(ours)
    if (found < 0).any():
        texts = [pd.Index([str(label).strip().casefold() for label in x]) for x in (ours, index)]
        if texts[0].is_unique and texts[1].is_unique:
            return texts[1].get_indexer(texts[0])
    return found


def in_units(values: NDArray[Any], attrs: Attributes, units: Any, what: str) -> NDArray[np.float64]:
    """Numbers or durations as floats in `units`, where both sides state theirs."""
    own = "s" if values.dtype.kind == "m" else attrs.get("units")
    numbers = values / np.timedelta64(1, "s") if values.dtype.kind == "m" else values
    numbers = np.asarray(numbers, dtype=np.float64)
    return convert(numbers, str(own), str(units), what) if own and units else numbers


def are_means(attrs: Attributes, dims: Sequence[Hashable] = ("time",)) -> bool:
    return any(f"{dim}: mean" in str(attrs.get("cell_methods")) for dim in dims)


def _is_length(units: object) -> bool:
    unit = parse_units(str(units)) if units else None
    return unit is not None and bool(unit.is_convertible("m"))


def plain_labels(index: Any) -> NDArray[Any]:
    """An array of labels, with pandas's periods and zoned dates as dates in UTC."""
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        index = index.tz_convert(None)
    return np.asarray(index)


def _match_numbers(
    ours: NDArray[np.float64], theirs: NDArray[np.float64], period: float | None = None
) -> Positions:
    # Coordinates that went through float32 differ from the same ones in float64.
    rounding = 2.0**-22 * max(np.nanmax(np.abs(theirs)), period or 0)
    if (ours % 1 == 0).all() and (theirs % 1 == 0).all():
        rounding = 0
    steps = [np.diff(np.unique(labels)).min(initial=np.inf) for labels in (ours, theirs)]
    tolerance = min(rounding, 0.1 * min(steps))
    if period:
        ours, theirs = ((labels + tolerance) % period for labels in (ours, theirs))
    return _nearest(ours, theirs, tolerance)


def _nearest(ours: NDArray[Any], theirs: NDArray[Any], tolerance: float = 0) -> Positions:
    order = np.argsort(theirs, kind="stable")
    at = np.searchsorted(theirs[order], ours - tolerance).clip(max=len(order) - 1)
    return np.where(np.abs(theirs[order[at]] - ours) <= tolerance, order[at], -1)


def _match_times(ours: Times, theirs: Times, what: str, *, means: bool) -> Positions:
    """The same moments, or else the same years, months or days if both sides have one in each."""
    both = (ours, theirs)
    resolutions = {times.resolution for times in both if len(times.seconds) > 1}
    one_calendar = ours.shares_calendar(theirs)
    coarser = theirs.resolution in ("year", "month") and len(resolutions) > 1
    mixed = len(resolutions) > 1 and not one_calendar and YEARS in (t.calendar for t in both)
    if (means and coarser) or (mixed and "year" in resolutions):
        raise DataError(
            f"{what} has {_frequency(theirs)}, but the model has {_frequency(ours)}. Average the "
            "finer of the two with mizzle.operators.time_mean."
        )
    period = resolutions.pop() if len(resolutions) == 1 else None
    if period is None and not one_calendar and YEARS in (ours.calendar, theirs.calendar):
        period = "year" if min(len(times.seconds) for times in both) == 1 else None
    if period in ("year", "month"):
        return _nearest(ours.periods(period), theirs.periods(period))
    if period == "day" and (means or not one_calendar):
        return _nearest(_by_name(ours) // DAY, _by_name(theirs) // DAY)
    if one_calendar:
        return _nearest(ours.seconds, theirs.seconds, 10 if ours.calendar == YEARS else 5e-7)
    return _nearest(_by_name(ours), _by_name(theirs), 5e-4)


def _by_name(times: Times) -> NDArray[np.float64]:
    """Seconds that are equal for dates which are written alike, whatever their calendars."""
    return 31 * DAY * times.months + times.within_month


def _frequency(times: Times) -> str:
    if times.resolution:
        return f"one value a {times.resolution}"
    return f"values {np.diff(np.unique(times.seconds)).min(initial=np.inf) / DAY:.3g} days apart"
