"""The diagnostics of a result of `mizzle.assimilation.assimilate`."""

from collections.abc import Iterator

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase

from mizzle.errors import DataError
from mizzle.io.times import elapsed_seconds

_ERRORS = {
    "forecast_rmse": {"color": "tab:orange", "label": "forecast RMSE"},
    "analysis_rmse": {"color": "tab:blue", "label": "analysis RMSE"},
    "analysis_crps": {"color": "tab:green", "label": "analysis CRPS"},
    "forecast_spread": {"color": "tab:orange", "linestyle": ":", "label": "forecast spread"},
    "analysis_spread": {"color": "tab:blue", "linestyle": ":", "label": "analysis spread"},
}
_INNOVATIONS = {
    "innovation_rms": {"color": "tab:orange", "label": "observed - forecast"},
    "expected_rms": {"color": "tab:orange", "linestyle": ":", "label": "expected"},
    "residual_rms": {"color": "tab:blue", "label": "observed - analysis"},
    "innovation_mean": {"color": "0.4", "label": "mean innovation"},
    "withheld_forecast_rms": {"color": "tab:red", "label": "withheld - forecast"},
    "withheld_analysis_rms": {"color": "tab:green", "label": "withheld - analysis"},
}
_MOST_BARS = 50


def filter_errors(result: xr.DataTree, figure: FigureBase | None = None) -> FigureBase:
    """Each field's spread in time; in a twin experiment, with its RMSE and CRPS."""
    return _series(result, _group(result, "diagnostics"), "variable", _ERRORS, figure)


def innovations(result: xr.DataTree, figure: FigureBase | None = None) -> FigureBase:
    """How far each set of observations lay from the forecast and the analysis, in time."""
    return _series(result, _group(result, "observations"), "source", _INNOVATIONS, figure)


def rank_histogram(result: xr.DataTree, figure: FigureBase | None = None) -> FigureBase:
    """The ranks among the forecast's members of the truth, or else of the observations.

    Flat bars mean a reliable ensemble, and a U means too little spread.
    """
    is_twin = "rank_histogram" in _group(result, "diagnostics")
    counts = _group(result, "diagnostics" if is_twin else "observations")["rank_histogram"]
    figure = figure or Figure((5, 0.6 + 1.8 * len(counts)), layout="constrained")
    for axes, own in zip(_panels(figure, len(counts)), counts, strict=True):
        groups = np.array_split(own.to_numpy(), min(own.size, _MOST_BARS))
        edges = np.cumsum([0, *map(len, groups)]) - 0.5
        shares = np.array([group.mean() for group in groups]) / max(own.to_numpy().mean(), 1e-300)
        axes.stairs(shares, edges, fill=True, color="tab:blue")
        axes.axhline(1.0, color="0.3", linestyle=":")
        axes.set_title(str(own[counts.dims[0]].item()), parse_math=False)
        axes.set_ylabel("relative frequency")
    axes.set_xlabel(f"rank of the {'truth' if is_twin else 'observation'}")
    return figure


def _series(
    result: xr.DataTree,
    table: xr.Dataset,
    dim: str,
    styles: dict[str, dict[str, str]],
    figure: FigureBase | None,
) -> FigureBase:
    time, count = table["time"], table.sizes[dim]
    label = "time" if time.attrs.get("units", "1") == "1" else f"time ({time.attrs['units']})"
    times = time.to_numpy()
    if time.dtype.kind in "Om":
        times, label = elapsed_seconds(time) / 86400, f"days since {times[0]}"
    diverged = _group(result, "diagnostics")["diverged"].to_numpy()
    figure = figure or Figure((8, 0.8 + 2 * count), layout="constrained")
    for index, axes in enumerate(_panels(figure, count)):
        own = table.isel({dim: index})
        for name, style in styles.items():
            if name in own and (known := own[name].notnull().to_numpy()).any():
                marker = "." if known.sum() < 30 else ""
                axes.plot(times[known], own[name][known], lw=1, marker=marker, **style)  # type: ignore[arg-type]
        if diverged.any():
            shade = {"color": "tab:red", "alpha": 0.15, "transform": axes.get_xaxis_transform()}
            axes.fill_between(times, 0, 1, where=diverged, label="diverged", **shade)  # type: ignore[arg-type]
        name, units = own[dim].item(), own[f"{dim}_units"].item()
        axes.set_ylabel(name if units in ("", "1") else f"{name} ({units})", parse_math=False)
        if index == 0 and axes.lines:
            axes.legend(fontsize="small", ncols=3, loc="lower right", bbox_to_anchor=(1, 1))
    axes.set_xlabel(label, parse_math=False)
    return figure


def _panels(figure: FigureBase, count: int) -> Iterator[Axes]:
    yield from figure.subplots(count, sharex=True, squeeze=False)[:, 0]


def _group(result: xr.DataTree, name: str) -> xr.Dataset:
    if not isinstance(result, xr.DataTree) or name not in result.children:
        raise DataError(f"This plot needs the result of assimilate, with its group {name!r}.")
    group = result[name].to_dataset()
    # An offline analysis has one time, and no axis for it.
    lone = [n for n, v in group.items() if "time" not in group.dims and "rank" not in v.dims]
    return (
        group[lone].expand_dims("time").merge(group.drop_vars([*lone, "time"])) if lone else group
    )
