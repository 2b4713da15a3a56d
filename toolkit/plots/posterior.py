"""The posterior, one quantity at a time."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr
from matplotlib.figure import Figure, FigureBase

from mizzle.errors import DataError, choices


def marginals(
    fit: xr.DataTree,
    variables: Sequence[str] | None = None,
    truth: Mapping[str, float] | None = None,
    figure: FigureBase | None = None,
) -> FigureBase:
    """A histogram of each scalar in the posterior, with its 90% interval and any true value."""
    posterior = fit["posterior"].to_dataset()
    scalars = [str(name) for name, array in posterior.data_vars.items() if array.ndim == 2]
    names = list(variables or scalars)
    for name in names:
        if name not in scalars:
            raise DataError(f"The posterior has no scalar {name!r}. {choices(name, scalars)}")
    if not names:
        raise DataError("The posterior has no scalar variable to plot.")
    columns = min(4, len(names))
    rows = math.ceil(len(names) / columns)
    figure = figure or Figure((3 * columns, 2.4 * rows), layout="constrained")
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, index + 1)
        draws = posterior[name].to_numpy().ravel()
        first, low, high, last = np.nanquantile(draws, [0.003, 0.05, 0.95, 0.997])
        axes.axvspan(low, high, color="0.9", label="90% interval")
        axes.hist(draws, bins=40, range=(first, last), density=True, color="tab:blue")
        if truth and name in truth:
            axes.axvline(truth[name], color="tab:red", label="truth")
        units = posterior[name].attrs.get("units")
        axes.set_xlabel(f"{name} ({units})" if units else name, parse_math=False)
        axes.ticklabel_format(axis="x", scilimits=(-3, 5))
        axes.set_yticks([])
        if index == 0:
            axes.legend(fontsize="small")
    return figure
