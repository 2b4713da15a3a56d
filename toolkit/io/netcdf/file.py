"""Reading one netCDF file, and no more of it than is wanted.

The netCDF4 library is called directly: a Dataset for each of many small files would cost several
times as much as reading them.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from mizzle.errors import DataError
from mizzle.io.arranging.selection import chosen
from mizzle.io.calendars import is_dated
from mizzle.io.contents import Contents
from mizzle.io.conventions import recorded_changes
from mizzle.io.decoding.flags import apply_flags, find_flags
from mizzle.io.decoding.masking import decoded_dtype
from mizzle.io.decoding.variables import Decoder
from mizzle.io.formats import reading
from mizzle.io.matching import counterpart
from mizzle.io.names import find_name
from mizzle.io.netcdf.groups import find_group, groups_below, visible_variables
from mizzle.io.netcdf.on_disk import OnDisk
from mizzle.io.options import Options
from mizzle.io.report import Report
from mizzle.io.roles import STATION_NAME, is_timing, role_of

_LINKS = ("coordinates", "bounds", "climatology", "grid_mapping", "cell_measures")
_STRUCTURE = ("cf_role", "sample_dimension", "instance_dimension", "grid_mapping_name")


@contextlib.contextmanager
def open_netcdf(path: Path, options: Options, report: Report) -> Iterator["NetcdfFile"]:
    import netCDF4

    with reading(path) as file, netCDF4.Dataset(file) as root:
        root.set_auto_maskandscale(False)
        root.set_auto_chartostring(False)
        yield NetcdfFile(path, root, options, report)


class NetcdfFile:
    """An open file. `nbytes` is known from its header and axes, before `read`."""

    def __init__(self, path: Path, root: Any, options: Options, report: Report) -> None:
        self.path, self.report = path, report
        group = find_group(root, path, options, report)
        self.attrs = {**root.__dict__, **(group.__dict__ if group is not root else {})}
        self.stored = visible_variables(group)
        self.dims = {name: variable.dimensions for name, variable in self.stored.items()}
        self.bare_dims = {dim for dims in self.dims.values() for dim in dims} - self.dims.keys()
        report.names |= dict.fromkeys(known := [*self.stored, *self.bare_dims])
        self.options = options = options.spelt_as(known)
        self.decoder = Decoder(path, options, report)
        self.attributes = {name: variable.__dict__ for name, variable in self.stored.items()}
        self.numbers = self._restore_clock(group.path.strip("/") or ".")
        self._state_attributes()
        self.flags = find_flags(self.attributes, options.good_flags)
        self.coordinates = self._find_coordinates()
        self.names = self._wanted(group)
        self.axes = {n: self._decode(n, {}) for n in self.names if self.dims[n] == (n,)}
        self.slices = self._slices()
        self.group, self.lazy = group, self._left_on_disk()

    @property
    def nbytes(self) -> int:
        total = 0
        for name in set(self.names) - self.lazy:
            stored = self.stored[name].dtype
            numeric = getattr(stored, "kind", "O") in "fiu"
            dtype = decoded_dtype(stored, self.attributes[name]) if numeric else np.dtype(int)
            total += math.prod(map(len, self._ranges(name))) * dtype.itemsize
        return total

    def read(self) -> Contents:
        variables = {name: self._variable(name) for name in self.names}
        contents = Contents(self.path, variables, self.coordinates & variables.keys(), self.attrs)
        apply_flags(contents, self.flags, self.options, self.report)
        for name in contents.data if self.options.variables else ():
            if name not in (self.options.variables or ()):
                contents.drop(name)
        return contents

    def _variable(self, name: str) -> xr.Variable:
        if name in self.axes:
            return self.axes[name][self.slices[name]] if name in self.slices else self.axes[name]
        ranges = self._ranges(name) if name in self.lazy else ()
        if not ranges or not all(ranges):
            return self._decode(name, self.slices)
        flags = {
            flag: judged
            for flag, judged in self.flags.items()
            if flag == name
            or (name in (judged or [name]) and set(self.dims[flag]) <= set(self.dims[name]))
        }
        names = {name, *flags}
        attrs = {own: self.attributes[own] for own in names}
        attrs[""] = {key: value for key, value in self.attrs.items() if key.endswith("_assessment")}
        dims, starts = {own: self.dims[own] for own in names}, [own.start for own in ranges]
        on_disk = OnDisk(
            self.path, self.group.path[1:], name, flags, dims, attrs, starts, self.options
        )
        return on_disk.surveyed(self.group, [len(own) for own in ranges], self.report)

    def _ranges(self, name: str) -> list[range]:
        sizes = zip(self.dims[name], self.stored[name].shape, strict=True)
        return [range(size)[self.slices.get(dim, slice(None))] for dim, size in sizes]

    def _left_on_disk(self) -> set[str]:
        """Lists of reports are read whole, since some are dropped and the rest rearranged."""
        if not self.options.lazy:
            return set()
        times = [n for n in self.names if role_of(n, self.attributes[n]) == "time" and self.dims[n]]
        if times and not self.axes.keys() & times:
            return set()
        return {
            name
            for name in set(self.names) - self.coordinates
            if self.dims[name] and getattr(self.stored[name].dtype, "kind", "O") in "fiu"
            if not is_dated(self.attributes[name].get("units"))
        }

    def _restore_clock(self, group: str) -> set[str]:
        """Undo what `mz.save` did to times that are plain numbers, and return their names."""
        changes = recorded_changes(self.attrs).get(group, {})
        numbers: set[str] = changes.get("numbers", ()) & self.attributes.keys()
        for name in numbers:
            old = self.attributes[name] | changes.get("attrs", {}).get(name, {})
            self.attributes[name] = {key: value for key, value in old.items() if value is not None}
        if changes.get("in_days") and "time" in numbers:
            self.stored["time"] = self.stored["time"][...] / 365
        return numbers - self.options.units.keys()

    def _state_attributes(self) -> None:
        # A dimension with no variable, such as that of WRF's or NCL's steps, counts from 0.
        for dim in self.bare_dims:
            if is_dated(self.options.units.get(dim)):
                size = next(
                    v.shape[v.dimensions.index(dim)]
                    for v in self.stored.values()
                    if dim in v.dimensions
                )
                self.stored[dim], self.dims[dim], self.attributes[dim] = np.arange(size), (dim,), {}
        for name, attrs in self.attributes.items():
            self.decoder.state(name, attrs)
        for attrs in self.attributes.values():
            bounds = self.attributes.get(str(attrs.get("bounds", attrs.get("climatology"))))
            if bounds is not None and is_dated(attrs.get("units")):
                bounds |= {key: attrs[key] for key in ("units", "calendar") if key in attrs}

    def _find_coordinates(self) -> set[str]:
        linked = str(self.attrs.get("coordinates", "")).split()
        for attrs in self.attributes.values():
            linked += [word for key in _LINKS for word in str(attrs.get(key, "")).split()]
        found = set(linked) & self.stored.keys()
        roles = {name: role_of(name, attrs) for name, attrs in self.attributes.items()}
        most = max(map(len, self.dims.values()), default=0)
        for name, attrs in self.attributes.items():
            role, dims = roles[name], self.dims[name]
            if role in ("latitude", "longitude"):
                # The latitude of a jet is data, and has no longitude beside it.
                partners = [n for n in roles if roles[n] in {"latitude", "longitude"} - {role}]
                is_label = role_of(name, {}) == role or any(self.dims[n] == dims for n in partners)
            elif role == "level":
                is_label = not dims or (len(dims) == 1 and name.startswith(("alt", "elev")))
            else:
                is_label = role == "time" or (role is not None and 0 < len(dims) < most)
            is_label = is_label or STATION_NAME.fullmatch(name) is not None
            is_label = is_label or (not dims and is_dated(attrs.get("units")))
            if is_label and (role == "time" or name not in (self.options.variables or ())):
                found.add(name)
            if dims == (name,) or name in self.options.coordinates or attrs.keys() & _STRUCTURE:
                found.add(name)
        return found

    def _wanted(self, group: Any) -> list[str]:
        """The variables asked for, with their flags and coordinates, in the file's order."""
        if self.options.variables is None:
            return [name for name, variable in self.stored.items() if _is_plain(variable)]
        wanted = {n for n in self.stored if n in self.options.variables}
        if not wanted:
            name = self.options.variables[0]
            holders = [g.path for g in groups_below(group) if find_name(name, g.variables)]
            if holders:
                raise DataError(
                    f"{name!r} is in a group of {self.path}. State group = {holders[0][1:]!r}."
                )
        dims = {dim for name in wanted for dim in self.dims[name]}
        ragged = any(key in attrs for attrs in self.attributes.values() for key in _STRUCTURE[1:3])
        for name in self.coordinates:
            own = self.dims[name][:-1] if self._is_text(name) else self.dims[name]
            if ragged or set(own) <= dims or (self.stored[name].size == 1 and role_of(name, {})):
                wanted.add(name)
        wanted |= {str(self.attributes[name].get("bounds")) for name in wanted}
        wanted |= {
            flag for flag, judged in self.flags.items() if not judged or wanted & set(judged)
        }
        return [name for name in self.stored if name in wanted]

    def _slices(self) -> dict[str, slice]:
        """The stretch of each axis that holds what is selected."""
        slices = {}
        for key, wanted in self.options.select.items():
            axes = {name: axis.attrs for name, axis in self.axes.items()}
            name = find_name(key, self.stored) or counterpart(key, {}, axes)
            if name in self.axes:
                found = np.flatnonzero(chosen(name, self.axes[name], wanted))
                if len(found) or is_timing(name, axes[name]):
                    slices[name] = slice(found[0], found[-1] + 1) if len(found) else slice(0, 0)
        return slices

    def _decode(self, name: str, slices: dict[str, slice]) -> xr.Variable:
        dims, attrs = self.dims[name], self.attributes[name]
        where = tuple(slices.get(dim, slice(None)) for dim in dims)
        stored = np.asarray(self.stored[name][where if slices else ...])
        if stored.dtype.kind == "S":
            stored, dims = _as_text(stored, dims, joined=self._is_text(name))
        elif stored.dtype.kind == "O":
            stored = stored.astype(str)
        elif not stored.dtype.isnative:
            stored = stored.astype(stored.dtype.newbyteorder("="))
        # Stated units can only count steps if the file's own numbers do not tell them apart.
        stated = name in self.options.units and is_dated(attrs["units"])
        if stated and dims == (name,) and stored.size > 1 and (stored == stored[0]).all():
            stored = np.arange(stored.size)
        return self.decoder.decode(
            name,
            dims,
            stored,
            attrs,
            is_data=name not in self.coordinates and name not in self.flags,
            dated=name not in self.numbers,
        )

    def _is_text(self, name: str) -> bool:
        """Whether this is characters whose last dimension runs along a string."""

        def is_characters(other: str) -> bool:
            return bool(self.stored[other].dtype == np.dtype("S1"))

        if not self.dims[name] or not is_characters(name):
            return False
        last = self.dims[name][-1]
        return all(is_characters(other) for other, dims in self.dims.items() if last in dims)


def _as_text(
    characters: NDArray[Any], dims: tuple[str, ...], *, joined: bool
) -> tuple[NDArray[np.str_], tuple[str, ...]]:
    if joined and characters.size:
        characters = np.ascontiguousarray(characters).view(f"S{characters.shape[-1]}")[..., 0]
        dims = dims[:-1]
    return np.asarray(np.char.strip(np.char.decode(characters, "utf-8", "replace"))), dims


def _is_plain(variable: Any) -> bool:
    """Compound and ragged types have no place in a Dataset of numbers."""
    kind = type(getattr(variable, "datatype", None)).__name__
    return variable.dtype is str or kind not in ("CompoundType", "VLType")
