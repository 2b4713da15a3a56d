"""Reports on fields in time: a simulation, a nowcast, an assimilation, or any other data."""

import json

import numpy as np
import pandas as pd
import xarray as xr

from mizzle import plots
from mizzle.cli.report.contents import MOST_ROWS, Report, first_of
from mizzle.plots import layout

# How many values the table of ranges reads, over all its rows.
_MOST_VALUES = 20_000_000
# An honest filter's innovations have a mean square of 1, in units of their expected variance.
_CHI_SQUARE = (0.5, 2.0)
_MOST_SERIES = 6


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


def of_assimilation(result: xr.DataTree) -> Report:
    from mizzle.assimilation.results import summary

    cycles, is_twin = result["diagnostics"]["time"].size, "truth" in result.children
    settings = json.loads(result.attrs.get("run_file", "{}")).get("assimilation", {})
    skip = settings.get("skip", 0) * (settings.get("skip", 0) < cycles)
    basis = "It is judged by whether the observations lay as near its forecasts as it expected"
    report = Report(
        f"{result.attrs.get('title', 'Assimilation')}, by {result.attrs.get('method')}",
        "The filter did not diverge",
        basis + (", and by its distance from the known truth." if is_twin else "."),
    )
    table = summary(result, skip)
    (low, high), dims = _CHI_SQUARE, ("variable", "source")
    for name, ratio in table.reindex(["chi_square"]).iloc[0].dropna().items():
        if not low <= ratio <= high:
            report.cautions.append(
                f"The innovations of {name} have {ratio:.2g} times the variance expected, so the "
                f"spread or the stated error is too {'small' if ratio > 1 else 'large'}."
            )
    groups = {name: result[name].to_dataset() for name in ("diagnostics", "observations")}
    units = pd.concat(
        [groups[name][f"{dim}_units"].to_series() for name, dim in zip(groups, dims, strict=True)]
    )
    table = table.rename(columns={n: f"{n} ({u})" for n, u in units.items() if u not in ("", "1")})
    caption = f"Counts and means over {cycles - skip:,} cycles"
    report.table("Scores", table, caption + f", after the first {skip:,}" * bool(skip) + ".")

    count = max(groups["diagnostics"].sizes["variable"], groups["observations"].sizes["source"])
    first = dict.fromkeys(dims, slice(_MOST_SERIES))
    few = xr.DataTree.from_dict(
        {name: group.isel(first, missing_dims="ignore").load() for name, group in groups.items()}
    )
    for title, plot, caption in (
        ("Error and spread", plots.filter_errors, "The spread should match any error shown."),
        ("Innovations", plots.innovations, "They should be as large as expected, with no bias."),
        ("Ranks", plots.rank_histogram, "Flat is reliable, and a U means too little spread."),
    ):
        report.picture(title, plot(few), caption + first_of(count, _MOST_SERIES, "fields"))
    if "analysis" in result.children:
        report.arrays("Analysis", result["analysis"].to_dataset())
    return report


def _describe(report: Report, data: xr.Dataset) -> None:
    names = [name for name, v in data.data_vars.variables.items() if v.dtype.kind in "fiub"]
    rows, most = {}, _MOST_VALUES // max(1, min(len(names), MOST_ROWS))
    for name in names[:MOST_ROWS]:
        array = data[name]
        values = np.ma.masked_invalid(np.asarray(_part(array, most), float).ravel())
        known = values.compressed() if values.count() else np.array([np.nan])
        rows[name] = {
            "min": known.min(),
            "mean": known.mean(),
            "max": known.max(),
            "units": str(array.attrs.get("units", "")),
            "missing": f"{1 - values.count() / max(values.size, 1):.1%}",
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
