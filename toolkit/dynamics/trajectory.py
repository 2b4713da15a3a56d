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
from mizzle.dynamics.observing import Observation, own_fields, placed
from mizzle.dynamics.residuals import Residuals
from mizzle.dynamics.stability import step_problems
from mizzle.errors import DataError, ModelError, SettingsError, choices
from mizzle.execution.tensors import Value, as_floats, as_tensor
from mizzle.program.primitives import factor, sample
from mizzle.program.run import Model, current_run

Uncertain: TypeAlias = Value | dist.Distribution
_CORRELATION = dist.Beta(1.0, 2.0)


def trajectory_model(
    dynamics: Dynamics,
    observations: xr.Dataset | xr.DataArray,
    *,
    initial: Mapping[str, Uncertain] | xr.Dataset | None = None,
    unknown: Sequence[str] | None = None,
    params: Mapping[str, float] | None = None,
    error: Mapping[str, Uncertain] | Uncertain | None = None,
) -> Model:
    """A model for `mz.infer`: `observations` are the fields of one run, plus Gaussian errors.

    dynamics: the model, which must not be stochastic.
    observations: its variables or diagnostics, under its names. They lie on its grid, or at places
        to which it is interpolated. NaN is missing.
    initial: a value or a prior for each variable, at the first observed time. One that is left out
        is fitted, as `initial_NAME`, if it is observed on the grid.
    unknown: the parameters to fit, with their declared priors; by default all but `params`.
    params: values for parameters that are not fitted, in place of their defaults.
    error: the deviation of independent errors, in the model's units, or a prior for it: one for all
        fields, or one for each by name. By default it is fitted, as `NAME_error`, and so is the
        errors' correlation from one time to the next, as `NAME_error_correlation`.
    """
    require_dynamics(dynamics, "trajectory_model")
    observations = own_fields(dynamics, observations)
    if dynamics.noisy:
        raise ModelError(
            f"{type(dynamics).__name__} is stochastic, so one run need not follow the data. "
            "Use mz.statistics_model, or a filter's likelihood from mizzle.assimilation."
        )
    observed, time = placed(dynamics, observations)
    clock = model_times(time, dynamics)
    names, values = split_parameters(dynamics, unknown, params or {})
    starts = _starts(dynamics, {} if initial is None else initial, observed)
    stated = _stated_errors(error, observed, observations)
    errors = {
        name: stated.get(name, dist.LogNormal(math.log(_spread(seen.values) / 10), 2.0))
        for name, seen in observed.items()
    }
    residuals = {name: Residuals(seen.values, clock) for name, seen in observed.items()}
    axes = {
        name: {d: dynamics.grid.coords[d] for d in v.dims} for name, v in dynamics.fields.items()
    }
    units = {name: field.units for name, field in dynamics.fields.items()}
    units |= {name: seen.units for name, seen in observed.items()}

    def resolve(site: str, value: Any, dims: Any, units: str | None) -> Any:
        is_prior = isinstance(value, dist.Distribution)
        return sample(site, value, dims=dims or None, units=units) if is_prior else value

    def review(draw: Mapping[str, Tensor]) -> list[str]:
        """Too long a step, or too small an error, gives a fit that looks too good."""
        drawn = dynamics.complete(values | {name: draw.get(name, values[name]) for name in names})
        start = {name: draw.get(f"initial_{name}", value) for name, value in starts.items()}
        scales = {name: draw.get(f"{name}_error", value) for name, value in errors.items()}
        if any(isinstance(v, dist.Distribution) for v in (*start.values(), *scales.values())):
            return []  # They were conditioned, so the draw does not have them.
        fields = dynamics.rollout(start, drawn, clock, names=observed)
        problems = step_problems(dynamics, start, drawn, clock, fields, scales)
        for name in stated:
            expected = observed[name].expected(fields[name])
            problems += residuals[name].problems(name, expected, as_tensor(scales[name]))
        return problems

    def model() -> None:
        current_run().context.reviews[model] = review
        drawn = values | (dynamics.sample_parameters(*names) if names else {})
        start = {n: resolve(f"initial_{n}", v, axes[n], units[n]) for n, v in starts.items()}
        scales = {n: resolve(f"{n}_error", v, None, units[n]) for n, v in errors.items()}
        fields = dynamics.rollout(start, drawn, clock, names=observed)
        for name, seen in observed.items():
            expected, scale = seen.expected(fields[name]), scales[name]
            sample(name, dist.Normal(expected, scale), seen.values, seen.dims, seen.units)
            if name not in stated and len(residuals[name].later):
                correlation = sample(f"{name}_error_correlation", _CORRELATION, units="1")
                factor(f"{name}_memory", residuals[name].correction(expected, scale, correlation))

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


def _stated_errors(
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
    return {name: value for name, value in given.items() if value is not None}


def _spread(values: NDArray[np.float64]) -> float:
    return float(np.nanstd(values)) or float(np.nanmax(np.abs(values))) or 1.0
