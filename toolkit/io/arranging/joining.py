"""Many files as one: joined along time, across stations, levels or members, and by variable."""

import math
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from mizzle.errors import DataError
from mizzle.io.arranging.points import ROW, report_dimension
from mizzle.io.arranging.rows import blank
from mizzle.io.arranging.stacking import stack_scalars
from mizzle.io.calendars import STANDARD, as_cftime
from mizzle.io.contents import Contents, new_variable
from mizzle.io.formats import is_table
from mizzle.io.lazy import deferred, is_lazy, laid_out, mapped, read_parts
from mizzle.io.memory import require_room
from mizzle.io.names import find_name
from mizzle.io.times import holds_dates
from mizzle.io.units import convert, is_difference

# For each dimension that files are joined along, where each file's entries go.
Places = dict[str, list[NDArray[np.intp] | None]]


def join(files: list[Contents], memory: int) -> Contents:
    """The result does not depend on the order of `files`."""
    files = sorted(files, key=lambda contents: str(contents.path))
    _share_names(files)
    stacked = stack_scalars(files)
    places, sizes = _place(files, stacked)
    holders: dict[str, list[int]] = {}
    for index, contents in enumerate(files):
        for name in contents.variables:
            holders.setdefault(name, []).append(index)
    _check_sizes(files, places)
    firsts = [files[found[0]].variables[name] for name, found in holders.items()]
    firsts = [variable for variable in firsts if not is_lazy(variable)]
    needed = sum(
        v.dtype.itemsize * math.prod(sizes.get(str(d), n) for d, n in v.sizes.items())
        for v in firsts
    )
    require_room(needed, memory, "Joined, with gaps where a station has no report, the files")
    coordinates = set().union(*(contents.coordinates for contents in files))
    variables = {}
    # Coordinates go first, so that another grid is named as the cause before its effects.
    for name, found in sorted(holders.items(), key=lambda item: item[0] not in coordinates):
        sources = [(index, files[index], files[index].variables[name]) for index in found]
        joined = _Joiner(name, sources, name in coordinates).join(places, sizes)
        if joined is not None:
            variables[name] = joined
        for index in found if name not in coordinates else ():
            files[index].drop(name)
    attrs = _common([contents.attrs for contents in files])
    return Contents(files[0].path, variables, coordinates & variables.keys(), attrs)


def _share_names(files: list[Contents]) -> None:
    """Call each axis what the first file calls it: one's `lat` is another's `latitude`."""
    first = files[0]
    roles = {first.role(dim): dim for dim in first.sizes if first.is_axis(dim) and first.role(dim)}
    for contents in files[1:]:
        for name in contents.variables.keys() - first.variables.keys():
            ours = roles.get(contents.role(name)) if contents.is_axis(name) else None
            if contents.role(name) == "level" and not contents.data.keys() & first.data.keys():
                ours = None  # Another variable may well have other levels.
            ours = ours or (find_name(name, first.variables) if is_table(contents.path) else None)
            if ours and ours not in contents.variables and ours not in contents.sizes:
                contents.rename(name, ours)


def _place(files: list[Contents], stacked: list[str]) -> tuple[Places, dict[str, int]]:
    times = {contents.time: contents for contents in files if contents.time}
    if len(times) > 1:
        (one, first), (other, second) = list(times.items())[:2]
        raise DataError(f"{first.path} runs along {one!r}, but {second.path} along {other!r}.")
    labelled = [*filter(None, times), *stacked]
    for dim in files[0].sizes:
        is_named = files[0].is_axis(dim) and files[0].variables[dim].dtype.kind == "U"
        is_station = any(
            files[0].variables[n].dims == (dim,) != (n,) for n in files[0].with_role("latitude")
        )
        if dim not in labelled and files[0].is_axis(dim) and (is_named or is_station):
            labelled.append(dim)
    places: Places = {}
    sizes = {}
    for dim in labelled:
        holders = [contents for contents in files if contents.is_axis(dim)]
        _harmonise_axis(dim, holders)
        labels = [contents.variables[dim].data for contents in holders]
        if all(np.array_equal(labels[0], other) for other in labels) and dim not in times:
            continue
        union, inverse = np.unique(np.concatenate(labels), return_inverse=True)
        parts = iter(np.split(inverse, np.cumsum([len(own) for own in labels])))
        places[dim] = [next(parts) if contents.is_axis(dim) else None for contents in files]
        sizes[dim] = len(union)
    listed = report_dimension(files[0]) or (ROW if ROW in files[0].sizes else None)
    if listed and listed not in places:
        counts = [contents.sizes.get(listed, 0) for contents in files]
        places[listed] = [*np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])]
        sizes[listed] = sum(counts)
    return places, sizes


