"""A variable that stays in its file, and is cleaned a piece at a time as it is read."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from mizzle.errors import DataError
from mizzle.io.contents import Contents
from mizzle.io.decoding.flags import apply_flags
from mizzle.io.decoding.masking import Verdict, decoded_dtype
from mizzle.io.decoding.variables import Decoder
from mizzle.io.formats import reading
from mizzle.io.lazy import Entries, deferred
from mizzle.io.options import Options
from mizzle.io.report import Report

BLOCK_VALUES = 2**21
SAMPLED_FROM_A_BLOCK = 1000


@dataclass(frozen=True)
class OnDisk:
    """`name` and its `flags`, with the `dims` and `attrs` of each, from the file's `starts`."""

    path: Path
    group: str
    name: str
    flags: dict[str, list[str] | None]
    dims: Mapping[str, tuple[str, ...]]
    attrs: Mapping[str, dict[str, Any]]
    starts: Sequence[int]
    options: Options
    stamp: tuple[int, int] = (0, 0)
    verdict: Verdict = field(default_factory=Verdict)

    def surveyed(self, group: Any, shape: Sequence[int], report: Report) -> xr.Variable:
        """The lazy variable. One pass over the open `group` counts what is masked.

        What depends on all the values, such as which are undeclared codes, is settled on a sample
        that has the extremes of each block. A piece is then cleaned as the whole would be.
        """
        samples, own = [], Report()
        for block in _blocks(shape):
            stored = self._stored(group, block)
            raw, verdict = stored[self.name].ravel().copy(), Verdict()
            values = self._clean(stored, own, verdict).ravel()
            ends = [np.nanargmin(values), np.nanargmax(values)] if (values == values).any() else []
            codes = np.array(verdict.sentinels or ()).astype(raw.dtype)
            samples += [raw[:: max(len(raw) // SAMPLED_FROM_A_BLOCK, 1)].copy(), raw[ends], codes]
        report.masked[self.name] += own.masked[self.name]
        settled, attrs, sample = Verdict(), self.attrs[self.name], np.concatenate(samples)
        decoded = Decoder(self.path, self.options, whole := Report()).decode(
            self.name,
            ("sample",),
            sample,
            attrs,
            is_data=self.name not in self.flags,
            verdict=settled,
        )
        report.notes |= whole.notes | {note: None for note in own.notes if "flag" in note}
        fixed = replace(self, path=self.path.resolve(), stamp=_stamp(self.path), verdict=settled)
        dtype = decoded_dtype(sample.dtype, attrs)
        return deferred(self.dims[self.name], shape, dtype, decoded.attrs, fixed.read)

    def read(self, entries: Entries) -> NDArray[Any]:
        import netCDF4

        lows = [int(own.min()) for own in entries]
        spans = [int(own.max()) + 1 - low for own, low in zip(entries, lows, strict=True)]
        result = None
        with reading(self.path) as file, netCDF4.Dataset(file) as root:
            if _stamp(file) != self.stamp:
                raise DataError(f"{file} has changed since it was opened. Open it again.")
            root.set_auto_maskandscale(False)
            root.set_auto_chartostring(False)
            group = root[self.group] if self.group else root
            for block in _blocks(spans):
                block = [
                    slice(low + s.start, low + s.stop) for low, s in zip(lows, block, strict=True)
                ]
                outer = [
                    np.flatnonzero((own >= s.start) & (own < s.stop))
                    for own, s in zip(entries, block, strict=True)
                ]
                if not all(map(len, outer)):
                    continue
                values = self._clean(self._stored(group, block), Report(), self.verdict)
                if result is None:
                    dtype = decoded_dtype(group[self.name].dtype, self.attrs[self.name])
                    result = np.empty([len(own) for own in entries], dtype)
                for axis, (own, at, span) in enumerate(zip(entries, outer, block, strict=True)):
                    if not np.array_equal(own[at], np.arange(span.start, span.stop)):
                        values = values.take(own[at] - span.start, axis)
                result[_as_index(outer)] = values
        assert result is not None
        return result

    def _stored(self, group: Any, block: Sequence[slice]) -> dict[str, NDArray[Any]]:
        pairs = zip(self.dims[self.name], self.starts, block, strict=True)
        where = {dim: slice(start + own.start, start + own.stop) for dim, start, own in pairs}
        return {
            name: np.asarray(group[name][tuple(where[dim] for dim in dims)])
            for name, dims in self.dims.items()
        }

    def _clean(self, stored: dict[str, NDArray[Any]], report: Report, verdict: Verdict) -> Any:
        decoder = Decoder(self.path, self.options, report)
        variables = {
            name: decoder.decode(
                name,
                self.dims[name],
                values.astype(str) if values.dtype.kind == "S" else values,
                self.attrs[name],
                is_data=name not in self.flags,
                verdict=verdict if name == self.name else None,
            )
            for name, values in stored.items()
        }
        contents = Contents(self.path, variables, set(), self.attrs[""])
        apply_flags(contents, self.flags, self.options, report)
        return contents.variables[self.name].data


def _blocks(shape: Sequence[int]) -> Iterator[Sequence[slice]]:
    """Slices that cover `shape` in C order, each with at most BLOCK_VALUES."""
    steps = [max(BLOCK_VALUES // math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))]
    return itertools.product(
        *(
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(shape, steps, strict=True)
        )
    )


def _as_index(entries: Entries) -> tuple[Any, ...]:
    """Slices where they will do, since those copy several times faster."""
    if all(own[-1] - own[0] + 1 == len(own) for own in entries):
        return tuple(slice(own[0], own[-1] + 1) for own in entries)
    return np.ix_(*entries)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, int(status.st_mtime)
