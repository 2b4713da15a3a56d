"""From a list of labelled rows to arrays, with a dimension for each label."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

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
    keys = list(keys) or _find_keys(contents, [n for n in labels if n not in ignored], spare)
    if not keys:
        return
    contents.coordinates |= set(keys)
    unlabelled = columns_of(contents, keys).isna().any(axis=1).to_numpy()
    drop_rows(contents, dim, unlabelled, f"with no {' or '.join(keys)}", report)
    for key in keys if len(keys) > 1 else ():
        _merge_spellings(contents, key, keys, report)
    frame = columns_of(contents, keys)
    if (repeated := frame.duplicated()).any():
        columns = [name for name, variable in contents.variables.items() if variable.dims == (dim,)]
        is_dated = any(is_timing(key, contents.variables[key].attrs) for key in keys)
        if not is_dated or not repeated.equals(columns_of(contents, columns).duplicated()):
            example = ", ".join(f"{k} = {v}" for k, v in frame.iloc[repeated.argmax()].items())
            if is_dated and not contents.with_role("latitude"):
                report.note(
                    f"{contents.path} has more than one row for {example}, so its rows stay a list "
                    f"along {dim!r}. State the columns that tell them apart in `coordinates`."
                )
            return
        drop_rows(contents, dim, repeated.to_numpy(), "that repeat another exactly", report)
        frame = frame[~repeated]
    axes: dict[str, Any] = {key: pd.factorize(frame[key], sort=True) for key in keys}
    spatial = [key for key in keys if contents.role(key) in ("latitude", "longitude", "x", "y")]
    if len(spatial) == 2:
        places = pd.factorize(axes[spatial[0]][0] * len(frame) + axes[spatial[1]][0], sort=True)
        if len(places[1]) <= 0.5 * math.prod(len(axes[key][1]) for key in spatial):
            axes = {key: axis for key, axis in axes.items() if key not in spatial}
            axes[STATION] = places
    size = math.prod(len(values) for _, values in axes.values())
    sparse = len(frame) < LEAST_FILLED * size and size > SMALL_ARRAY
    # Reports that never share a place come from moving platforms.
    unshared = [key for key, (_, labels) in axes.items() if len(labels) == len(frame) > 2]
    moving = len(axes) > 1 and (len(unshared) > 1 or STATION in set(unshared) - set(keys))
    if not sparse and not moving:
        _scatter(
            contents, dim, {key: (codes, len(values)) for key, (codes, values) in axes.items()}
        )


def _merge_spellings(contents: Contents, key: str, keys: Sequence[str], report: Report) -> None:
    """Take "Oslo" and "OSLO." as one label, unless they have rows in common."""
    variable = contents.variables[key]
    if variable.dtype.kind != "U":
        return
    usual: dict[str, str] = {}
    spellings = {
        label: usual.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        for label in pd.Series(variable.data).value_counts().index
    }
    if len(usual) == len(spellings):
        return
    frame = columns_of(contents, keys)
    frame[key] = frame[key].map(spellings)
    if not frame.duplicated().any():
        contents.variables[key] = new_variable(
            variable.dims, frame[key].to_numpy(str), variable.attrs
        )
        for label, meant in spellings.items():
            if label != meant:
                report.note(f"The {key} {label!r} is taken to be {meant!r}.")


def _find_keys(contents: Contents, labels: list[str], spare: Sequence[str]) -> list[str]:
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
    frame = columns_of(contents, [name for group in groups for name in group])

    def distinct(names: list[str]) -> int:
        return len(frame[names].drop_duplicates()) if names else 0

    keys: list[list[str]] = []
    for group in groups:
        flat = [name for key in keys for name in key]
        if distinct(flat) < len(frame) and distinct(flat + group) > distinct(flat):
            keys.append(group)
    for group in keys[len(times[:1]) :]:
        rest = [name for key in keys if key is not group for name in key]
        if distinct(rest) == len(frame):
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
            back = result[where] if keys else result
            if (
                len(keys) == len(axes)
                or ((back == values) | (pd.isna(back) & pd.isna(values))).all()
            ):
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


def columns_of(contents: Contents, names: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame({name: contents.variables[name].data for name in names})


def drop_rows(contents: Contents, dim: str, unwanted: Any, reason: str, report: Report) -> None:
    if unwanted.all():
        raise DataError(f"{contents.path} has only reports {reason}. Check its coordinates' units.")
    if unwanted.any():
        report.dropped[reason] += int(unwanted.sum())
        contents.take(dim, ~unwanted)
