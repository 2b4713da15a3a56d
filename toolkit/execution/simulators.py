"""What calibration and emulation ask of a simulator: a table of parameters in, a Dataset out."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from mizzle.errors import DataError, listing

if TYPE_CHECKING:
    from distributed import Client

# The dimension along which runs lie, and the coordinate that says why each failed ("" if not).
RUN, FAILURE = "run", "failure"

Design: TypeAlias = xr.Dataset | pd.DataFrame | Mapping[str, Any]


@runtime_checkable
class Simulator(Protocol):
    def run(self, design: Design, *, client: "Client | None" = None) -> xr.Dataset:
        """Each output along `RUN`, laid out by `label_runs`. A failed run is NaN, not an error."""


def as_table(design: Design) -> xr.Dataset:
    """One variable for each parameter, with `RUN` as its first dimension.

    A number among a mapping's columns is repeated, and a Dataset's only dimension is its runs.
    """
    if isinstance(design, pd.DataFrame):
        columns = {str(name): (RUN, column.to_numpy()) for name, column in design.items()}
        table = xr.Dataset(columns, {RUN: design.index.to_numpy()})
    elif isinstance(design, xr.Dataset):
        table = design
        if RUN not in design.dims and len(design.dims) > 1:
            raise DataError(
                f"A design needs a dimension called {RUN!r}, but has {listing(design.dims)}."
            )
        if RUN not in design.dims and design.dims:
            table = design.rename({next(iter(design.dims)): RUN})
    else:
        arrays, runs = _in_one_order(design)
        if len({len(array) for array in arrays.values() if array.ndim}) > 1:
            sizes = (f"{name} has {len(a)}" for name, a in arrays.items() if a.ndim)
            raise DataError(f"Each parameter needs one value a run, but {listing(sizes)}.")
        table = xr.Dataset({name: (own_dims(name, a.ndim), a) for name, a in arrays.items()}, runs)
    if not table.data_vars:
        raise DataError("The design has no parameters.")
    for name, column in table.data_vars.items():
        if column.dtype.kind not in "fiub":
            raise DataError(f"Parameter {name!r} must hold numbers, not {column.dtype}.")
    count = table.sizes.get(RUN, 1)
    repeated = {n: c.expand_dims({RUN: count}) for n, c in table.items() if RUN not in c.dims}
    return table.assign(repeated).transpose(RUN, ...)


def _in_one_order(design: Mapping[str, Any]) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """The columns as arrays, with labelled ones in the order of the first; and its labels."""
    arrays = {name: np.asarray(column) for name, column in design.items()}
    indexes = {
        name: column.index if isinstance(column, pd.Series) else column.get_index(column.dims[0])
        for name, column in design.items()
        if isinstance(column, pd.Series | xr.DataArray) and column.ndim
    }
    first = next(iter(indexes.values()), None)
    for name, index in indexes.items():
        if first is not None and not index.equals(first):
            if not (index.is_unique and len(index) == len(first) and set(index) == set(first)):
                raise DataError(f"{name!r} has other labels than {next(iter(indexes))!r}.")
            arrays[name] = arrays[name][index.get_indexer(first)]
    return arrays, {} if first is None else {RUN: first.to_numpy()}


def own_dims(name: str, ndim: int) -> tuple[str, ...]:
    """Dimensions for an unlabelled array whose first axis is the runs."""
    return (RUN, *(f"{name}_dim_{axis}" for axis in range(ndim - 1)))[:ndim]


def label_runs(outputs: xr.Dataset, table: xr.Dataset, failures: list[str]) -> xr.Dataset:
    """`outputs`, with the parameters and each run's failure as coordinates along `RUN`.

    An output with one of their names is dropped if it only echoes it, and else gains "_output".
    """
    parameters = dict(table.variables)
    for name in outputs.data_vars.keys() & {*parameters, FAILURE}:
        output, given = outputs[name].to_numpy(), parameters.get(name)
        # Programs print only so many digits.
        echoes = given is not None and given.shape == output.shape
        if not (
            echoes and (np.isclose(output, np.asarray(given), 1e-4, 0) | np.isnan(output)).all()
        ):
            outputs = outputs.rename({name: f"{name}_output"})
    labelled = outputs.drop_vars(parameters, errors="ignore").assign_coords(parameters)
    return labelled.assign_coords({FAILURE: (RUN, np.array(failures, dtype=str))})
