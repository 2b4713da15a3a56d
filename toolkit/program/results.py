"""Turning batched site values into labelled datasets."""

from typing import Any

import numpy as np
import xarray as xr

from mizzle.errors import ModelError
from mizzle.execution.batching import Rows
from mizzle.program.tracing import Program


def to_dataset(program: Program, values: Rows, shape: tuple[int, ...] = ()) -> xr.Dataset:
    """The sites in `values`. With a `shape`, their first axis splits into chain and draw."""
    leading = ("chain", "draw")[: len(shape)]
    coordinates: dict[str, Any] = {k: np.arange(n) for k, n in zip(leading, shape, strict=True)}
    variables = {}
    for name, value in values.items():
        site = program.sites[name]
        dims = site.dims or tuple(f"{name}_dim_{axis}" for axis in range(site.value.ndim))
        coordinates |= program.context.axes.coordinates(dims)
        array = value.detach().cpu().contiguous().numpy().reshape(shape + site.value.shape)
        variables[name] = (leading + dims, array, {"units": site.units} if site.units else {})
    return xr.Dataset(variables, coordinates)


def observed_data(program: Program) -> xr.Dataset:
    observed = program.context.observed
    names = [name for name in program.names("observed") if not observed[name].computed]
    return to_dataset(program, {name: observed[name].value.clone() for name in names})


def check_names(program: Program) -> None:
    """Refuse before a fit what a dataset could not hold after it."""
    for site in program.sites.values():
        for dim in site.dims or ():
            if dim in program.sites:
                raise ModelError(f"{dim!r} names both a site and a dimension. Rename one of them.")
