"""What the plots share: panels, labels, axes, and a bound on what is drawn."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from mizzle.errors import DataError, choices
from mizzle.io.times import elapsed_seconds, holds_dates

Names = str | Sequence[str] | None
Labelled = TypeVar("Labelled", xr.DataArray, xr.Dataset)

SAMPLE_DIMS = ("chain", "draw", "member")
MOST_PANELS = 16
# Inches across and up that a figure has beyond its panels.
MARGINS = (0.4, 0.2)
# A 90% interval, with the median between its ends.
LEVELS = (0.05, 0.5, 0.95)
_LONGEST_LABEL, _MOST_TICKS, _MOST_DRAWS = 44, 30, 20_000
# An array gets as many draws as make this many values, within these limits.
_MOST_VALUES, _DRAWS_OF_AN_ARRAY = 4_000_000, (50, 4000)
_LARGER_UNITS = [
    ("m", 1e4, "km", 1e3),
    ("s", 259_200, "days", 86_400),
    ("s", 10_800, "hours", 3600),
]


def panels(
    count: int,
    figure: FigureBase | None,
    size: tuple[float, float],
    columns: int = 4,
) -> tuple[FigureBase, list[Axes]]:
    """Rows of axes that each take `size` inches, in a new figure unless one is given."""
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    inches = (size[0] * columns + MARGINS[0], size[1] * rows + MARGINS[1])
    figure = figure or Figure(inches, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def shared_legend(figure: FigureBase, all_axes: Iterable[Axes], columns: int = 4) -> None:
    """One key above all the panels, where it hides nothing."""
    keys = {
        name: handle
        for axes in all_axes
        for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if keys:
        style: dict[str, Any] = {
            "fontsize": "small",
            "frameon": False,
            "loc": "outside upper center",
        }
        figure.legend(keys.values(), keys, ncols=columns, **style)


def compact_ticks(axes: Axes) -> None:
    axes.ticklabel_format(scilimits=(-3, 5))
    axes.locator_params(axis="x", nbins=4, min_n_ticks=3)


def plain(text: object) -> str:
    """Short enough to leave room for the axes, and never read as mathematics."""
    line, half = " ".join(str(text).split()), _LONGEST_LABEL // 2
    return (line if len(line) <= 2 * half else f"{line[:half]}…{line[-half:]}").replace("$", r"\$")


def with_units(name: object, units: object, gap: str = " ") -> str:
    return plain(name) if str(units or "1") == "1" else f"{plain(name)}{gap}({plain(units)})"


def label(array: xr.DataArray, gap: str = " ") -> str:
    return with_units(array.name, array.attrs.get("units"), gap)


def group(result: xr.DataTree, name: str, source: str = "mz.infer") -> xr.Dataset:
    if name not in getattr(result, "children", ()):
        raise DataError(f"This plot needs a result with the group {name!r}, from {source}.")
    return result[name].to_dataset()


def chosen(names: Names, known: Iterable[Hashable], most: int = MOST_PANELS) -> list[str]:
    """`names`, checked; or else the first that are `known`."""
    options = list(map(str, known))
    picked = [names] if isinstance(names, str) else list(names or options[:most])
    for name in picked:
        if name not in options:
            raise DataError(f"There is nothing to plot for {name!r}. {choices(name, options)}")
    if not picked:
        raise DataError("There is no variable to plot.")
    return picked


def sample_dims(array: xr.DataArray) -> list[str]:
    return [dim for dim in SAMPLE_DIMS if dim in array.dims]


def own_dims(array: xr.DataArray) -> list[str]:
    return [str(dim) for dim in array.dims if dim not in SAMPLE_DIMS]


def numbered(data: Labelled, dims: Sequence[str]) -> Labelled:
    """With numbers along those of `dims` that have no labels, so that thinning keeps its places."""
    return data.assign_coords({d: np.arange(data.sizes[d]) for d in dims if d not in data.coords})


def thinned(data: Labelled, dims: Sequence[str], most: int) -> Labelled:
    """Evenly spaced entries, so that `dims` together have about `most` at the most."""
    steps = {}
    for done, dim in enumerate(sorted(dims, key=data.sizes.__getitem__)):
        size = data.sizes[dim]
        steps[dim] = math.ceil(size / max(1, int(most ** (1 / (len(dims) - done)) + 1e-9))) or 1
        most //= math.ceil(size / steps[dim]) or 1
    return data.thin(steps)


def pooled(array: xr.DataArray, most: int) -> NDArray[np.float64]:
    """Up to `most` draws or members along the first axis, and NaN for what is not finite."""
    dims = sample_dims(array)
    few = thinned(array, dims, most).compute().transpose(*dims, ...)
    values = np.asarray(few, np.float64).reshape(-1, *few.shape[len(dims) :])
    return np.where(np.isfinite(values), values, np.nan)


def draws_to_read(array: xr.DataArray) -> int:
    each = math.prod(array.sizes[dim] for dim in own_dims(array))
    return int(np.clip(_MOST_VALUES // each, *_DRAWS_OF_AN_ARRAY))


def known_draws(entry: xr.DataArray) -> NDArray[np.float64]:
    """Those of one quantity that are finite."""
    draws = pooled(entry, _MOST_DRAWS)
    return draws[~np.isnan(draws)]


def quantiles(draws: NDArray[np.float64], levels: Sequence[float]) -> NDArray[np.float64]:
    """Along the first axis, of the values that are not NaN."""
    filled = np.where(np.isnan(draws).all(0), 0.0, draws)
    found = (np.nanquantile if np.isnan(filled).any() else np.quantile)(filled, levels, axis=0)
    return np.where(np.isnan(draws).all(0), np.nan, found)


def is_ordered(array: xr.DataArray, dim: str) -> bool:
    """Whether `dim` has numbers or times that only rise or only fall, unlike stations' names."""
    index = array.get_index(dim)
    is_measured = index.dtype.kind in "fiumM" or holds_dates(array[dim])
    return is_measured and (index.is_monotonic_increasing or index.is_monotonic_decreasing)


