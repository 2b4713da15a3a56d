"""The dimensions, coordinates and mask of what an operator takes or gives."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from mizzle.dynamics.grid import Grid
from mizzle.errors import DataError, choices, listing
from mizzle.io.matching import counterpart, match_labels, with_dimensions
from mizzle.io.projections import is_rotated, with_origin_in_metres
from mizzle.io.roles import Role, is_timing, role_of
from mizzle.io.times import holds_dates
from mizzle.io.units import parse_units

Labelled: TypeAlias = "Frame | xr.DataArray | xr.Dataset | Grid | pd.DataFrame | Mapping[str, Any]"
_WIND = re.compile(r"[uv](10|100|a|as|o|wnd)?|.*(eastward|northward)_.*", re.IGNORECASE)


@dataclass(frozen=True)
class Frame:
    """A labelled array without its values. `mask` is true where there are data, if not all over."""

    sizes: dict[str, int]
    coords: dict[str, xr.Variable] = field(default_factory=dict)
    periodic: tuple[str, ...] = ()
    mask: xr.Variable | None = None
    is_wind: bool = False

    @classmethod
    def of(cls, source: Labelled, dims: Sequence[str] | None = None, **axes: Any) -> "Frame":
        """The frame of `source`, on `dims` alone if they are given, with `axes` in front.

        `Frame.of(model.grid, ("y", "x"), time=times)` describes a variable of a rollout.
        """
        frame = _frame_of(source)
        if dims is not None:
            for dim in set(dims) - frame.sizes.keys():
                raise DataError(f"There is no dimension {dim!r}. {choices(dim, frame.sizes)}")
            frame = frame.changed([dim for dim in frame.sizes if dim not in dims], {}, {})
            frame = replace(frame, sizes={dim: frame.sizes[dim] for dim in dims})
        if not axes:
            return frame
        front = _frame_of(axes)
        added = {name: front.coords[name] for name in axes}
        return replace(frame, sizes=front.sizes | frame.sizes, coords=frame.coords | added)

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(self.sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes.values())

    @property
    def labels(self) -> dict[str, xr.Variable]:
        """The coordinates that a DataArray can hold, which cell bounds are not."""
        return {n: v for n, v in self.coords.items() if set(v.dims) <= self.sizes.keys()}

    @property
    def mapping(self) -> Mapping[Any, Any] | None:
        """The attributes of the CF grid mapping, if there is one that is not plain degrees."""
        named = (v.attrs for v in self.coords.values() if "grid_mapping_name" in v.attrs)
        mapping = next((a for a in named if a["grid_mapping_name"] != "latitude_longitude"), None)
        if not mapping or is_rotated(mapping) or not (x := self.find("x")):
            return mapping
        unit = parse_units(str(self.coords[x].attrs.get("units")))
        metres = unit.convert(1.0, "m") if unit is not None and unit.is_convertible("m") else 1.0
        return with_origin_in_metres(mapping, [metres, metres])

    @property
    def is_rotated(self) -> bool:
        return is_rotated(self.mapping or {})

    def following(self, other: "Frame") -> "Frame":
        """This frame with the dimensions that `other` has too in the order of `other`."""
        shared = (dim for dim in other.dims if dim in self.dims)
        dims = [next(shared) if dim in other.dims else dim for dim in self.dims]
        return replace(self, sizes={dim: self.sizes[dim] for dim in dims})

    def find(self, role: Role) -> str | None:
        """The coordinate that plays `role`. An axis comes before others."""
        found = [name for name, label in self.labels.items() if role_of(name, label.attrs) == role]
        if role == "time":
            found += [n for n, v in self.labels.items() if holds_dates(v) or is_timing(n, v.attrs)]
        return min(found, key=lambda name: name not in self.sizes, default=None)

    def axes(self, *roles: Role) -> tuple[str, ...] | None:
        """The dimensions that play `roles`, if each has one."""
        found = tuple(str(self.find(role)) for role in roles)
        return found if all(name in self.sizes for name in found) else None

    def counterpart(self, dim: str, source: "Frame") -> str | None:
        """Our coordinate for `source`'s dimension `dim`."""
        attrs = source.coords[dim].attrs if dim in source.coords else {}
        labels = {name: label.attrs for name, label in self.labels.items()}
        found = counterpart(dim, attrs, labels)
        return found or (self.find("time") if dim == source.find("time") else None)

    def bounds(self, name: str) -> np.ndarray[Any, Any] | None:
        edges = self.coords.get(str(self.coords[name].attrs.get("bounds")))
        fits = edges is not None and edges.shape == (*self.coords[name].shape, 2)
        return edges.to_numpy() if edges is not None and fits else None

    def changed(
        self, without: Sequence[str], sizes: Mapping[str, int], coords: Mapping[str, xr.Variable]
    ) -> "Frame":
        """This frame with `sizes` and `coords` in the place of the dimensions `without`."""
        if clash := sizes.keys() & self.sizes.keys() - set(without):
            raise DataError(
                f"The target's dimension {listing(clash)} is also one of the source's, with "
                "another meaning. Rename one of them."
            )
        new: dict[str, int] = {}
        for dim, size in self.sizes.items():
            new |= sizes if dim in without else {dim: size}
        kept = {n: v for n, v in self.coords.items() if not set(v.dims) & set(without)}
        kept = {name: label for name, label in kept.items() if name not in sizes}
        if any(dim in without for dim in self.axes("y", "x") or ()):
            kept = {n: v for n, v in kept.items() if "grid_mapping_name" not in v.attrs}
        periodic = tuple(dim for dim in self.periodic if dim not in without)
        return Frame(new, {**kept, **coords}, periodic, None, self.is_wind)

    def coords_along(self, dims: Sequence[Any]) -> dict[str, xr.Variable]:
        """The coordinates that lie along `dims` alone, with their bounds and grid mapping."""
        along = {n: v for n, v in self.labels.items() if v.dims and set(v.dims) <= set(dims)}
        named = {str(label.attrs.get("bounds")) for label in along.values()}
        if set(self.axes("y", "x") or [None]) <= set(dims):
            named |= {n for n, v in self.coords.items() if "grid_mapping_name" in v.attrs}
        return along | {name: self.coords[name] for name in self.coords if name in named}

    def masked(self, mask: xr.DataArray | xr.Variable | None) -> "Frame":
        """This frame without the cells where `mask` is false or missing."""
        if mask is None:
            return self
        if isinstance(mask, xr.DataArray):
            names = {str(d): self.counterpart(str(d), _frame_of(mask)) or str(d) for d in mask.dims}
            aligned = self.align(mask, "The mask", [n for n in names.values() if n in self.sizes])
            mask = aligned.variable.fillna(0).astype(bool)
        if not isinstance(mask, xr.Variable) or not set(mask.dims) <= self.sizes.keys():
            raise DataError(f"A mask is a DataArray along some of the dimensions {self.dims}.")
        return replace(self, mask=simplest(mask if self.mask is None else mask & self.mask))

    def align(self, array: xr.DataArray, owner: str, dims: Sequence[str]) -> xr.DataArray:
        """`array` with our names and labels along `dims`. Its other dimensions stay."""
        attrs = {dim: self.coords[dim].attrs if dim in self.coords else {} for dim in dims}
        array = with_dimensions(array, attrs, squeeze=False)
        for dim in dims:
            if dim not in array.dims:
                raise DataError(f"{owner} has dimensions {array.dims}, and needs {dim!r}.")
            if dim in array.coords and dim in self.coords:
                labels = self.coords[dim]
                if not array[dim].variable.equals(labels):
                    found = match_labels(dim, labels.to_index(), labels.attrs, array[dim], owner)
                    if (found < 0).any():
                        lacking = listing(labels.to_numpy()[found < 0], 3)
                        raise DataError(f"{owner} has no value at {dim} = {lacking}.")
                    array = array.isel({dim: found}).assign_coords({dim: labels})
            elif array.sizes[dim] != self.sizes[dim]:
                raise DataError(
                    f"{owner} has {array.sizes[dim]} entries along {dim!r}, not {self.sizes[dim]}."
                )
        return array


