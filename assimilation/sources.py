"""Labelled observations as flat records in order of time, in the model's units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle.assimilation.geometry import Floats, Indices
from mizzle.assimilation.instruments import Instrument, Layout
from mizzle.assimilation.observed import Observed
from mizzle.assimilation.system import System
from mizzle.assimilation.timing import Clock, time_of
from mizzle.errors import DataError, listing
from mizzle.execution.random import Key
from mizzle.execution.tensors import PLACEMENT, as_floats
from mizzle.io.sentinels import find_sentinels
from mizzle.io.units import convert, is_difference

# Smaller codes, such as -99, may be data. If not, the background check finds them.
_SMALLEST_CODE = 998
# With fewer places than this, single values are withheld and not whole places.
_FEWEST_PLACES_TO_WITHHOLD = 10


@dataclass(frozen=True)
class Source:
    """One set of observations. Each of the sorted `stamps` is the time of `per_stamp` records."""

    name: str
    units: str
    instrument: Instrument
    stamps: Floats
    per_stamp: int
    # Each record's site; None if every time has all the sites, in order.
    sites: Indices | None
    values: Tensor
    precision: Tensor
    withheld: Tensor
    # How many values there were; and the times and counts of those that are usable, or are not.
    total: int
    offered: tuple[Floats, Indices]
    dropped: dict[str, tuple[Floats, Indices]]

    def sites_of(self, records: slice) -> Indices:
        if self.sites is None:
            return np.arange(records.stop - records.start) % self.per_stamp
        return self.sites[records]

    def pattern(self, records: slice) -> int | bytes:
        """Equal for records of the same sites."""
        return records.stop - records.start if self.sites is None else self.sites[records].tobytes()


def sources_of(
    observed: Sequence[Observed], system: System, clock: Clock, key: Key
) -> list[Source]:
    names = [own.name for own in observed]
    return [
        _source(own, name if names.count(name) == 1 else f"{name} {index + 1}", system, clock, key)
        for index, (own, name) in enumerate(zip(observed, names, strict=True))
    ]


def _source(observed: Observed, name: str, system: System, clock: Clock, key: Key) -> Source:
    time, data = time_of(observed.data), observed.data
    assert time is not None
    instrument, layout = Instrument.of(observed, time, system)
    stated, units = str(data.attrs.get("units") or ""), instrument.units
    # A model without units carries a field in any.
    units = stated if units in (None, "1") else str(units)
    stated, owner = stated or units, f"Observed {name!r}"

    values = layout.table(data.variable)
    codes = find_sentinels(values, _SMALLEST_CODE)
    missing = ~np.isfinite(values) | (np.isin(values, codes) if codes else False)
    values = convert(values, stated, units, owner, difference=is_difference(data.name, data.attrs))
    errors = _errors(observed, layout, stated, units, owner)
    missing |= ~(errors < np.inf) | np.isin(errors, codes)
    if ((errors <= 0) & ~missing).any():
        raise DataError(
            f"{owner} has an error of {np.nanmin(np.where(missing, np.nan, errors)):g}. An error "
            "must be positive: no filter can fit a value exactly. Give a small one."
        )
    outside = ~instrument.inside & ~missing
    usable = ~missing & ~outside
    stamps = layout.table(time.variable.copy(data=clock.numbers(time)), compact=True)

    def tallied(mask: NDArray[np.bool_]) -> tuple[Floats, Indices]:
        if stamps.shape[1] == 1:
            return stamps[:, 0], mask.sum(1)
        return np.broadcast_to(stamps, mask.shape)[mask], np.ones(mask.sum(), np.intp)

    columns = {
        "values": np.where(usable, values, 0.0),
        "precision": np.divide(1.0, errors, out=np.zeros(values.shape), where=usable),
        "withheld": _withheld(observed, layout, key, owner),
    }
    picked: Any
    if stamps.shape[1] == 1 and 2 * usable.sum() >= usable.size:
        order = np.argsort(stamps[:, 0], kind="stable")
        picked = slice(None) if (np.diff(order) == 1).all() else order
        sorted_stamps, per_stamp, sites = stamps[picked, 0], values.shape[1], None
    else:
        every = np.broadcast_to(stamps, usable.shape)[usable]
        order = np.argsort(every, kind="stable")
        picked = tuple(index[order] for index in np.nonzero(usable))
        sorted_stamps, per_stamp = every[order], 1
        sites = picked[1]
    place = PLACEMENT.get()
    flat = {
        kind: torch.from_numpy(column[picked].ravel()).to(
            place.device, torch.bool if kind == "withheld" else place.dtype
        )
        for kind, column in columns.items()
    }
    return Source(
        name,
        units,
        instrument,
        sorted_stamps,
        per_stamp,
        sites,
        **flat,
        total=values.size,
        offered=tallied(usable),
        dropped={"missing": tallied(missing), "outside": tallied(outside)},
    )


def _errors(observed: Observed, layout: Layout, stated: str, units: str, owner: str) -> Floats:
    error = observed.error
    if isinstance(error, xr.DataArray):
        stated = str(error.attrs.get("units") or stated)
        errors = _matched(error, observed.data, layout, f"The error of {owner}")
    elif (errors := as_floats(error)).ndim or not np.isfinite(errors):
        raise DataError(f"The error of {owner} must be a number or a DataArray, not {error!r}.")
    return convert(errors, stated, units, f"The error of {owner}", difference=True)


def _withheld(observed: Observed, layout: Layout, key: Key, owner: str) -> NDArray[np.bool_]:
    share, shape = observed.withhold, layout.shape
    if isinstance(share, xr.DataArray):
        mask = _matched(share, observed.data, layout, f"The mask of {owner}") > 0
        return np.broadcast_to(mask, shape).copy()
    if not share:
        return np.zeros(shape, bool)
    own = (1, shape[1]) if shape[1] >= _FEWEST_PLACES_TO_WITHHOLD else shape
    # Sources of one shape, such as u and v, lose the same places.
    order = torch.randperm(own[0] * own[1], generator=key.generator(torch.device("cpu"))).numpy()
    return np.broadcast_to((order < round(share * len(order))).reshape(own), shape).copy()


def _matched(array: xr.DataArray, data: xr.DataArray, layout: Layout, what: str) -> Floats:
    """`array` by the labels of `data`."""
    if extra := set(array.dims) - set(data.dims):
        raise DataError(f"{what} runs along {listing(extra)}, and the data do not.")
    try:
        differing = {
            dim: index
            for dim, index in data.indexes.items()
            if dim in array.indexes and not index.equals(array.indexes[dim])
        }
        return layout.table(array.sel(differing).variable, compact=True)
    except (KeyError, ValueError) as error:
        raise DataError(f"{what} does not line up with the data: {error}") from None