def in_larger_units(values: Any, units: Any, extent: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Kilometres for many metres, and hours or days for many seconds."""
    for small, many, large, size in _LARGER_UNITS:
        if units == small and extent(values) > many:
            return values / size, large
    return values, units


def along(axis: Axis, array: xr.DataArray, dim: str) -> NDArray[Any]:
    """Label `axis` with `dim`, and give the position of each of its entries."""
    coordinate = array[dim]
    values, units = coordinate.to_numpy(), coordinate.attrs.get("units")
    if not is_ordered(array, dim):
        names, values, units = values, np.arange(len(values)), None
        step = math.ceil(len(names) / _MOST_TICKS)
        texts, is_across = list(map(plain, names[::step])), axis is axis.axes.xaxis
        turn = 90 * (is_across and len(texts) * max(map(len, texts)) > _LONGEST_LABEL)
        axis.set_ticks(values[::step], texts, rotation=turn, fontsize="small")
        if is_across:
            axis.axes.set_xlim(-0.5, len(names) - 0.5)
    elif values.dtype.kind == "M":
        axis.set_major_locator(locator := AutoDateLocator(maxticks=7))  # type: ignore[no-untyped-call]
        axis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    elif values.dtype.kind == "O" and abs(values[-1].year - values[0].year) > 2:
        values, units = coordinate.dt.decimal_year.to_numpy(), "year"
    elif values.dtype.kind == "O":
        values, units = elapsed_seconds(coordinate) / 86400, f"days since {values[0]}"
    elif values.dtype.kind == "m":
        values, units = values / np.timedelta64(1, "s"), "s"
    values, units = in_larger_units(values, units, np.ptp)
    if values.dtype.kind in "iu" and is_ordered(array, dim):
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    # An axis that a model did not name is called SITE_dim_N.
    axis.set_label_text(with_units(re.sub(r".*_dim_\d+$", "index", dim), units))
    return np.asarray(values)
