"""Labelled observations as flat records in order of time, in the model's units."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle.assimilation.geometry import Floats, Indices
from mizzle.assimilation.instruments import Instrument, Layout
from mizzle.assimilation.observed import Observed
from mizzle.assimilation.system import System
from mizzle.assimilation.timing import Clock, required_time
from mizzle.errors import DataError, listing
from mizzle.execution.random import Key
from mizzle.execution.tensors import PLACEMENT, as_floats
from mizzle.io.sentinels import find_sentinels
from mizzle.io.units import convert, is_difference

Mask = NDArray[np.bool_]

# Smaller codes, such as -99, may be data. If not, the background check finds them.
SMALLEST_CODE = 998
# With fewer places than this, single values are withheld and not whole places.
_FEWEST_PLACES_TO_WITHHOLD = 10
# Observations that are still in their files are read this many at a time.
_SLAB = 2**22


class Records(NamedTuple):
    values: Tensor
    # One over the error, or zero where there is no value.
    precision: Tensor
    withheld: Tensor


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
    take: Callable[[slice], Records]
    withholds: bool
    # For "usable", "missing" and "outside": some times, and how many such values each has.
    fates: dict[str, tuple[Floats, Indices]]

    def sites_of(self, records: slice) -> Indices:
        if self.sites is None:
            return np.arange(records.stop - records.start) % max(self.per_stamp, 1)
        return self.sites[records]

    def pattern(self, records: slice) -> int | bytes:
        """Equal for records of the same sites."""
        return records.stop - records.start if self.sites is None else self.sites[records].tobytes()


class _Table(NamedTuple):
    values: Floats
    precision: Floats
    withheld: Mask
    fates: dict[str, Mask]

    def records(self, picked: Any = slice(None)) -> Records:
        place = PLACEMENT.get()
        values, precision, withheld = (torch.from_numpy(a[picked].ravel()) for a in self[:3])
        return Records(
            values.to(**place.options), precision.to(**place.options), withheld.to(place.device)
        )


def sources_of(
    observed: Sequence[Observed], system: System, clock: Clock, key: Key
) -> list[Source]:
    names = [own.name for own in observed]
    return [
        _source(own, name if names.count(name) == 1 else f"{name} {index + 1}", system, clock, key)
        for index, (own, name) in enumerate(zip(observed, names, strict=True))
    ]


def _source(observed: Observed, name: str, system: System, clock: Clock, key: Key) -> Source:
    time = required_time(observed.data, name)
    instrument, layout = Instrument.of(observed, time, system)
    reader = _Reader(observed, instrument, layout, key)
    stamps = layout.table(xr.Variable(time.dims, clock.numbers(time)), compact=True)
    source = functools.partial(Source, name, reader.units, instrument, withholds=reader.withholds)
    (times, sites), fixed = layout.shape, stamps.shape[1] == 1
    order = np.argsort(stamps[:, 0], kind="stable") if fixed else np.arange(1)
    if fixed and times * sites > _SLAB and not observed.data.variable._in_memory:
        take, counts = _slab_by_slab(reader, order, sites)
        fates = {kind: (stamps[order, 0], count) for kind, count in counts.items()}
        return source(stamps[order, 0], sites, None, take, fates=fates)

    table = reader.table(slice(None))
    usable, every = table.fates["usable"], np.broadcast_to(stamps, layout.shape)
    fates = {
        kind: (stamps[:, 0], mask.sum(1)) if fixed else (every[mask], np.ones(mask.sum(), np.intp))
        for kind, mask in table.fates.items()
    }
    if fixed and 2 * usable.sum() >= usable.size:
        records = table.records(slice(None) if (np.diff(order) == 1).all() else order)
        return source(stamps[order, 0], sites, None, functools.partial(_part, records), fates=fates)
    order = np.argsort(every[usable], kind="stable")
    picked = tuple(index[order] for index in np.nonzero(usable))
    take = functools.partial(_part, table.records(picked))
    return source(every[picked], 1, picked[1], take, fates=fates)


def _part(records: Records, span: slice) -> Records:
    return Records(records.values[span], records.precision[span], records.withheld[span])


def _slab_by_slab(
    reader: "_Reader", order: Indices, sites: int
) -> tuple[Callable[[slice], Records], dict[str, Indices]]:
    """A way to take records that holds few at once. One pass first checks and counts them all."""
    height = max(1, _SLAB // sites)
    slabs, size = np.split(order, range(height, len(order), height)), height * sites
    counts = [{k: mask.sum(1) for k, mask in reader.table(rows).fates.items()} for rows in slabs]

    @functools.lru_cache(maxsize=2)
    def slab(index: int) -> Records:
        return reader.table(slabs[index]).records()

    def take(span: slice) -> Records:
        first = min(span.start // size, len(slabs) - 1)
        parts = [
            _part(slab(index), slice(max(span.start - index * size, 0), span.stop - index * size))
            for index in itertools.chain([first], range(first + 1, (span.stop - 1) // size + 1))
        ]
        return Records(*map(torch.cat, zip(*parts, strict=True)))

    return take, {kind: np.concatenate([count[kind] for count in counts]) for kind in counts[0]}


class _Reader:
    """Rows of the table of one set of observations."""

    def __init__(
        self, observed: Observed, instrument: Instrument, layout: Layout, key: Key
    ) -> None:
        self.data, self.layout, self.inside = observed.data, layout, instrument.inside
        self.owner = f"Observed {observed.name!r}"
        stated = str(self.data.attrs.get("units") or "")
        variable = instrument.variable
        self.units = stated if variable is None else variable.units_for(stated)
        self.relative = is_difference(self.data.name, self.data.attrs) or is_difference(
            "", {} if variable is None else variable.attrs
        )
        self.stated = self.error_units = stated or self.units
        error, share = observed.error, observed.withhold
        if isinstance(error, xr.DataArray):
            self.error_units = str(error.attrs.get("units") or self.stated)
            self.errors = self._matched(error, "error")
        elif (number := as_floats(error)).ndim or not np.isfinite(number):
            raise DataError(f"{self.owner} needs a finite number or a DataArray as its error.")
        else:
            self.errors = xr.Variable((), number)
        is_mask = isinstance(share, xr.DataArray)
        self.withholds = is_mask or bool(share)
        self.mask = self._matched(share, "mask") if is_mask else self._chosen(share, key)  # type: ignore[arg-type]

    def table(self, rows: Any) -> _Table:
        data, owner = self.data, self.owner
        values = self.layout.table(data.variable, rows)
        errors = self.layout.table(self.errors, rows, compact=True)
        missing = _is_missing(values) | _is_missing(errors)
        if ((errors <= 0) & ~missing).any():
            raise DataError(
                f"{owner} has an error of {np.where(missing, 0.0, errors).min():g}. An error must "
                "be positive, as no filter can fit a value exactly. Give a small one."
            )
        values = convert(values, self.stated, self.units, owner, difference=self.relative)
        errors = convert(errors, self.error_units, self.units, owner, difference=True)
        usable = ~missing & self.inside
        return _Table(
            np.where(usable, values, 0.0),
            np.divide(1.0, errors, out=np.zeros(values.shape), where=usable),
            (self.layout.table(self.mask, rows, compact=True) > 0) & usable,
            {"usable": usable, "missing": missing, "outside": ~missing & ~self.inside},
        )

    def _chosen(self, share: float, key: Key) -> xr.Variable:
        if not share:
            return xr.Variable((), False)
        layout = self.layout
        sizes = layout.columns if layout.shape[1] >= _FEWEST_PLACES_TO_WITHHOLD else layout.sizes
        # Sources of one shape, such as u and v, lose the same places.
        count, cpu = math.prod(sizes.values()), torch.device("cpu")
        order = torch.randperm(count, generator=key.generator(cpu), device=cpu).numpy()
        return xr.Variable(tuple(sizes), (order < round(share * count)).reshape([*sizes.values()]))

    def _matched(self, array: xr.DataArray, what: str) -> xr.Variable:
        """`array` by the labels of the data."""
        data, what = self.data, f"The {what} of {self.owner}"
        if extra := set(array.dims) - set(data.dims):
            raise DataError(f"{what} runs along {listing(extra)}, and the data do not.")
        differing = {
            dim: index
            for dim, index in data.indexes.items()
            if dim in array.indexes and not index.equals(array.indexes[dim])
        }
        try:
            matched = array.sel(differing).variable
        except (KeyError, ValueError) as error:
            raise DataError(f"{what} lacks some of the data's labels: {error}") from None
        if any(data.sizes[dim] != size for dim, size in matched.sizes.items()):
            raise DataError(f"{what} has sizes {dict(array.sizes)}, the data {dict(data.sizes)}.")
        return matched


def _is_missing(values: Floats) -> Mask:
    codes = find_sentinels(values, SMALLEST_CODE) if values.size > 1 or (values < 0).any() else []
    return ~np.isfinite(values) | (np.isin(values, codes) if codes else False)
