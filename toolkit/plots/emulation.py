"""How well an emulator predicts, and what its outputs respond to."""

import math
from typing import Protocol

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mizzle.plots.layout import Names, chosen, panels, plain, with_units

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


def validation(result: Validated, outputs: Names = None) -> Figure:
    """Predictions with 95% intervals against the runs. A field shows a sample of its anomalies."""
    figure, named = _panels(result.mean, outputs)
    for name, axes in named.items():
        truth, mean, deviation = (
            d[name].to_numpy() for d in (result.simulated, result.mean, result.deviation)
        )
        known, what = np.isfinite(truth + mean), "simulated"
        if truth.ndim > 1:
            centre = np.where(known, truth, 0).sum(0) / known.sum(0).clip(1)
            truth, mean, what = truth - centre, mean - centre, "simulated anomaly"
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
            axes.text(0.04, 0.9, f"R2 {r2:.3f}, {coverage:.0%} in", transform=axes.transAxes)
        units = result.mean[name].attrs.get("units")
        axes.set(xlabel=with_units(what, units), ylabel=with_units("emulated", units))
    return figure


def sobol_indices(indices: xr.Dataset, outputs: Names = None) -> Figure:
    """The parameters with the largest total index. A field shows the mean over its cells."""
    figure, named = _panels(indices, outputs)
    for name, axes in named.items():
        shares = _over_cells(indices[name], ("order", "parameter"))
        shares = shares.sortby(shares.sel(order="total", drop=True))[:, -_MOST_PARAMETERS:]
        places = np.arange(shares.sizes["parameter"])
        for order, colour in (("total", "lightsteelblue"), ("first", "tab:blue")):
            axes.barh(places, shares.sel(order=order), color=colour, label=order)
        axes.set_yticks(places, shares["parameter"].to_numpy(), parse_math=False, fontsize="small")
        axes.set_xlabel("share of variance")
    figure.axes[0].legend(fontsize="small", loc="lower right")
    return figure


def main_effects(effects: xr.Dataset, outputs: Names = None) -> Figure:
    """The six strongest main effects of each output. A field shows the mean over its cells."""
    figure, named = _panels(effects, outputs)
    for name, axes in named.items():
        curves = _over_cells(effects[name], ("parameter", "quantile"))
        strongest = curves.sortby(curves.std("quantile"), ascending=False)[:6]
        lines = axes.plot(curves["quantile"], strongest.T)
        legend = axes.legend(lines, list(strongest["parameter"].to_numpy()), fontsize="x-small")
        for text in legend.get_texts():
            text.set_parse_math(False)
        axes.set_xlabel("quantile of the prior")
        axes.set_ylabel(with_units("mean", effects[name].attrs.get("units")))
    return figure


def _over_cells(array: xr.DataArray, kept: tuple[str, str]) -> xr.DataArray:
    return array.mean([dim for dim in array.dims if dim not in kept]).transpose(*kept)


def _panels(data: xr.Dataset, outputs: Names) -> tuple[Figure, dict[str, Axes]]:
    known = [name for name, array in data.items() if array.notnull().any()]
    names = chosen(outputs, known, _MOST_PANELS)
    figure, axes = panels(len(names), None, (3.4, 3.0), math.ceil(math.sqrt(len(names))))
    for name, each in zip(names, axes, strict=True):
        each.set_title(plain(name))
    assert isinstance(figure, Figure)
    return figure, dict(zip(names, axes, strict=True))
