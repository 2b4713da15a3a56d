"""`mz.simulate`: running dynamics to a Dataset."""

from collections.abc import Mapping

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike

from mizzle.dynamics.base import Dynamics
from mizzle.errors import DataError, ModelError, listing
from mizzle.execution.tensors import Value, as_floats
from mizzle.io.times import elapsed_seconds
from mizzle.program.labels import Axes


def simulate(
    dynamics: Dynamics,
    initial: Mapping[str, Value] | xr.Dataset,
    times: xr.DataArray | ArrayLike,
    params: Mapping[str, float] | None = None,
) -> xr.Dataset:
    """Step `dynamics` from `initial` through `times`, which are seconds or dates.

    The first time is that of `initial`. Parameters that are not given take their defaults.
    """
    params = dict(params or {})
    for name, parameter in dynamics.parameters.items():
        low, high = parameter.bounds
        if not low <= params.setdefault(name, parameter.default) <= high:
            raise ModelError(
                f"{name} = {params[name]:g} {parameter.units} is outside its bounds, {low:g} to "
                f"{high:g}. Its default is {parameter.default:g}."
            )
    lacking = [name for name in dynamics.variables if name not in initial]
    if lacking:
        raise DataError(f"The initial state lacks {listing(lacking)}. It has {listing(initial)}.")

    axes = Axes()
    axes.declare(dynamics.grid.coords, "The grid")
    state = {}
    for name, dims in dynamics.variables.items():
        value, owner = initial[name], f"The initial {name!r}"
        state[name] = (
            axes.align(value, dims, owner) if isinstance(value, xr.DataArray) else as_floats(value)
        )
        axes.require_shape(dims, state[name].shape, owner)

    time = xr.DataArray(
        np.asarray(times), dims="time", name="time", attrs=dict(getattr(times, "attrs", {}))
    )
    if time.dtype.kind in "fiu":
        time.attrs.setdefault("units", "s")
    with torch.no_grad():
        states = dynamics.rollout(state, params, elapsed_seconds(time).tolist())
    variables = {
        name: (
            ("time", *dims),
            states[name].cpu().numpy(),
            dict(getattr(initial[name], "attrs", {})),
        )
        for name, dims in dynamics.variables.items()
    }
    return xr.Dataset(variables, {"time": time, **dynamics.grid.coords}, attrs=params)
