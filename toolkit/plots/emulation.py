"""How well an emulator predicts, and what its outputs respond to."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mizzle.errors import DataError, choices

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


def validation(result: Validated, outputs: Sequence[str] | None = None) -> Figure:
    """Predictions with 95% intervals against the runs. A field shows a sample of its anomalies."""
    figure = Figure(layout="constrained")
    for name, axes in _panels(figure, result.mean, outputs):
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
        for chosen, colour in ((~missed, "tab:blue"), (missed, "tab:red")):
            points = truth[chosen], mean[chosen], reach[chosen]
            axes.errorbar(*points, fmt=".", color=colour, markersize=3, elinewidth=0.4, alpha=0.6)
        if len(truth):
            axes.axline((truth[0], truth[0]), slope=1, color="0.3", linewidth=0.8)
        if name in result.scores.index:
            r2, coverage = result.scores.loc[name, ["r2", "coverage"]]
            axes.text(0.04, 0.9, f"R2 {r2:.3f}, {coverage:.0%} in", transform=axes.transAxes)
        axes.set_xlabel(_with_units(what, result.mean[name]), parse_math=False)
        axes.set_ylabel("emulated")
    return figure


def sobol_indices(indices: xr.Dataset, outputs: Sequence[str] | None = None) -> Figure:
    """The parameters with the largest total index. A field shows the mean over its cells."""
    figure = Figure(layout="constrained")
    for name, axes in _panels(figure, indices, outputs):
        shares = _over_cells(indices[name], ("order", "parameter"))
        shares = shares.sortby(shares.sel(order="total", drop=True))[:, -_MOST_PARAMETERS:]
        places = np.arange(shares.sizes["parameter"])
        for order, colour in (("total", "lightsteelblue"), ("first", "tab:blue")):
            axes.barh(places, shares.sel(order=order), color=colour, label=order)
        axes.set_yticks(places, shares["parameter"].to_numpy(), parse_math=False, fontsize="small")
        axes.set_xlabel("share of variance")
    figure.axes[0].legend(fontsize="small", loc="lower right")
    return figure


def main_effects(effects: xr.Dataset, outputs: Sequence[str] | None = None) -> Figure:
    """The six strongest main effects of each output. A field shows the mean over its cells."""
    figure = Figure(layout="constrained")
    for name, axes in _panels(figure, effects, outputs):
        curves = _over_cells(effects[name], ("parameter", "quantile"))
        strongest = curves.sortby(curves.std("quantile"), ascending=False)[:6]
        lines = axes.plot(curves["quantile"], strongest.T)
        legend = axes.legend(lines, list(strongest["parameter"].to_numpy()), fontsize="x-small")
        for text in legend.get_texts():
            text.set_parse_math(False)
        axes.set_xlabel("quantile of the prior")
        axes.set_ylabel(_with_units("mean", effects[name]), parse_math=False)
    return figure


def _over_cells(array: xr.DataArray, kept: tuple[str, str]) -> xr.DataArray:
    return array.mean([dim for dim in array.dims if dim not in kept]).transpose(*kept)


def _with_units(text: str, array: xr.DataArray) -> str:
    return f"{text} ({array.attrs['units']})" if array.attrs.get("units") else text


def _panels(
    figure: Figure, data: xr.Dataset, outputs: Sequence[str] | None
) -> Iterator[tuple[str, Axes]]:
    known = [str(name) for name, array in data.items() if array.notnull().any()]
    names = [outputs] if isinstance(outputs, str) else list(outputs or known[:_MOST_PANELS])
    for name in names:
        if name not in known:
            raise DataError(f"There is nothing to plot for {name!r}. {choices(name, known)}")
    if not names:
        raise DataError("There is no output to plot.")
    columns = math.ceil(math.sqrt(len(names)))
    rows = math.ceil(len(names) / columns)
    figure.set_size_inches(3.4 * columns + 0.6, 3 * rows)
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, index)
        axes.set_title(name, parse_math=False)
        yield name, axes
