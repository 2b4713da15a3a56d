"""Any dynamics as a probabilistic program, fitted to one observed trajectory."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from torch import Tensor

from mizzle import dist
from mizzle.dynamics.base import Dynamics, require_dynamics
from mizzle.dynamics.clock import model_times
from mizzle.dynamics.inputs import checked_fields, checked_parameters
from mizzle.dynamics.stability import step_problems
from mizzle.errors import DataError, ModelError, SettingsError, choices, listing
from mizzle.execution.tensors import Value, as_floats
from mizzle.io.units import convert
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
    error: Mapping[str, Uncertain] | float | None = None,
) -> Model:
    """A model for `mz.infer`: `observations` are the fields of one run, plus independent errors.

    The `unknown` parameters, or all but those in `params`, have their declared priors. `initial`
    gives each variable, at the first observed time, a value or a prior. One that it leaves out is
    fitted if it is observed. `error` gives each observed field a deviation or a prior for one, and
    is fitted by default.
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
    observed, time = _observed_fields(dynamics, observations)
    clock, fixed = model_times(time, dynamics.time_units), dict(params or {})
    unknown = [unknown] if isinstance(unknown, str) else unknown
    names = [n for n in dynamics.parameters if n not in fixed] if unknown is None else [*unknown]
    dynamics.check_names(names, dynamics.parameters, "parameter")
    if both := [name for name in names if name in fixed]:
        raise SettingsError(f"These parameters are both fixed and unknown: {listing(both)}.")
    values = {name: float(value) for name, value in checked_parameters(dynamics, fixed).items()}
    starts = _starts(dynamics, {} if initial is None else initial, observed)
    errors = _errors(error, observed, observations)
    axes = {
        name: {d: dynamics.grid.coords[d] for d in v.dims} for name, v in dynamics.fields.items()
    }
    units = {
        # A model without units carries a field in any.
        name: field.units if field.units != "1" or name not in observed else None
        for name, field in dynamics.fields.items()
    }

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
        for name, data in observed.items():
            dims = {str(time.name): time, **axes[name]}
            sample(name, dist.Normal(fields[name], scales[name]), data, dims, units[name])

    return model


def _observed_fields(
    dynamics: Dynamics, observations: xr.Dataset
) -> tuple[dict[str, xr.DataArray], xr.DataArray]:
    """The model's fields among `observations`, in its units and in order of time; and that time."""
    names = [name for name in dynamics.fields if name in observations.data_vars]
    if not names:
        raise DataError(
            f"None of the observed variables ({listing(observations.data_vars)}) is a field of "
            f"{type(dynamics).__name__} ({listing(dynamics.fields)}). Rename those that are."
        )
    others = {d for n in names for d in observations[n].dims if d not in dynamics.fields[n].dims}
    if len(others) != 1 or not others <= observations.coords.keys():
        raise DataError(
            "Beside the model's grid, the observations need one dimension, with the times as its "
            f"coordinate. They have: {listing(others) or 'none'}."
        )
    (dim,) = others
    observed = {}
    for name in names:
        array, units = (
            observations[name].sortby(dim).transpose(dim, ...),
            dynamics.fields[name].units,
        )
        if units != "1":
            stated = str(array.attrs.get("units") or units)
            values = convert(as_floats(array), stated, units, f"Variable {name!r}")
            array = array.copy(data=values).assign_attrs(units=units)
        if array.isnull().all():
            raise DataError(f"Every observation of {name!r} is missing.")
        observed[name] = array
    return observed, array[dim]


def _starts(
    dynamics: Dynamics,
    initial: Mapping[str, Uncertain] | xr.Dataset,
    observed: Mapping[str, xr.DataArray],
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
        elif name in observed:
            starts[name] = _prior_of_start(dynamics, name, observed[name])
        else:
            raise SettingsError(
                f"{name!r} is not observed, so `initial` must give its value or its prior at the "
                "first observed time."
            )
    return starts


def _prior_of_start(dynamics: Dynamics, name: str, observed: xr.DataArray) -> dist.Distribution:
    """About the first observation, and as wide as all of them together, so that it adds little."""
    first = observed[0].reset_coords(drop=True)
    variable = dynamics.variables[name]
    labels = {dim: dynamics.grid.coords[dim] for dim in variable.dims if dim in observed.coords}
    first = first.reindex(labels).fillna(observed.mean().item()).drop_attrs()
    low, high = variable.bounds
    if math.isinf(low) and math.isinf(high):
        return dist.Normal(first, 2 * _spread(observed))
    return dist.TruncatedNormal(first, 2 * _spread(observed), low, high)


def _errors(
    error: Mapping[str, Uncertain] | float | None,
    observed: Mapping[str, xr.DataArray],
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
        if not (
            value is None or isinstance(value, dist.Distribution) or np.all(as_floats(value) > 0)
        ):
            raise SettingsError(f"The error of {name!r} must be positive, not {value!r}.")
        if np.ndim(value) and not isinstance(value, xr.DataArray):
            if np.shape(value) != unsorted[name].shape:
                raise SettingsError(f"The error of {name!r} needs its shape, or labels of its own.")
            given[name] = xr.DataArray(value, unsorted[name].coords, unsorted[name].dims)
    return {
        name: dist.LogNormal(math.log(_spread(array) / 10), 2.0)
        if given.get(name) is None
        else given[name]
        for name, array in observed.items()
    }


def _spread(array: xr.DataArray) -> float:
    return float(array.std()) or float(abs(array).max()) or 1.0
