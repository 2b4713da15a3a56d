"""The report on an assimilation."""

import json

import pandas as pd
import xarray as xr

from mizzle import plots
from mizzle.assimilation.summaries import summary
from mizzle.cli.report.contents import MOST_COLUMNS, Report, first_of
from mizzle.errors import listing

# An honest filter's innovations have a mean square of 1, in units of their expected variance.
_CHI_SQUARE = (0.5, 2.0)
# And in a twin experiment, its error is about its spread.
_MOST_ERROR = 2.0
_MOST_SERIES = 6


def of_assimilation(result: xr.DataTree) -> Report:
    cycles, is_twin = result["diagnostics"]["time"].size, "truth" in result.children
    settings = json.loads(result.attrs.get("run_file", "{}")).get("assimilation", {})
    skip = settings.get("skip", 0) * (settings.get("skip", 0) < cycles)
    basis = "It is judged by whether the observations lay as near its forecasts as it expected"
    report = Report(
        f"{result.attrs.get('title', 'Assimilation')}, by {result.attrs.get('method')}",
        "The filter did not diverge",
        basis + (", and by its distance from the known truth." if is_twin else "."),
    )
    scores = summary(result, skip)
    report.cautions += _cautions(scores)

    fields, sources = (result[name].to_dataset() for name in ("diagnostics", "observations"))
    is_of_fields = scores.index.isin(list(fields))
    caption = f"Counts and means over {cycles - skip:,} cycles"
    caption += f", after the first {skip:,}" * bool(skip) + "."
    report.table("Fields", _described(scores[is_of_fields], fields, "variable"), caption)
    report.table("Observations", _described(scores[~is_of_fields], sources, "source"), caption)

    first = {"variable": slice(_MOST_SERIES), "source": slice(_MOST_SERIES)}
    few = xr.DataTree.from_dict(
        {
            name: group.isel(first, missing_dims="ignore").load()
            for name, group in (("diagnostics", fields), ("observations", sources))
        }
    )
    of_fields = first_of(fields.sizes["variable"], _MOST_SERIES, "fields")
    of_sources = first_of(sources.sizes["source"], _MOST_SERIES, "sets of observations")
    caption = "The spread should match any error shown."
    report.picture("Error and spread", plots.filter_errors(few), caption + of_fields)
    caption = "They should be as large as expected, with no bias."
    report.picture("Innovations", plots.innovations(few), caption + of_sources)
    caption = "Flat is reliable. A U means too little spread, and a dome too much."
    report.picture(
        "Ranks", plots.rank_histogram(few), caption + (of_fields if is_twin else of_sources)
    )
    if "analysis" in result.children:
        report.arrays("Analysis", result["analysis"].to_dataset())
    return report


def _cautions(scores: pd.DataFrame) -> list[str]:
    rows = scores.reindex(["chi_square", "analysis_rmse", "analysis_spread"]).T
    found = [
        f"The innovations of {name} have {ratio:.2g} times the variance expected, so the spread or "
        f"the stated error is too {'small' if ratio > 1 else 'large'}."
        for name, ratio in rows["chi_square"].dropna().items()
        if not _CHI_SQUARE[0] <= ratio <= _CHI_SQUARE[1]
    ]
    ratios = rows["analysis_rmse"] / rows["analysis_spread"].where(rows["analysis_spread"] > 0)
    if len(large := ratios[ratios > _MOST_ERROR]):
        names = listing((f"{name} ({ratio:.1f})" for name, ratio in large.items()), 8)
        found.append(
            f"The analysis is surer than it should be: its error is over {_MOST_ERROR:g} times its "
            f"spread for {names}."
        )
    return found


def _described(scores: pd.DataFrame, group: xr.Dataset, dim: str) -> pd.DataFrame:
    """With each column's units, and each row's meaning."""
    units = group[f"{dim}_units"].to_series()
    table = scores.dropna(axis=1, how="all").rename(
        columns={name: f"{name} ({own})" for name, own in units.items() if own not in ("", "1")}
    )
    meanings = [group[n].attrs.get("long_name", "") if n in group else "" for n in table.index]
    table.insert(min(table.shape[1], MOST_COLUMNS - 1), "meaning", meanings, True)
    return table
