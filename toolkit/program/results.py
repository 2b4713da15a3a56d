"""Turning batched site values into labelled datasets."""

import os
from typing import Any

import numpy as np
import torch
import xarray as xr

from mizzle.errors import DataError, ModelError
from mizzle.execution.batching import Rows
from mizzle.program.layout import repeated
from mizzle.program.run import Run
from mizzle.program.tracing import Program


def to_dataset(program: Program, values: Rows, shape: tuple[int, ...] = ()) -> xr.Dataset:
    """The sites in `values`. With a `shape`, their first axis splits into chain and draw."""
    leading = ("chain", "draw")[: len(shape)]
    coordinates: dict[str, Any] = {k: np.arange(n) for k, n in zip(leading, shape, strict=True)}
    variables = {}
    for name, value in values.items():
        site = program.sites[name]
        own_shape = tuple(value.shape[1:] if shape else value.shape)
        dims = (site.dims or tuple(f"{name}_dim_{i}" for i in range(site.value.ndim)))[
            : len(own_shape)
        ]
        coordinates |= program.context.axes.coordinates(dims)
        array = value.detach().cpu().contiguous().numpy().reshape(shape + own_shape)
        variables[name] = (leading + dims, array, {"units": site.units} if site.units else {})
    return xr.Dataset(variables, coordinates)


def observed_data(program: Program) -> xr.Dataset:
    observed = program.context.observed
    names = [name for name in program.names("observed") if not observed[name].computed]
    return to_dataset(program, {name: observed[name].value.clone() for name in names})


def pointwise_log_likelihood(
    program: Program, values: Rows, shape: tuple[int, int], params: Rows
) -> xr.Dataset:
    """The log density of each observation for each draw; zero where it is missing."""
    names = program.names("observed")
    if not names:
        raise ModelError("The model observes no site, so it has no pointwise log likelihood.")
    count = shape[0] * shape[1]
    given = {name: values[name] for name in program.names("latent")} | repeated(params, count)

    def run_row(row: Rows) -> Run:
        return program.run(values=row, fixed=True, score=True)

    with torch.no_grad():
        scores = program.collect(names, run_row, given, count, "log_prob")
    return to_dataset(program, scores, shape).drop_attrs()


def require_fit(fit: object, caller: str) -> None:
    if "posterior" not in getattr(fit, "children", ()):
        hint = " Open a file with mz.load first." if isinstance(fit, str | os.PathLike) else ""
        raise DataError(f"{caller} takes a result of mz.infer, with a group 'posterior'.{hint}")


def check_names(program: Program) -> None:
    """Refuse before a fit what a dataset could not hold after it."""
    for site in program.sites.values():
        for dim in site.dims or ():
            if dim in program.sites:
                raise ModelError(f"{dim!r} names both a site and a dimension. Rename one of them.")
