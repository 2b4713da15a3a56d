"""The diagnostics of a result of `mizzle.assimilation.assimilate`."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import FigureBase

from mizzle.plots import layout

# For each series: its label, colour and line.
_ERRORS = {
    "forecast_rmse": ("forecast RMSE", "tab:orange", "-"),
    "forecast_spread": ("forecast spread", "tab:red", "--"),
    "analysis_rmse": ("analysis RMSE", "tab:blue", "-"),
    "analysis_spread": ("analysis spread", "navy", "--"),
    "analysis_crps": ("analysis CRPS", "tab:green", "-"),
}
_INNOVATIONS = {
    "innovation_rms": ("RMS of observed - forecast", "tab:orange", "-"),
    "expected_rms": ("what the filter expected", "tab:red", "--"),
    "residual_rms": ("RMS of observed - analysis", "tab:blue", "-"),
    "innovation_mean": ("mean of observed - forecast", "0.5", "-"),
    "withheld_forecast_rms": ("RMS of withheld - forecast", "tab:purple", "-"),
    "withheld_analysis_rms": ("RMS of withheld - analysis", "tab:green", "-"),
}
_MOST_BARS, _MOST_TIMES = 50, 150


def filter_errors(result: xr.DataTree, figure: FigureBase | None = None) -> FigureBase:
    """Each field's spread in time; in a twin experiment, with its RMSE and CRPS.

    Past 150 cycles, each point stands for several. Cycles in which the filter diverged are shaded.
    """
    return _series(result, "diagnostics", "variable", _ERRORS, figure)


def innovations(result: xr.DataTree, figure: FigureBase | None = None) -> FigureBase:
    """How far each set of observations lay from the forecast and the analysis, in time."""
    return _series(result, "observations", "source", _INNOVATIONS, figure)


def rank_histogram(result: xr.DataTree, figure: FigureBase | None = None) -> FigureBase:
    """The ranks among the forecast's members of the truth, or else of the observations.

    Flat bars mean a reliable ensemble, and a U means too little spread.
    """
    is_twin = "rank_histogram" in _group(result, "diagnostics")
    counts = _group(result, "diagnostics" if is_twin else "observations")["rank_histogram"]
    figure, all_axes = layout.panels(len(counts), figure, (3.4, 2.4), columns=3)
    for axes, own in zip(all_axes, counts, strict=True):
        groups = np.array_split(own.to_numpy(), min(own.size, _MOST_BARS))
        edges = np.cumsum([0, *map(len, groups)]) - 0.5
        shares = np.array([group.mean() for group in groups]) / max(own.to_numpy().mean(), 1e-300)
        axes.stairs(shares, edges, fill=True, color="tab:blue")
        axes.axhline(1.0, color="0.3", linestyle=":")
        axes.set_title(layout.plain(own[counts.dims[0]].item()), fontsize="medium")
        axes.set_xlabel(f"rank of the {'truth' if is_twin else 'observation'}")
        axes.set_ylabel("relative frequency")
        axes.locator_params(axis="x", integer=True, nbins=6)
    return figure


def _series(
    result: xr.DataTree,
    name: str,
    dim: str,
    styles: dict[str, tuple[str, str, str]],
    figure: FigureBase | None,
) -> FigureBase:
    table, diverged = _group(result, name), _group(result, "diagnostics")["diverged"]
    figure, all_axes = layout.panels(
        table.sizes[dim], figure, (4.8, 2.4) if table.sizes[dim] > 1 else (6.4, 2.6), columns=2
    )
    # Thousands of noisy lines would hide one another.
    blocks = np.arange(diverged.size) // -(-diverged.size // _MOST_TIMES)
    for index, axes in enumerate(all_axes):
        own, times = table.isel({dim: index}), layout.along(axes.xaxis, table["time"], "time")
        starts = times[np.unique(blocks, return_index=True)[1]]
        for key in filter(own.__contains__, styles):
            power = 2 if key.endswith(("rms", "rmse", "spread")) else 1
            values = (own[key].to_series() ** power).groupby(blocks).mean().to_numpy() ** (
                1 / power
            )
            if (known := ~np.isnan(values)).any():
                label, colour, line = styles[key]
                style = "." * bool(known.sum() < 30) + line
                axes.plot(starts[known], values[known], style, color=colour, lw=1.2, label=label)
        if diverged.any():
            shade: dict[str, Any] = {"color": "tab:red", "alpha": 0.12, "lw": 0}
            shade |= {"transform": axes.get_xaxis_transform(), "label": "diverged"}
            axes.fill_between(times, 0, 1, where=diverged.to_numpy().tolist(), **shade)
        axes.ticklabel_format(axis="y", scilimits=(-3, 5))
        axes.axhline(0.0, color="0.3", lw=0.5)
        axes.set_ylabel(layout.with_units(own[dim].item(), own[f"{dim}_units"].item()))
    layout.shared_legend(figure, all_axes, columns=3 if styles is _ERRORS else 2)
    return figure


def _group(result: xr.DataTree, name: str) -> xr.Dataset:
    group = layout.group(result, name, "assimilate")
    if "time" in group.dims:
        return group
    # An offline analysis has one time, and no axis for it.
    lone = [key for key, array in group.items() if "rank" not in array.dims]
    return group[lone].expand_dims("time").merge(group.drop_vars([*lone, "time"]))
