"""What a model predicts, beside what was observed."""

from collections.abc import Iterator

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from numpy.typing import NDArray

from mizzle.errors import DataError
from mizzle.plots import layout
from mizzle.plots.arrays import interval
from mizzle.plots.layout import Names
from mizzle.plots.posterior import histograms, kind_of

MOST_SITES = 6
_MOST_SERIES, _MOST_NAMES, _MOST_POINTS, _MOST_DRAWS = 4, 30, 1500, 1000


def predictions(
    result: xr.DataTree, variables: Names = None, figure: FigureBase | None = None
) -> FigureBase:
    """The median and 90% interval of `mz.predict`'s draws in `result`, against what was observed.

    `variables` names observed sites; by default the first 6. A series is drawn along its dimension,
    a single number as a histogram, and a larger array as predicted against observed.
    """
    kind, sites = predicted_sites(result)
    names = layout.chosen(variables, sites, MOST_SITES)
    parts = [part for name in names for part in split(*sites[name])]
    is_long = len(parts) == 1 and parts[0][1].ndim == 1
    figure, all_axes = layout.panels(len(parts), figure, (6.4, 3.2) if is_long else (4.8, 2.8), 2)
    for axes, (draws, seen) in zip(all_axes, parts, strict=True):
        if draws.ndim == len(layout.sample_dims(draws)):
            histograms(axes, layout.known_draws(draws), np.empty(0), f"{kind} predictions")
            axes.axvline(float(seen), color="k", label="observed")
            axes.set_xlabel(layout.label(seen))
        elif _is_series(draws, seen):
            _series(axes, draws, seen)
        else:
            _scatter(axes, draws, seen)
    layout.shared_legend(figure, all_axes)
    return figure


def predicted_sites(result: xr.DataTree) -> tuple[str, dict[str, tuple[xr.DataArray, ...]]]:
    """Whether they are of the prior or the posterior; and each site's draws and observations."""
    kind = kind_of(result)
    predicted = layout.group(result, f"{kind}_predictive", "mz.predict")
    observed = layout.group(result, "observed_data", "a model with observations")
    return kind, {str(n): (predicted[n], observed[n]) for n in observed if n in predicted}


def matched(draws: xr.DataArray, seen: xr.DataArray, most: int) -> NDArray[np.float64]:
    """Rows for up to `most` observations, then their predicted 5%, 50% and 95% points."""
    dims = layout.own_dims(draws)
    if set(dims) == set(seen.dims):
        draws, seen = xr.align(layout.numbered(draws, dims), layout.numbered(seen, dims))
    if set(dims) != set(seen.dims) or not seen.size:
        raise DataError(f"The predictions of {seen.name!r} are not where it was observed.")
    values, truth = (
        layout.pooled(layout.thinned(array, dims, most), _MOST_DRAWS)
        for array in (draws, seen.transpose(*dims))
    )
    points = layout.quantiles(values.reshape(len(values), -1), layout.LEVELS)
    rows = np.concatenate([truth.reshape(1, -1), points])
    return np.asarray(rows[:, ~np.isnan(rows).any(0)])


def split(draws: xr.DataArray, seen: xr.DataArray) -> Iterator[tuple[xr.DataArray, xr.DataArray]]:
    """A site, or each of the few series that it holds."""
    lone = [dim for dim in seen.dims if seen.sizes[dim] == draws.sizes.get(dim) == 1]
    draws, seen = (
        layout.numbered(array, layout.own_dims(array)).squeeze(lone) for array in (draws, seen)
    )
    if seen.ndim == 2 and seen.sizes[dim := str(min(seen.dims, key=seen.sizes.__getitem__))]:
        labels = seen.get_index(dim)
        if (
            len(labels) <= _MOST_SERIES
            and dim in draws.dims
            and labels.equals(draws.get_index(dim))
        ):
            for index, label in enumerate(labels):
                name = f"{seen.name}[{label}]"
                yield draws.isel({dim: index}).rename(name), seen.isel({dim: index}).rename(name)
            return
    yield draws, seen


def _is_series(draws: xr.DataArray, seen: xr.DataArray) -> bool:
    dims = layout.own_dims(draws)
    if len(dims) != 1 or dims != list(seen.dims):
        return False
    return layout.is_ordered(seen, dims[0]) or max(seen.size, draws.sizes[dims[0]]) <= _MOST_NAMES


def _series(axes: Axes, draws: xr.DataArray, seen: xr.DataArray) -> None:
    """The predictions may be for other times than the observations, or reach past them."""
    dims = layout.own_dims(seen)
    draws, seen = (layout.thinned(array, dims, _MOST_POINTS) for array in (draws, seen))
    draws = layout.thinned(draws, layout.sample_dims(draws), _MOST_DRAWS)
    if not draws.get_index(dims[0]).equals(seen.get_index(dims[0])):
        draws, seen = xr.align(draws, seen, join="outer")
    x = interval(axes, draws)
    axes.plot(x, seen, "k.", ms=6 if len(x) < 100 else 2.5, label="observed")


def _scatter(axes: Axes, draws: xr.DataArray, seen: xr.DataArray) -> None:
    truth, low, middle, high = matched(draws, seen, _MOST_POINTS)
    axes.vlines(truth, low, high, lw=0.6, alpha=0.4, label="90% interval")
    axes.plot(truth, middle, ".", ms=4, label="median")
    if len(truth):
        axes.axline((truth[0], truth[0]), slope=1, color="0.3", lw=0.8)
    axes.set(xlabel=f"observed {layout.label(seen)}", ylabel="predicted")
    layout.compact_ticks(axes)
