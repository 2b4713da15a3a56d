"""Reports on fields in time: a simulation, a nowcast, or any other data."""

import numpy as np
import pandas as pd
import xarray as xr

from mizzle.cli.report.contents import MOST_ROWS, Report
from mizzle.plots import layout

# How many values the table of ranges reads, over all its rows.
_MOST_VALUES = 8_000_000


def of_simulation(run: xr.Dataset) -> Report:
    basis = "That is a check of the numerics alone. Nothing here was compared with observations."
    report = Report(str(run.attrs.get("title", "A run")), "No run blew up", basis)
    if "failed" in run or "failure" in run.coords:
        failed = run["failed"] if "failed" in run else run["failure"] != ""
        if count := int(failed.sum()):
            report.cautions.append(
                f"{count:,} of {failed.size:,} runs failed, and are NaN. Averages of the rest "
                "leave out the conditions in which the model fails."
            )
    _describe(report, run.drop_vars("failed", errors="ignore"))
    scalars = {name: c for name, c in run.coords.variables.items() if not c.ndim}
    rows = {name: (c.to_numpy()[()], c.attrs.get("units", "")) for name, c in scalars.items()}
    report.table("Parameters", pd.DataFrame(rows.values(), list(rows), ["value", "units"]))
    return report


def of_nowcast(nowcast: xr.Dataset) -> Report:
    report = Report(
        f"A nowcast with {nowcast.sizes.get('member', 1):,} members",
        None,
        "It has not been compared with what then happened. What blows in from beyond the images "
        "is unknown, and missing.",
    )
    if not nowcast.attrs["evolve"]:
        report.cautions.append(
            "The pattern was only carried, and did not evolve, so the spread is far too small for "
            "rain."
        )
    _describe(report, nowcast)
    return report


def of_data(tree: xr.DataTree) -> Report:
    basis = "The file is no fit, sweep, run, emulator, assimilation or nowcast, and has no checks."
    report = Report("Data", None, basis)
    _describe(report, next((n for n in tree.subtree if n.data_vars), tree).to_dataset())
    return report


def _describe(report: Report, data: xr.Dataset) -> None:
    names = [name for name, v in data.data_vars.variables.items() if v.dtype.kind in "fiub"]
    rows, most = {}, _MOST_VALUES // max(1, min(len(names), MOST_ROWS))
    for name in names[:MOST_ROWS]:
        array = data[name]
        values = _part(array, most).to_numpy()
        known = values[np.isfinite(values)]
        ends = (known.min(), known.mean(dtype=float), known.max()) if known.size else [np.nan] * 3
        rows[name] = {
            **dict(zip(("min", "mean", "max"), map(float, ends), strict=True)),
            "units": str(array.attrs.get("units", "")),
            "missing": f"{1 - known.size / max(values.size, 1):.1%}",
            "sizes": ", ".join(f"{dim} {size:,}" for dim, size in array.sizes.items()),
        }
    is_thinned = any(data[name].size > most for name in rows)
    caption = "Those of a large array are from evenly spaced parts of it." * is_thinned
    report.table("Ranges", pd.DataFrame.from_dict(rows, "index"), caption, len(names))
    report.arrays("Fields", data)


def _part(array: xr.DataArray, most: int) -> xr.DataArray:
    """Thinned along its first axes, since whole rows are quickest to read."""
    for dim in map(str, array.dims):
        if array.size > most:
            array = layout.thinned(array, [dim], most * array.sizes[dim] // array.size)
    return array
