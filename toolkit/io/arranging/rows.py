"""From a list of labelled rows to arrays, with a dimension for each label."""

import itertools
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mizzle.errors import DataError
from mizzle.io.contents import Contents, new_variable
from mizzle.io.report import Report
from mizzle.io.roles import STATION_NAME, is_timing
from mizzle.io.times import holds_dates

STATION = "station"
# Rows become an array only if it is small, or at least this part of it is filled.
LEAST_FILLED = 0.05
SMALL_ARRAY = 10_000

_REMARK = re.compile(r"remark|comment|note|flag|source|status", re.IGNORECASE)


class Rows:
    """The columns of `contents` as whole numbers, which are far quicker to compare than labels."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self._known: dict[str, tuple[object, Any]] = {}

    def coded(self, name: str) -> tuple[NDArray[np.intp], "pd.Index[Any]"]:
        """Each row's place among the column's sorted labels, or -1; and those labels."""
        variable = self.contents.variables[name]
        if name not in self._known or self._known[name][0] is not variable:
            values = variable.data
            # Labels mostly come in runs, of which only the first need be looked up.
            starts = np.flatnonzero(np.append(True, values[1:] != values[:-1])[: len(values)])
            codes, labels = pd.factorize(values[starts], sort=True)
            codes = np.repeat(codes, np.diff(starts, append=len(values)))
            self._known[name] = variable, (codes, pd.Index(labels))
        found: tuple[NDArray[np.intp], pd.Index[Any]] = self._known[name][1]
        return found

    def combined(self, names: Sequence[str]) -> tuple[NDArray[np.intp], int]:
        """A number for each row that rises with its labels in `names`; and a bound on those."""
        numbers, bound = np.zeros(1, np.intp), 1
        for codes, labels in map(self.coded, names):
            numbers, bound = numbers * (len(labels) + 1) + codes + 1, bound * (len(labels) + 1)
            if bound > 8 * len(numbers):
                numbers, distinct = pd.factorize(numbers, sort=True)
                bound = len(distinct)
        return numbers, bound

    def distinct(self, names: Sequence[str]) -> int:
        numbers, bound = self.combined(names)
        seen = np.zeros(bound, bool)
        seen[numbers] = True
        return int(np.count_nonzero(seen))

    def repeats(self, names: Sequence[str], keep: Literal["first", "last"] = "first") -> Any:
        return pd.Index(self.combined(names)[0]).duplicated(keep)


def arrange(
    contents: Contents,
    dim: str,
    keys: Sequence[str],
    spare: Sequence[str],
    report: Report,
    ignored: Sequence[str] = (),
) -> None:
    """Replace `dim` with a dimension for each of `keys`, or for the labels that tell rows apart.

    `spare` are data that may turn out to be labels. Rows that fill no array keep `dim`.
    """
    labels = [
        n for n, v in contents.variables.items() if v.dims == (dim,) and n in contents.coordinates
    ]
    rows, count = Rows(contents), contents.sizes[dim]
    keys = list(keys) or _find_keys(rows, count, [n for n in labels if n not in ignored], spare)
    if not keys:
        return
    contents.coordinates |= set(keys)
    unlabelled = np.any([rows.coded(key)[0] < 0 for key in keys], axis=0)
    drop_rows(contents, dim, unlabelled, f"with no {' or '.join(keys)}", report)
    for key in keys if len(keys) > 1 else ():
        _merge_spellings(rows, key, keys, report)
    if rows.distinct(keys) < contents.sizes[dim]:
        columns = [name for name, variable in contents.variables.items() if variable.dims == (dim,)]
        is_dated = any(is_timing(key, contents.variables[key].attrs) for key in keys)
        repeated = rows.repeats(keys)
        if not is_dated or rows.distinct(keys) < rows.distinct(columns):
            first = repeated.argmax()
            example = ", ".join(f"{k} = {rows.coded(k)[1][rows.coded(k)[0][first]]}" for k in keys)
            if is_dated and not contents.with_role("latitude"):
                report.note(
                    f"{contents.path} has more than one row for {example}, so its rows stay a list "
                    f"along {dim!r}. State the columns that tell them apart in `coordinates`."
                )
            return
        drop_rows(contents, dim, repeated, "that repeat another exactly", report)
    axes: dict[str, Any] = {key: rows.coded(key) for key in keys}
    count = contents.sizes[dim]
    spatial = [key for key in keys if contents.role(key) in ("latitude", "longitude", "x", "y")]
    points = math.prod(len(axes[key][1]) for key in spatial)
    if len(spatial) == 2 and rows.distinct(spatial) <= points / 2:
        axes = {key: axis for key, axis in axes.items() if key not in spatial}
        axes[STATION] = pd.factorize(rows.combined(spatial)[0], sort=True)
    size = math.prod(len(values) for _, values in axes.values())
    sparse = count < LEAST_FILLED * size and size > SMALL_ARRAY
    # Reports that never share a place come from moving platforms.
    unshared = [key for key, (_, labels) in axes.items() if len(labels) == count > 2]
    moving = len(axes) > 1 and (len(unshared) > 1 or STATION in set(unshared) - set(keys))
    if not sparse and not moving:
        _scatter(
            contents, dim, {key: (codes, len(values)) for key, (codes, values) in axes.items()}
        )


def _merge_spellings(rows: Rows, key: str, keys: Sequence[str], report: Report) -> None:
    """Take "Oslo" and "OSLO." as one label, unless they have rows in common."""
    variable, (codes, labels) = rows.contents.variables[key], rows.coded(key)
    if variable.dtype.kind != "U":
        return
    usual: dict[str, str] = {}
    # The commonest spelling wins, and then the plainest.
    order = np.lexsort(np.array([[len(label.encode()) for label in labels], -np.bincount(codes)]))
    spellings = {
        label: usual.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        for label in labels[order]
    }
    if len(usual) == len(spellings):
        return
    merged = np.array([spellings[label] for label in labels])[codes]
    rows.contents.variables[key] = new_variable(variable.dims, merged, variable.attrs)
    if rows.distinct(keys) < len(codes):
        rows.contents.variables[key] = variable
        return
    for label, meant in spellings.items():
        if label != meant:
            report.note(f"The {key} {label!r} is taken to be {meant!r}.")


def _find_keys(rows: Rows, count: int, labels: list[str], spare: Sequence[str]) -> list[str]:
    contents = rows.contents
    times = [name for name in labels if is_timing(name, contents.variables[name].attrs)]
    times.sort(key=lambda name: not holds_dates(contents.variables[name]))
    places = [name for name in labels if contents.role(name) in ("latitude", "longitude")]
    others = [name for name in labels if name not in (*times, *places) and not _REMARK.search(name)]
    others.sort(key=lambda name: not STATION_NAME.fullmatch(name))
    # Columns x, y and z are a state, unless they are needed to tell the rows of one time apart.
    spare = spare if len(spare) < len(contents.data) and (times or places or others) else ()
    groups = [[name] for name in (*times[:1], *others)] + [places]
    groups += [[name] for name in spare if contents.role(name) not in ("x", "y")]
    groups += [[name for name in spare if contents.role(name) in ("x", "y")]]
    keys: list[list[str]] = []
    apart = 0
    for group in filter(None, groups):
        if apart < count and (more := rows.distinct([*itertools.chain(*keys), *group])) > apart:
            keys, apart = [*keys, group], more
    for group in keys[len(times[:1]) :]:
        rest = [name for key in keys if key is not group for name in key]
        if rest and rows.distinct(rest) == count:
            keys.remove(group)
    return [name for key in keys for name in key]


def _scatter(contents: Contents, dim: str, axes: dict[str, tuple[NDArray[np.intp], int]]) -> None:
    for name, variable in contents.variables.items():
        if dim not in variable.dims:
            continue
        values = np.moveaxis(variable.data, variable.dims.index(dim), 0)
        rest = [other for other in variable.dims if other != dim]
        # A label that follows one key, as a station's height does, lies along that key alone.
        options = (
            [[name]]
            if name in axes
            else [[], *([key] for key in axes)] * (name in contents.coordinates)
        )
        for keys in (*options, list(axes)):
            where = tuple(axes[key][0] for key in keys)
            shape = [axes[key][1] for key in keys]
            result = blank((*shape, *values.shape[1:]), values, gaps=math.prod(shape) > len(values))
            result[where or ...] = values if keys else values[0]
            if len(keys) == len(axes) or name in axes:
                break
            back = result[where] if keys else result
            if ((back == values) | (pd.isna(back) & pd.isna(values))).all():
                break
        contents.variables[name] = new_variable([*keys, *rest], result, variable.attrs)


def blank(shape: Sequence[int], like: NDArray[Any], *, gaps: bool) -> NDArray[Any]:
    """An array for values `like` these. With `gaps` it starts as missing."""
    if not gaps:
        return np.empty(shape, like.dtype)
    if like.dtype.kind in "iub":
        return np.full(shape, np.nan)
    return np.full(
        shape, {"U": "", "M": "NaT", "m": "NaT"}.get(like.dtype.kind, np.nan), like.dtype
    )


def drop_rows(contents: Contents, dim: str, unwanted: Any, reason: str, report: Report) -> None:
    if unwanted.all():
        raise DataError(f"{contents.path} has only reports {reason}. Check its coordinates' units.")
    if unwanted.any():
        report.dropped[reason] += int(unwanted.sum())
        contents.take(dim, ~unwanted)
