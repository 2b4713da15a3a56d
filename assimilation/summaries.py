"""A result in one table. It needs no torch, so that a report is quick to start."""

import pandas as pd
import xarray as xr

from mizzle.errors import DataError, SettingsError


def summary(result: xr.DataTree, skip: int = 0) -> pd.DataFrame:
    """Total counts and time-mean scores of `result` after `skip` cycles, by field and source."""
    if not isinstance(result, xr.DataTree) or not {"diagnostics", "observations"} <= set(result):
        raise DataError("summary takes the result of assimilate.")
    cycles = result["diagnostics"]["time"].size
    if not 0 <= skip < cycles:
        raise SettingsError(f"There are {cycles:,} cycles, so {skip!r} cannot be skipped.")
    rows: dict[str, pd.Series[float]] = {}
    for group in ("diagnostics", "observations", "leads"):
        for name, table in result[group].data_vars.items() if group in result else ():
            if "rank" in table.dims or not {"variable", "source"} & set(table.dims):
                continue
            later = table[skip:] if "time" in table.dims else table.expand_dims("time")
            value = later.sum("time") if table.dtype.kind == "i" else later.mean("time")
            if "lead" in value.dims:
                rows |= {f"{name} at lead {int(v['lead'])}": v.to_series() for v in value}
            else:
                rows[str(name)] = value.to_series()
    return pd.DataFrame(rows).T.dropna(how="all")
