"""What a model predicts, beside what was observed."""

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from mizzle.errors import DataError
from mizzle.plots import layout
from mizzle.plots.arrays import interval
from mizzle.plots.layout import Names

_MOST_SITES, _MOST_POINTS, _MOST_DRAWS = 6, 1500, 1000


def predictions(
    result: xr.DataTree, variables: Names = None, figure: FigureBase | None = None
) -> FigureBase:
    """The median and 90% interval of `mz.predict`'s draws, against each observed site.

    A series is drawn along its dimension, and a larger array as predicted against observed.
    """
    kind = "posterior" if "posterior" in getattr(result, "children", ()) else "prior"
    predicted = layout.group(result, f"{kind}_predictive", "mz.predict")
    observed = layout.group(result, "observed_data", "a model with observations")
    names = layout.chosen(variables, [name for name in observed if name in predicted], _MOST_SITES)
    figure, all_axes = layout.panels(len(names), figure, (4.8, 3) if names[1:] else (8, 3.4), 2)
    for axes, name in zip(all_axes, names, strict=True):
        seen, draws = (_spread_out(data[name]) for data in (observed, predicted))
        dims = layout.own_dims(draws)
        if len(dims) == 1 and dims == list(seen.dims) and layout.is_ordered(seen, dims[0]):
            _series(axes, draws, seen)
        else:
            draws, seen = xr.align(draws, seen)
            if dims != list(seen.dims) or not seen.size:
                raise DataError(f"The predictions of {name!r} are not where it was observed.")
            draws, seen = (layout.thinned(array, dims, _MOST_POINTS) for array in (draws, seen))
            _scatter(axes, draws, seen)
        axes.set_title(f"{kind} predictions", fontsize="medium")
    return figure


def _spread_out(array: xr.DataArray) -> xr.DataArray:
    dims = layout.own_dims(array)
    array = array.squeeze([dim for dim in dims[1:] if array.sizes[dim] == 1])
    array = array if layout.own_dims(array) else array.expand_dims("entry", -1)
    return layout.numbered(array, layout.own_dims(array))


def _series(axes: Axes, draws: xr.DataArray, seen: xr.DataArray) -> None:
    """The predictions may be for other times than the observations, or reach past them."""
    dims = layout.own_dims(seen)
    draws, seen = (layout.thinned(array, dims, _MOST_POINTS) for array in (draws, seen))
    draws = layout.thinned(draws, layout.sample_dims(draws), _MOST_DRAWS)
    if not draws.get_index(dims[0]).equals(seen.get_index(dims[0])):
        draws, seen = xr.align(draws, seen, join="outer")
    x = interval(axes, draws)
    axes.plot(x, seen, "k.", ms=5 if len(x) < 200 else 2, label="observed")
    axes.legend(fontsize="small", ncols=3)


def _scatter(axes: Axes, draws: xr.DataArray, seen: xr.DataArray) -> None:
    values, truth = layout.pooled(draws, _MOST_DRAWS), layout.pooled(seen, 1).ravel()
    low, middle, high = layout.quantiles(values.reshape(len(values), -1), [0.05, 0.5, 0.95])
    axes.vlines(truth, low, high, lw=0.6, alpha=0.4, label="90%")
    axes.plot(truth, middle, ".", ms=4, label="median")
    ends = layout.quantiles(truth, [0, 1])
    axes.plot(ends, ends, color="0.3", lw=0.8)
    axes.set(xlabel=f"observed {layout.label(seen)}", ylabel=f"predicted {layout.label(draws)}")
    axes.ticklabel_format(scilimits=(-3, 5))
    axes.locator_params(axis="x", nbins=6)
    axes.legend(fontsize="small")