def _harmonise_axis(dim: str, files: list[Contents]) -> None:
    """Give an axis one calendar, or one unit, in all `files`."""

    def kind(contents: Contents) -> str:
        axis = contents.variables[dim]
        if axis.dtype.kind == "O" and holds_dates(axis):
            return f"dates of the {axis.data.flat[0].calendar} calendar"
        return {"M": "dates of the standard calendar", "U": "text"}.get(axis.dtype.kind, "numbers")

    kinds = {kind(contents): contents for contents in files}
    if len(kinds) > 1:
        (one, first), (other, second) = list(kinds.items())[:2]
        raise DataError(
            f"{dim!r} holds {one} in {first.path}, but {other} in {second.path}. Open them "
            "separately: a model matches them year by year, or month by month."
        )
    if len({contents.variables[dim].dtype.kind for contents in files} & {"M", "O"}) > 1:
        for contents in files:
            for name, variable in contents.variables.items():
                if variable.dtype.kind == "M":
                    dates = as_cftime(variable.data, STANDARD[0])
                    contents.variables[name] = new_variable(variable.dims, dates, variable.attrs)
    for contents in files:
        own = contents.variables[dim]
        values = _in_units_of(dim, files[0], files[0].variables[dim], contents, own).data
        contents.variables[dim] = new_variable(own.dims, values, files[0].variables[dim].attrs)


def _check_sizes(files: list[Contents], places: Places) -> None:
    known: dict[str, tuple[int, Contents]] = {}
    for contents in files:
        for dim, size in contents.sizes.items():
            expected, first = known.setdefault(dim, (size, contents))
            if size != expected and dim not in places:
                raise DataError(
                    f"{contents.path} is on another grid than {first.path}: it has {size} points "
                    f"along {dim!r}, not {expected}."
                )


