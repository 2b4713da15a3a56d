"""Any dynamics as a probabilistic program, fitted to one observed trajectory."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle import dist
from mizzle.dynamics.base import Dynamics, Variable, require_dynamics
from mizzle.dynamics.clock import model_times
from mizzle.dynamics.inputs import checked_fields, split_parameters
from mizzle.dynamics.observing import Observation, observed_fields
from mizzle.dynamics.stability import step_problems
from mizzle.errors import DataError, ModelError, SettingsError, choices
from mizzle.execution.tensors import Value, as_floats
from mizzle.program.primitives import sample
from mizzle.program.run import Model, current_run

Uncertain: TypeAlias = Value | dist.Distribution


def trajectory_model(
    dynamics: Dynamics,
    observations: xr.Dataset | xr.DataArray,
    *,
    initial: Mapping[str, Uncertain] | xr.Dataset | None = None,
    unknown: Sequence[str] | None = None,
    params: Mapping[str, float] | None = None,
    error: Mapping[str, Uncertain] | Uncertain | None = None,
) -> Model:
    """A model for `mz.infer`: `observations` are the fields of one run, plus independent errors.

    dynamics: the model, which must not be stochastic.
    observations: its variables or diagnostics, under its names. They lie on its grid, or at places
        to which it is interpolated. NaN is missing.
    initial: a value or a prior for each variable, at the first observed time. One that is left out
        is fitted, as `initial_NAME`, if it is observed on the grid.
    unknown: the parameters to fit, with their declared priors; by default all but `params`.
    params: values for parameters that are not fitted, in place of their defaults.
    error: the deviation of the errors, in the model's units, or a prior for it: one for all fields,
        or one for each by name. By default it is fitted, as `NAME_error`.
    """
    require_dynamics(dynamics, "trajectory_model")
    if isinstance(observations, xr.DataArray) and observations.name is not None:
        observations = observations.to_dataset()
    if not isinstance(observations, xr.Dataset):
        raise DataError("The observations must be a Dataset, or a DataArray with a name.")
    if dynamics.noisy:
        raise ModelError(
            f"{type(dynamics).__name__} is stochastic, so one run need not follow the data. "
            "Use mz.statistics_model, or a filter's likelihood from mizzle.assimilation."
        )
    observed, time = observed_fields(dynamics, observations)
    clock = model_times(time, dynamics)
    names, values = split_parameters(dynamics, unknown, params or {})
    starts = _starts(dynamics, {} if initial is None else initial, observed)
    errors = _errors(error, observed, observations)
    axes = {
        name: {d: dynamics.grid.coords[d] for d in v.dims} for name, v in dynamics.fields.items()
    }
    units = {name: field.units for name, field in dynamics.fields.items()}
    units |= {name: seen.units for name, seen in observed.items()}

    def resolve(site: str, value: Any, dims: Any, units: str | None) -> Any:
        is_prior = isinstance(value, dist.Distribution)
        return sample(site, value, dims=dims or None, units=units) if is_prior else value

    def review(draw: Mapping[str, Tensor]) -> list[str]:
        """A step that is too long gives a good fit to the wrong equations."""
        drawn = dynamics.complete(values | {name: draw.get(name, values[name]) for name in names})
        start = {name: draw.get(f"initial_{name}", value) for name, value in starts.items()}
        scales = {name: draw.get(f"{name}_error", value) for name, value in errors.items()}
        if any(isinstance(v, dist.Distribution) for v in (*start.values(), *scales.values())):
            return []  # They were conditioned, so the draw does not have them.
        return step_problems(dynamics, start, drawn, clock, scales)

    def model() -> None:
        current_run().context.reviews[model] = review
        drawn = values | (dynamics.sample_parameters(*names) if names else {})
        start = {n: resolve(f"initial_{n}", v, axes[n], units[n]) for n, v in starts.items()}
        scales = {n: resolve(f"{n}_error", v, None, units[n]) for n, v in errors.items()}
        fields = dynamics.rollout(start, drawn, clock, names=observed)
        for name, seen in observed.items():
            expected = dist.Normal(seen.expected(fields[name]), scales[name])
            sample(name, expected, seen.values, seen.dims, seen.units)

    return model


def _starts(
    dynamics: Dynamics,
    initial: Mapping[str, Uncertain] | xr.Dataset,
    observed: Mapping[str, Observation],
) -> dict[str, Any]:
    priors = {str(n): v for n, v in initial.items() if isinstance(v, dist.Distribution)}
    dynamics.check_names(priors, dynamics.variables, "variable")
    given: Any = {n: v for n, v in initial.items() if n not in priors} if priors else initial
    known, starts = checked_fields(dynamics, given, whole=False), {}
    for name, variable in dynamics.variables.items():
        if name in known and known[name].dims != variable.dims:
            raise DataError(
                f"The initial {name!r} has dims {known[name].dims}, not {variable.dims}."
            )
        if name in known or name in priors:
            starts[name] = priors[name] if name in priors else known[name].to_numpy()
        elif name in observed and observed[name].operator is None:
            starts[name] = _prior_of_start(variable, observed[name].values)
        else:
            raise SettingsError(
                f"{name!r} is not observed{' on the grid' * (name in observed)}, so `initial` must "
                "give its value or its prior at the first observed time."
            )
    return starts


def _prior_of_start(variable: Variable, observed: NDArray[np.float64]) -> dist.Distribution:
    """About the first observation, and as wide as all of them together, so that it adds little."""
    first = np.where(np.isnan(observed[0]), np.nanmean(observed), observed[0])
    low, high = variable.bounds
    if math.isinf(low) and math.isinf(high):
        return dist.Normal(first, 2 * _spread(observed))
    return dist.TruncatedNormal(first, 2 * _spread(observed), low, high)


def _errors(
    error: Mapping[str, Uncertain] | Uncertain | None,
    observed: Mapping[str, Observation],
    unsorted: xr.Dataset,
) -> dict[str, Any]:
    given: dict[str, Any] = (
        dict(error) if isinstance(error, Mapping) else dict.fromkeys(observed, error)
    )
    for name, value in given.items():
        if name not in observed:
            raise SettingsError(
                f"`error` names {name!r}, which is not observed. {choices(name, observed)}"
            )
        if np.ndim(value) and not isinstance(value, xr.DataArray):
            if np.shape(value) != unsorted[name].shape:
                raise SettingsError(f"The error of {name!r} needs its shape, or labels of its own.")
            value = unsorted[name].copy(data=as_floats(value)).drop_attrs(deep=False)
        if isinstance(value, xr.DataArray):
            given[name] = observed[name].deviations(value)
        elif not (value is None or isinstance(value, dist.Distribution) or as_floats(value) > 0):
            raise SettingsError(f"The error of {name!r} must be positive, not {value!r}.")
    return {
        name: dist.LogNormal(math.log(_spread(seen.values) / 10), 2.0)
        if given.get(name) is None
        else given[name]
        for name, seen in observed.items()
    }


def _spread(values: NDArray[np.float64]) -> float:
    return float(np.nanstd(values)) or float(np.nanmax(np.abs(values))) or 1.0
