"""What the plots share: panels, labels, axes, and a bound on what is drawn."""

import math
from collections.abc import Hashable, Iterable, Sequence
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
MOST_PANELS = 12
_LONGEST_LABEL, _MOST_TICKS = 44, 30


def panels(
    count: int,
    figure: FigureBase | None,
    size: tuple[float, float] = (2.8, 2.2),
    columns: int = 4,
) -> tuple[FigureBase, list[Axes]]:
    """Rows of axes that each take `size` inches, in a new figure unless one is given."""
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    figure = figure or Figure((size[0] * columns + 0.4, size[1] * rows + 0.2), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def plain(text: object) -> str:
    """Short enough to leave room for the axes, and never read as mathematics."""
    line, half = " ".join(str(text).split()), _LONGEST_LABEL // 2
    return (line if len(line) <= 2 * half else f"{line[:half]}…{line[-half:]}").replace("$", r"\$")


def with_units(name: object, units: object) -> str:
    return plain(name) if str(units or "1") == "1" else f"{plain(name)} ({plain(units)})"


def label(array: xr.DataArray) -> str:
    return with_units(array.name, array.attrs.get("units"))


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


def along(axis: Axis, array: xr.DataArray, dim: str) -> NDArray[Any]:
    """Label `axis` with `dim`, and give the position of each of its entries."""
    coordinate = array[dim]
    values, units = coordinate.to_numpy(), coordinate.attrs.get("units")
    if not is_ordered(array, dim):
        names, values, units = values, np.arange(len(values)), None
        step, turn = math.ceil(len(names) / _MOST_TICKS), 90 * (axis is axis.axes.xaxis)
        axis.set_ticks(values[::step], map(plain, names[::step]), rotation=turn, fontsize="small")
    elif values.dtype.kind == "M":
        axis.set_major_locator(locator := AutoDateLocator(maxticks=7))  # type: ignore[no-untyped-call]
        axis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    elif values.dtype.kind in "Om":
        values, units = elapsed_seconds(coordinate) / 86400, f"days since {values[0]}"
    elif units == "m" and np.ptp(values) > 1e4:
        values, units = values / 1e3, "km"
    elif values.dtype.kind in "iu":
        axis.set_major_locator(MaxNLocator("auto", integer=True))
    axis.set_label_text(with_units(dim, units))
    return values
