"""The posterior, one quantity at a time, and how the method came to it."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from numpy.typing import NDArray

from mizzle.plots import layout
from mizzle.plots.layout import MOST_PANELS, Names

_MOST_DRAWS, _MOST_IN_A_TRACE, _MOST_CHAINS, _BINS = 20_000, 500, 8, 40


def marginals(
    fit: xr.DataTree,
    variables: Names = None,
    truth: Mapping[str, float] | None = None,
    figure: FigureBase | None = None,
) -> FigureBase:
    """A histogram of each quantity, with its 90% interval, any true value, and the prior.

    The prior is drawn if the fit has that group: `fit["prior"] = mz.predict(model)["prior"]`.
    """
    entries = quantities(fit, variables)
    figure, all_axes = layout.panels(len(entries), figure)
    prior = fit["prior"].to_dataset() if "prior" in fit.children else xr.Dataset()
    for axes, (entry, name, place) in zip(all_axes, entries, strict=True):
        draws = _known(entry)
        if len(draws) == 1:
            axes.axvline(draws[0], label="estimate")
        elif len(draws):
            is_shared = name in prior and place.keys() <= prior[name].sizes.keys()
            _histograms(axes, draws, _known(prior[name].isel(place)) if is_shared else draws[:0])
        if truth and entry.name in truth:
            axes.axvline(truth[str(entry.name)], color="tab:red", label="truth")
        axes.set(xlabel=layout.label(entry), yticks=[])
        axes.ticklabel_format(axis="x", scilimits=(-3, 5))
        axes.locator_params(axis="x", nbins=5)
    keys = {line.get_label(): line for a in all_axes for line in a.get_legend_handles_labels()[0]}
    if keys:
        figure.legend(handles=keys.values(), loc="outside upper center", ncols=4, fontsize="small")
    return figure


def traces(
    fit: xr.DataTree, variables: Names = None, figure: FigureBase | None = None
) -> FigureBase:
    """Each chain's draws in order. Chains that have mixed lie on top of one another."""
    entries = quantities(fit, variables)
    figure, all_axes = layout.panels(len(entries), figure, (4.6, 1.6), columns=2)
    for axes, (entry, _, _) in zip(all_axes, entries, strict=True):
        shown = layout.thinned(entry.head(chain=_MOST_CHAINS), ["draw"], _MOST_IN_A_TRACE)
        axes.plot(shown["draw"], shown.compute().transpose("draw", "chain"), lw=0.5, alpha=0.7)
        axes.set_title(layout.label(entry), fontsize="medium")
        axes.set_xlabel("draw")
    return figure


def loss(fit: xr.DataTree, figure: FigureBase | None = None) -> FigureBase:
    """The loss of a variational fit at each step: all of it, and the second half enlarged."""
    values = layout.group(fit, "optimisation", "the method 'svi'")["loss"].to_numpy()
    figure, all_axes = layout.panels(2, figure, (4.6, 2.6))
    for axes, first in zip(all_axes, (0, len(values) // 2), strict=True):
        axes.plot(np.arange(first, len(values)) + 1, values[first:], lw=1)
        axes.set(xlabel="step", ylabel="loss (negative ELBO)")
    return figure


def quantities(
    fit: xr.DataTree, variables: Names, most: int = MOST_PANELS
) -> list[tuple[xr.DataArray, str, dict[str, int]]]:
    """Single numbers by chain and draw, each with its variable and its place in that.

    By default they are the scalars; in a posterior with none, the first entries of its arrays.
    Of each array that is named, they are the first `most` entries.
    """
    posterior = layout.group(fit, "posterior")
    scalars = [name for name, array in posterior.data_vars.variables.items() if array.ndim == 2]
    names = layout.chosen(variables, posterior if variables or not scalars else scalars, most)
    each = most if variables else max(1, most // len(names))
    return [entry for name in names for entry in itertools.islice(_entries(posterior[name]), each)]


def _entries(array: xr.DataArray) -> Iterator[tuple[xr.DataArray, str, dict[str, int]]]:
    dims = layout.own_dims(array)
    for indices in np.ndindex(*(array.sizes[dim] for dim in dims)):
        place = dict(zip(dims, indices, strict=True))
        labels = ", ".join(str(array.get_index(dim)[index]) for dim, index in place.items())
        name = f"{array.name}[{labels}]" if dims else array.name
        yield array.isel(place).rename(name), str(array.name), place


def _known(entry: xr.DataArray) -> NDArray[np.float64]:
    draws = layout.pooled(entry, _MOST_DRAWS)
    return draws[~np.isnan(draws)]


def _histograms(axes: Axes, draws: NDArray[np.float64], prior: NDArray[np.float64]) -> None:
    first, low, high, last = np.quantile(draws, [0.003, 0.05, 0.95, 0.997])
    if len(prior):
        # As much of the prior as leaves the posterior half of the axis.
        left, right, width = *np.quantile(prior, [0.01, 0.99]), (last - first) / 2 or np.inf
        first, last = np.clip(left, first - width, first), np.clip(right, last, last + width)
    if (draws == draws.round()).all() and last - first < 2 * _BINS and abs(last) < 1e9:
        edges = coarse = np.arange(np.floor(first) - 0.5, np.ceil(last) + 1)
    else:
        # A constant may still differ in its last bits.
        pad = 1e-9 * abs(first) if last - first < 1e-12 * abs(first) else 0.0
        edges = np.linspace(first - pad, last + pad, _BINS * (1 + bool(len(prior))) + 1)
        coarse = edges[::8]
    axes.axvspan(low, high, color="0.92", label="90% interval", zorder=0)
    axes.stairs(_density(draws, edges), edges, fill=True, color="tab:blue", label="posterior")
    if len(prior):
        axes.stairs(_density(prior, coarse), coarse, color="tab:orange", lw=1.5, label="prior")


def _density(draws: NDArray[np.float64], edges: NDArray[np.float64]) -> NDArray[np.float64]:
    """As a share of all the draws, since most of a prior may lie beyond the edges."""
    return np.asarray(np.histogram(draws, edges)[0] / np.diff(edges) / len(draws))
