"""Parameters two at a time."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure, FigureBase
from numpy.typing import NDArray

from mizzle.errors import DataError, SettingsError
from mizzle.plots import layout
from mizzle.plots.layout import Names
from mizzle.plots.posterior import quantities

MOST_SIDES, _MOST_POINTS = 5, 2000


def pairs(
    fit: xr.DataTree, variables: Names = None, figure: FigureBase | None = None
) -> FigureBase:
    """The posterior's draws for each pair of `variables`, with any divergent ones in red.

    By default they are the first 5 of those that `marginals` shows.
    """
    entries = [entry for entry, _, _ in quantities(fit, variables, MOST_SIDES)]
    draws = np.stack([layout.pooled(entry, 50 * _MOST_POINTS) for entry in entries], 1)
    order = np.random.default_rng(0).permutation(len(draws))
    clouds = {"draws": (draws[order[:_MOST_POINTS]], "tab:blue")}
    if "sample_stats" in fit.children and "diverging" in fit["sample_stats"]:
        diverging = layout.pooled(fit["sample_stats"].dataset["diverging"], 50 * _MOST_POINTS) > 0
        if diverging.any():
            clouds["divergent"] = draws[diverging][:_MOST_POINTS], "tab:red"
    return _corner([layout.label(entry, "\n") for entry in entries], clouds, figure)


def ruled_out(
    match: Any, parameters: Names = None, figure: FigureBase | None = None, *, seed: int = 0
) -> FigureBase:
    """For a `HistoryMatch`: draws from the priors in grey, and the space that is left in blue.

    `parameters` are by default the 5 whose range the waves have narrowed most. `seed` fixes the
    draws. A single parameter is shown by histograms.
    """
    import torch

    if not getattr(match, "waves", None):
        raise SettingsError("ruled_out takes a HistoryMatch that has at least one wave.")
    priors, inputs = match.priors, match.waves[0].emulator.inputs
    levels = np.random.default_rng(seed).uniform(size=(2 * _MOST_POINTS, len(priors)))
    before = priors.table(torch.from_numpy(levels).to(inputs.design.device))[list(priors.unknown)]
    after = match.sample(_MOST_POINTS // 2, seed=seed)[before.columns]
    names = layout.chosen(parameters, (after.std() / before.std()).sort_values().index, MOST_SIDES)
    clouds = {
        "prior": (before[names].to_numpy(), "0.7"),
        "not ruled out": (after[names].to_numpy(), "tab:blue"),
    }
    labels = [layout.with_units(name, inputs.units.get(name), "\n") for name in names]
    if len(names) > 1:
        return _corner(labels, clouds, figure)
    figure, (axes,) = layout.panels(1, figure, (4.8, 2.8))
    edges = np.histogram_bin_edges(before[names[0]], 60).tolist()
    for name, (points, colour) in clouds.items():
        axes.hist(points[:, 0], edges, density=True, color=colour, alpha=0.7, label=name)
    axes.set(xlabel=labels[0], ylabel="density")
    layout.shared_legend(figure, [axes])
    return figure


def _corner(
    labels: list[str], clouds: dict[str, tuple[NDArray[Any], str]], figure: FigureBase | None
) -> FigureBase:
    """Each cloud has a colour, and points with a column for each of `labels`."""
    if (sides := len(labels) - 1) < 1:
        raise DataError(f"Pairs need two quantities or more, and there is only {labels[0]}.")
    figure = figure or Figure((1.9 * sides + 2, 1.7 * sides + 1.8), layout="constrained")
    grid = figure.add_gridspec(sides, sides)
    for row, column in np.argwhere(np.tri(sides)).tolist():
        axes = figure.add_subplot(grid[row, column], xlabel=labels[column], ylabel=labels[row + 1])
        for name, (points, colour) in clouds.items():
            x, y = points[:, column], points[:, row + 1]
            axes.plot(x, y, ".", color=colour, ms=3, mew=0, alpha=0.5, label=name)
        layout.compact_ticks(axes)
        axes.label_outer()
    if len(clouds) > 1:
        figure.legend(handles=axes.lines, loc="outside upper right", ncols=2, markerscale=4)
    return figure
