"""The posterior, one quantity at a time, and how the method came to it."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from numpy.typing import ArrayLike, NDArray

from mizzle.errors import DataError
from mizzle.plots import layout
from mizzle.plots.layout import MOST_PANELS, Names

_MOST_IN_A_TRACE, _MOST_CHAINS, _BINS = 500, 8, 40
_LEAST_LOSS_RANGE = 0.1


def marginals(
    fit: xr.DataTree,
    variables: Names = None,
    truth: Mapping[str, ArrayLike] | None = None,
    figure: FigureBase | None = None,
) -> FigureBase:
    """Prior against posterior: a histogram of each quantity, with its 90% interval.

    The prior is drawn where the group `prior` of `fit` has it. That may be its only group, as from
    `mz.predict`.

    variables: by default the first 16 scalars and entries of small arrays. An array that is named
        gives its first 16 entries.
    truth: values to mark, by variable: a number, or an array of its shape.
    """
    entries, kind = quantities(fit, variables), kind_of(fit)
    marks = {name: _shaped(value, fit[kind].dataset, name) for name, value in (truth or {}).items()}
    size = (2.5, 2.2) if len(entries) > 2 else (4.2, 2.8)
    figure, all_axes = layout.panels(len(entries), figure, size)
    prior = fit["prior"].dataset if kind == "posterior" and "prior" in fit.children else {}
    for axes, (entry, name, place) in zip(all_axes, entries, strict=True):
        draws = layout.known_draws(entry)
        is_shared = name in prior and place.keys() <= prior[name].sizes.keys()
        before = layout.known_draws(prior[name].isel(place)) if is_shared else draws[:0]
        if len(draws) == 1:
            axes.axvline(draws[0], label="estimate")
        else:
            histograms(axes, draws, before, kind)
        if len(before):
            # A wide prior is a line along the floor, which says nothing of its width.
            low, _, high = np.quantile(before, layout.LEVELS)
            digits = int(np.clip(2.5 + np.log10(abs(high) / (high - low or 1) + 1), 3, 9))
            span = f"prior 90%: {low:.{digits}g} to {high:.{digits}g}"
            axes.set_title(span, fontsize="small", color="0.35")
        if name in marks:
            axes.axvline(float(marks[name].isel(place)), color="tab:red", label="truth")
        axes.set(xlabel=layout.label(entry), ylabel="density", yticks=[])
    layout.shared_legend(figure, all_axes)
    return figure


def _shaped(value: ArrayLike, draws: xr.Dataset, name: str) -> xr.DataArray:
    """`value` as one draw of the variable `name`."""
    (name,) = layout.chosen(name, draws)
    like = draws[name].isel(chain=0, draw=0, drop=True)
    try:
        if isinstance(value, xr.DataArray):
            value = value.reindex_like(like).transpose(*like.dims)
        return like.copy(data=np.broadcast_to(value, like.shape))
    except ValueError:
        raise DataError(f"The truth of {name!r} must have its sizes, {dict(like.sizes)}.") from None


def traces(
    fit: xr.DataTree, variables: Names = None, figure: FigureBase | None = None
) -> FigureBase:
    """The draws of the first 8 chains, in order. Chains that have mixed lie on one another.

    `variables` is as for `marginals`.
    """
    entries = quantities(fit, variables)
    figure, all_axes = layout.panels(len(entries), figure, (4.8, 1.8), columns=2)
    for axes, (entry, _, _) in zip(all_axes, entries, strict=True):
        shown = layout.thinned(entry.head(chain=_MOST_CHAINS), ["draw"], _MOST_IN_A_TRACE)
        axes.plot(shown["draw"], shown.compute().transpose("draw", "chain"), lw=0.5, alpha=0.7)
        axes.set(xlabel="draw", ylabel=layout.label(entry, "\n"))
        axes.ticklabel_format(axis="y", scilimits=(-3, 5))
    return figure


def loss(fit: xr.DataTree, figure: FigureBase | None = None) -> FigureBase:
    """The loss of a variational fit at each step: all of it, and the second half enlarged."""
    values = layout.group(fit, "optimisation", "the method 'svi'")["loss"].to_numpy()
    figure, all_axes = layout.panels(2, figure, (4.8, 2.6))
    for axes, first in zip(all_axes, (0, len(values) // 2), strict=True):
        axes.plot(np.arange(first, len(values)) + 1, values[first:], lw=1)
        low, high = axes.get_ylim()
        # Magnified without limit, a loss that has settled would look wild.
        pad = max(_LEAST_LOSS_RANGE - (high - low), 0) / 2
        axes.set(xlabel="step", ylabel="loss (negative ELBO)", ylim=(low - pad, high + pad))
        axes.locator_params(axis="x", integer=True)
    return figure


def kind_of(result: xr.DataTree) -> str:
    """The group with its draws: `mz.predict` without a fit gives only a prior."""
    groups = getattr(result, "children", ())
    return "prior" if "prior" in groups and "posterior" not in groups else "posterior"


def quantities(
    fit: xr.DataTree, variables: Names, most: int = MOST_PANELS
) -> list[tuple[xr.DataArray, str, dict[str, int]]]:
    """Single numbers by chain and draw, each with its variable and its place in that.

    By default they are the first `most` of the scalars and the entries of small arrays; or failing
    those, of the large arrays. Of each array that is named, they are the first `most` entries.
    """
    posterior = layout.group(fit, kind_of(fit))
    sizes = {name: math.prod(v.shape[2:]) for name, v in posterior.data_vars.variables.items()}
    small = sorted((n for n in sizes if sizes[n] <= MOST_PANELS), key=lambda n: sizes[n] > 1)
    names = layout.chosen(variables, sizes if variables else small or sizes, most)
    each = most if variables or small else max(1, most // len(names))
    found = (entry for name in names for entry in itertools.islice(_entries(posterior[name]), each))
    return list(itertools.islice(found, None if variables else most))


def _entries(array: xr.DataArray) -> Iterator[tuple[xr.DataArray, str, dict[str, int]]]:
    dims = layout.own_dims(array)
    for indices in np.ndindex(*(array.sizes[dim] for dim in dims)):
        place = dict(zip(dims, indices, strict=True))
        labels = ", ".join(str(array.get_index(dim)[index]) for dim, index in place.items())
        name = f"{array.name}[{labels}]" if dims else array.name
        yield array.isel(place).rename(name), str(array.name), place


def histograms(
    axes: Axes, draws: NDArray[np.float64], prior: NDArray[np.float64], name: str
) -> None:
    """Both as densities on one scale. Whole numbers get a bar each."""
    if not len(draws):
        return
    layout.compact_ticks(axes)
    axes.set(ylabel="density", yticks=[])
    first, low, high, last = np.quantile(draws, [0.003, 0.05, 0.95, 0.997])
    if len(prior):
        # As much of the prior as leaves the posterior half of the axis.
        left, right, width = *np.quantile(prior, [0.01, 0.99]), (last - first) / 2 or np.inf
        first, last = np.clip(left, first - width, first), np.clip(right, last, last + width)
    if (draws == draws.round()).all() and last - first < 2 * _BINS and abs(last) < 1e9:
        edges = coarse = np.arange(np.floor(first) - 0.5, np.ceil(last) + 1)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    else:
        # A constant may still differ in its last bits.
        pad = 1e-9 * abs(first) if last - first < 1e-12 * abs(first) else 0.0
        bins = (_BINS if len(draws) > 500 else 16) * (1 + bool(len(prior)))
        edges = np.linspace(first - pad, last + pad, bins + 1)
        coarse = edges[:: bins // 8]
    axes.axvspan(low, high, color="0.92", label="90% interval", zorder=0)
    axes.stairs(_density(draws, edges), edges, fill=True, color="tab:blue", label=name)
    if len(prior):
        style: dict[str, Any] = {"color": "tab:orange", "lw": 2, "zorder": 3, "baseline": None}
        axes.stairs(_density(prior, coarse), coarse, label="prior", **style)


def _density(draws: NDArray[np.float64], edges: NDArray[np.float64]) -> NDArray[np.float64]:
    """As a share of all the draws, since most of a prior may lie beyond the edges."""
    return np.asarray(np.histogram(draws, edges)[0] / np.diff(edges) / len(draws))