class _Joiner:
    """One variable, from each file that holds it."""

    def __init__(
        self, name: str, sources: list[tuple[int, Contents, xr.Variable]], is_coordinate: bool
    ) -> None:
        self.name, self.sources, self.is_coordinate = name, sources, is_coordinate
        _, self.first, self.model = sources[0]

    def join(self, places: Places, sizes: dict[str, int]) -> xr.Variable | None:
        """None for a mere label that the files do not agree on, or that some of them lack."""
        dims = [str(dim) for dim in self.model.dims]
        attrs = _common([variable.attrs for *_, variable in self.sources])
        attrs |= {key: self.model.attrs[key] for key in self.model.attrs.keys() & {"units"}}
        for _, contents, variable in self.sources:
            if set(variable.dims) != set(dims):
                if min(variable.ndim, len(dims)) == 0 or variable.dtype.kind not in "fiu":
                    return None
                raise DataError(
                    f"{contents.path} is on another grid than {self.first.path}: {self.name!r} has "
                    f"dimensions {variable.dims}, not {self.model.dims}."
                )
        along = [dim for dim in dims if dim in places]
        joined = self._scatter(along, places, sizes) if along else self._shared()
        if joined is not None:
            joined.attrs = attrs
        return joined

    def _alike(self, contents: Contents, variable: xr.Variable) -> xr.Variable:
        """`variable` with the first file's order of dimensions, and its units."""
        variable = laid_out(variable, self.model.dims)
        return _in_units_of(self.name, self.first, self.model, contents, variable)

    def _shared(self) -> xr.Variable | None:
        for _, contents, variable in self.sources[1:]:
            if _same(self.model.values, self._alike(contents, variable).values):
                continue
            if not self.model.ndim:
                return None
            if self.is_coordinate:
                raise DataError(
                    f"{contents.path} is on another grid than {self.first.path}: {self.name!r} "
                    "differs."
                )
            raise DataError(
                f"{self.first.path} and {contents.path} both hold {self.name!r}, with no time to "
                "join them along. State `time`: a variable's name, or a pattern such as '%Y%m%d' "
                "to find in each file's name."
            )
        return self.model

    def _scatter(self, along: list[str], places: Places, sizes: dict[str, int]) -> Any:
        axes = [self.model.dims.index(dim) for dim in along]
        owners = np.full([sizes[dim] for dim in along], -1, np.int32)
        parts, spots = [], []
        for position, (index, contents, variable) in enumerate(self.sources):
            spots.append([np.asarray(places[dim][index]) for dim in along])
            if not self.is_coordinate:
                self._claim(owners[np.ix_(*spots[-1])], position, along, spots[-1])
            owners[np.ix_(*spots[-1])] = position
            parts.append(self._alike(contents, variable))
        dtypes = {part.dtype for part in parts}
        if len({"f" if dtype.kind in "iub" else dtype.kind for dtype in dtypes}) > 1:
            return None
        dtype = np.result_type(*dtypes)
        shape = [sizes.get(str(dim), size) for dim, size in self.model.sizes.items()]
        if is_lazy(self.model):
            read = partial(read_parts, parts, spots, axes, dtype)
            return deferred(self.model.dims, shape, dtype, {}, read)
        result = blank(shape, np.empty(0, dtype), gaps=bool((owners < 0).any()))
        front = np.moveaxis(result, axes, range(len(axes)))
        for spot, part in zip(spots, parts, strict=True):
            front[np.ix_(*spot)] = np.moveaxis(part.data, axes, range(len(axes)))
        return new_variable(self.model.dims, result)

    def _claim(self, owners: NDArray[Any], position: int, along: list[str], own: list[Any]) -> None:
        """Refuse entries that this file repeats, or that an earlier one has filled."""
        contents = self.sources[position][1]
        for dim, entries in zip(along, own, strict=True):
            if len(entries) > 1 and len(np.unique(entries)) < len(entries):
                raise DataError(
                    f"{contents.path} repeats a value of {dim!r}, so it cannot be joined."
                )
        if (owners >= 0).any():
            spot = np.argwhere(owners >= 0)[0]
            other = self.sources[owners[tuple(spot)]][1]
            raise DataError(
                f"{other.path} and {contents.path} both hold the {along[0]} "
                f"{contents.variables[along[0]].data[spot[0]]} of {self.name!r}. Leave one out."
            )


def _in_units_of(
    name: str, first: Contents, model: xr.Variable, contents: Contents, variable: xr.Variable
) -> xr.Variable:
    ours, theirs = model.attrs.get("units"), variable.attrs.get("units")
    if ours == theirs or variable.dtype.kind not in "fiu":
        return variable
    converted = partial(
        convert,
        source=str(theirs or "?"),
        target=str(ours or "?"),
        what=name,
        difference=is_difference(name, variable.attrs),
    )
    try:
        converted(np.zeros(1))
        return mapped(converted, np.float64, variable)
    except DataError:
        raise DataError(
            f"{name!r} is in {ours!r} in {first.path}, but in {theirs!r} in {contents.path}. If "
            f"they mean the same, state it, as in units = {{{name} = {ours or theirs!r}}}."
        ) from None


def _same(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    if ours.tobytes() == theirs.tobytes():
        return True
    if ours.dtype.kind in "fiu" and theirs.dtype.kind in "fiu":
        # Either may have been through float32.
        slack = 4e-7 * np.abs(ours[np.isfinite(ours)]).max(initial=0)
        return bool(np.allclose(ours, theirs, rtol=0, atol=slack, equal_nan=True))
    return bool(np.all((ours == theirs) | (pd.isna(ours) & pd.isna(theirs))))


def _common(attributes: list[dict[Any, Any]]) -> dict[Any, Any]:
    """The attributes on which all that have them agree."""
    common: dict[Any, Any] = {}
    disputed = set()
    for attrs in attributes:
        for key, value in attrs.items():
            known = common.setdefault(key, value)
            if known is not value and key not in disputed:
                is_text = isinstance(value, str) or isinstance(known, str)
                if not (str(known) == str(value) if is_text else np.array_equal(known, value)):
                    disputed.add(key)
    return {key: value for key, value in common.items() if key not in disputed}
