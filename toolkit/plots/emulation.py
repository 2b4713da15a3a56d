"""How well an emulator predicts, and what its outputs respond to."""

import math
from typing import Protocol

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from mizzle.plots.layout import (
    Names,
    chosen,
    compact_ticks,
    panels,
    plain,
    shared_legend,
    with_units,
)

_MOST_PANELS, _MOST_POINTS, _MOST_PARAMETERS = 36, 1500, 12


class Validated(Protocol):
    @property
    def scores(self) -> pd.DataFrame: ...
    @property
    def simulated(self) -> xr.Dataset: ...
    @property
    def mean(self) -> xr.Dataset: ...
    @property
    def deviation(self) -> xr.Dataset: ...


def validation(
    result: Validated, outputs: Names = None, figure: FigureBase | None = None
) -> FigureBase:
    """The `result` of `emulators.validate`: predictions with 95% intervals, against the runs.

    Those that miss are red. A field shows a sample of its anomalies. `outputs` are by default the
    first 36.
    """
    figure, named = _panels(result.mean, outputs, figure)
    for name, axes in named.items():
        truth, mean, deviation = (
            d[name].to_numpy() for d in (result.simulated, result.mean, result.deviation)
        )
        known, what = np.isfinite(truth + mean), ""
        if truth.ndim > 1:
            centre = np.where(known, truth, 0).sum(0) / known.sum(0).clip(1)
            truth, mean, what = truth - centre, mean - centre, " anomaly"
        shown = np.random.default_rng(0).permutation(np.flatnonzero(known))[:_MOST_POINTS]
        truth, mean, reach = (x.ravel()[shown] for x in (truth, mean, 1.96 * deviation))
        missed = abs(truth - mean) > reach
        for some, colour in ((~missed, "tab:blue"), (missed, "tab:red")):
            points = truth[some], mean[some], reach[some]
            axes.errorbar(*points, fmt=".", color=colour, markersize=3, elinewidth=0.4, alpha=0.6)
        if len(truth):
            axes.axline((truth[0], truth[0]), slope=1, color="0.3", linewidth=0.8)
        if name in result.scores.index:
            r2, coverage = result.scores.loc[name, ["r2", "coverage"]]
            scores = f"{plain(name)}\nR2 {r2:.3f}, coverage {coverage:.0%}"
            axes.set_title(scores, fontsize="medium")
        units = result.mean[name].attrs.get("units")
        axes.set_xlabel(with_units(f"simulated{what}", units))
        axes.set_ylabel(with_units(f"emulated{what}", units))
        compact_ticks(axes)
    return figure


def sobol_indices(
    indices: xr.Dataset, outputs: Names = None, figure: FigureBase | None = None
) -> FigureBase:
    """The `indices` from `emulators.sobol_indices`, for the 12 parameters that matter most.

    A field shows the mean over its cells. `outputs` are by default the first 36.
    """
    figure, named = _panels(indices, outputs, figure)
    for name, axes in named.items():
        shares = _over_cells(indices[name], ("order", "parameter"))
        shares = shares.sortby(shares.sel(order="total", drop=True))[:, -_MOST_PARAMETERS:]
        places = np.arange(shares.sizes["parameter"])
        total, first = (shares.sel(order=order) for order in ("total", "first"))
        axes.barh(places, total, color="lightsteelblue", label="total, with interactions")
        axes.barh(places, first, color="tab:blue", label="alone")
        axes.set_yticks(places, map(plain, shares["parameter"].to_numpy()), fontsize="small")
        axes.set_xlabel("share of variance")
    shared_legend(figure, named.values())
    return figure


def main_effects(
    effects: xr.Dataset, outputs: Names = None, figure: FigureBase | None = None
) -> FigureBase:
    """The `effects` from `emulators.main_effects`: the six strongest for each output.

    A field shows the mean over its cells. `outputs` are by default the first 36.
    """
    figure, named = _panels(effects, outputs, figure)
    styles: dict[str, int] = {}  # A parameter looks the same in every panel.
    for name, axes in named.items():
        curves = _over_cells(effects[name], ("parameter", "quantile"))
        strongest = curves.sortby(curves.std("quantile"), ascending=False)[:6]
        names = list(map(plain, strongest["parameter"].to_numpy()))
        lines = axes.plot(curves["quantile"], strongest.T)
        for line, parameter in zip(lines, names, strict=True):
            index = styles.setdefault(parameter, len(styles))
            line.set(color=f"C{index % 10}", linestyle=("-", "--", ":")[index // 10 % 3])
        axes.legend(lines, names, fontsize="x-small")
        axes.set_xlabel("quantile of the parameter")
        axes.set_ylabel(with_units("mean", effects[name].attrs.get("units")))
    return figure


def _over_cells(array: xr.DataArray, kept: tuple[str, str]) -> xr.DataArray:
    return array.mean([dim for dim in array.dims if dim not in kept]).transpose(*kept)


def _panels(
    data: xr.Dataset, outputs: Names, figure: FigureBase | None
) -> tuple[FigureBase, dict[str, Axes]]:
    known = [name for name, array in data.items() if array.notnull().any()]
    names = chosen(outputs, known, _MOST_PANELS)
    figure, axes = panels(len(names), figure, (3.4, 3.0), max(math.ceil(math.sqrt(len(names))), 3))
    for name, each in zip(names, axes, strict=True):
        each.set_title(plain(name), fontsize="medium")
    return figure, dict(zip(names, axes, strict=True))
