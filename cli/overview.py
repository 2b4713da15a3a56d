"""A posterior as a table of text that a person can take in, for the terminal and the report."""

import math
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mizzle.inference.tables import summary

_VALUES = ("mean", "sd", "5%", "50%", "95%")
_DIAGNOSTICS = {"ess": ".0f", "ess_bulk": ".0f", "ess_tail": ".0f", "r_hat": ".3f"}
# Beside single numbers, an array that does not fit gets this many rows.
_FEW = 4


def overview(draws: xr.Dataset, attrs: dict[Any, Any], rows: int) -> tuple[pd.DataFrame, str]:
    """Up to `rows` rows of `mz.summary`, scalars first, and a sentence on any that are left out.

    `attrs` are the fit's. Only the rows that are shown are read.
    """
    count = draws.sizes["chain"] * draws.sizes["draw"]
    sizes = {name: v.size // count for name, v in draws.data_vars.variables.items() if v.size}
    whole, most = sum(sizes.values()), rows
    if whole > rows:
        most = _FEW if 1 in sizes.values() else max(rows // len(sizes), _FEW)
    root = xr.Dataset(
        attrs={key: attrs[key] for key in ("point_estimate", "r_hat") if key in attrs}
    )
    parts = []
    for name in sorted(sizes, key=lambda name: sizes[name] > 1):
        if not (left := min(rows, most)):
            break
        array = draws[name].transpose("chain", "draw", ...)
        for dim in reversed(array.dims[2:]):
            array = array.head({dim: left})
            left //= array.sizes[dim]
            if array[dim].dtype.kind == "f":
                array = array.assign_coords({dim: [f"{x:.7g}" for x in array[dim].to_numpy()]})
        parts.append(summary(xr.DataTree.from_dict({"/": root, "posterior": array.to_dataset()})))
        rows -= len(parts[-1])
    table = pd.concat(parts).apply(_as_text, axis=1) if parts else pd.DataFrame()
    note = f"Showing {len(table):,} of {whole:,} rows; mz.summary has them all."
    return table, note * (len(table) < whole)


def _as_text(row: "pd.Series[float]") -> "pd.Series[str]":
    """With as many digits as the row's spread deserves, however large its values."""
    spreads = [row["sd"], (row["95%"] - row["5%"]) / 3] if "sd" in row else []
    spread = min((s for s in spreads if 0 < s < math.inf), default=0.0)

    def text(column: object, value: float) -> str:
        if isinstance(value, str) or np.isnan(value):
            return value if isinstance(value, str) else "-"
        if column not in _VALUES or not spread or math.isinf(value):
            return format(value, _DIAGNOSTICS.get(str(column), ".6g"))
        # Past 12 digits, a spread is only rounding.
        last = math.floor(math.log10(max(spread, 1e-10 * abs(row["50%"])))) - 2
        if -6 < last < 4:
            return f"{round(value, -last) + 0.0:.{max(-last, 0)}f}"
        return f"{value:.{max(math.floor(math.log10(abs(value) or spread)) - last, 0)}e}"

    return pd.Series({column: text(column, value) for column, value in row.items()})