def simplest(mask: xr.Variable) -> xr.Variable | None:
    """`mask` without the dimensions along which it is the same. None if it is true all over."""
    if mask.to_numpy().all():
        return None
    for dim in mask.dims:
        if bool((mask == (first := mask.isel({dim: 0}))).all()):
            mask = first
    return mask


def has_gaps(values: np.ndarray[Any, Any]) -> bool:
    return values.dtype.kind == "f" and bool(np.isnan(values.max(initial=0)))


def source_frame(source: Labelled, mask: xr.DataArray | None) -> Frame:
    """The frame of an operator's input. A DataArray's gaps are part of its mask."""
    frame = _frame_of(source)
    if isinstance(source, xr.DataArray) and has_gaps(source.to_numpy()):
        present = source.variable.notnull()
        # An array with nothing in it is only a template.
        frame = frame.masked(present) if present.to_numpy().any() else frame
    return frame.masked(mask)


def _frame_of(source: Labelled) -> Frame:
    if isinstance(source, Frame):
        return source
    if isinstance(source, Grid):
        coords = {name: axis.variable for name, axis in source.coords.items()}
        return Frame(dict(source.sizes), coords | source.labels, source.periodic)
    if isinstance(source, pd.DataFrame):
        columns = {str(name): ("point", source[name].to_numpy()) for name in source}
        source = xr.Dataset(coords=columns)
    elif not isinstance(source, xr.DataArray | xr.Dataset):
        try:
            source = xr.Dataset(coords=dict(source))
        except (TypeError, ValueError) as error:
            raise DataError(
                "Expected a DataArray, a Dataset, a Grid, or a mapping from names to coordinates: "
                f"{error}"
            ) from None
    coords = {str(name): label.variable.to_base_variable() for name, label in source.coords.items()}
    if isinstance(source, xr.DataArray):
        names = (source.name, source.attrs.get("standard_name"))
        is_wind = any(_WIND.fullmatch(str(name)) for name in names)
        return Frame({str(d): n for d, n in source.sizes.items()}, coords, is_wind=is_wind)
    # In a Dataset that was opened plainly, bounds, positions and mappings are data variables.
    bounds = {str(label.attrs.get("bounds")) for label in coords.values()} & source.variables.keys()
    for name, array in source.data_vars.items():
        placed = role_of(name, array.attrs) in ("latitude", "longitude")
        if name in bounds or placed or "grid_mapping_name" in array.attrs:
            coords[str(name)] = array.variable
    fields = [array.dims for name, array in source.data_vars.items() if name not in coords]
    edges = {coords[str(name)].dims[-1] for name in bounds}
    dims = max(fields, key=len, default=[dim for dim in source.sizes if dim not in edges])
    return Frame({str(dim): source.sizes[dim] for dim in dims}, coords)
