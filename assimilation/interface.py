"""`assimilate`: cycling a model through observations."""

import json
import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xarray as xr

from mizzle.assimilation.choice import parse_method
from mizzle.assimilation.experiment import Estimated, Experiment
from mizzle.assimilation.method import Method
from mizzle.assimilation.noise import Uncertainty
from mizzle.assimilation.observed import Errors, Observations
from mizzle.assimilation.run import Run
from mizzle.assimilation.storing import InMemory, opened_store
from mizzle.assimilation.timing import Clock, as_times
from mizzle.assimilation.twin import Twin
from mizzle.dynamics.base import Dynamics
from mizzle.dynamics.inputs import Labelled
from mizzle.dynamics.simulation import simulate
from mizzle.errors import ConvergenceWarning, DataError, SettingsError
from mizzle.execution.checkpoints import CheckpointLike, Journal
from mizzle.execution.tensors import Placement
from mizzle.execution.workers import Workers
from mizzle.io.storage import PathLike, check_writable, discard_unfinished, load, provenance

if TYPE_CHECKING:
    from distributed import Client


def assimilate(
    dynamics: Dynamics,
    observations: Observations | Twin,
    method: str | Method = "letkf",
    *,
    error: Errors = None,
    initial: Labelled | xr.DataTree | None = None,
    spread: Uncertainty | None = None,
    spin_up: float = 0.0,
    start: Any = None,
    times: Any = None,
    params: Mapping[str, float] | None = None,
    estimate: Estimated = (),
    model_error: Uncertainty | None = None,
    background_check: float | None = 5.0,
    leads: int = 0,
    keep_members: bool = False,
    output: PathLike | None = None,
    attrs: Mapping[str, str] | None = None,
    seed: int | None = None,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float64",
    client: "Client | None" = None,
    checkpoint: CheckpointLike = None,
    progress: bool = False,
    **settings: Any,
) -> xr.DataTree:
    """Alternate forecasts of `dynamics` with analyses of `observations`.

    - `observations`: a Dataset or DataArray, one or more `Observed`, or a `Twin`.
    - `method`: a name or a settings object. Other keywords, such as `members`, are its `settings`.
    - `error`: the observations' deviation in their units: a number, a DataArray, or either by name.
      By default a Dataset's variable `<name>_error`.
    - `initial`: an ensemble, one state, or an earlier result. By default the model's own starts.
    - `spread`: noise added to those members: a deviation, one for each variable, or a `Noise`.
    - `start`, `spin_up`: the time at which cycling begins, and how long the members run before it.
    - `times`: of the analyses. By default each observed time.
    - `params`: values for parameters, in place of their defaults.
    - `estimate`: the names of parameters to carry in the state, or a mapping of those to priors.
    - `model_error`: noise added before each forecast, in the forms that `spread` takes.
    - `background_check`: an observation this many deviations from the forecast is rejected. None
      rejects nothing.
    - `leads`: also forecast this many cycles from each analysis, and score that.
    - `keep_members`: keep every member at every time, and not only the mean and the spread.
    - `output`: a file to stream the result to. It is then returned unread.
    - `attrs`: further attributes for the result.
    - `seed`, `device`, `dtype`, `client`, `checkpoint`, `progress`: as for `mz.infer`.

    The result has the groups `analysis`, `forecast`, `ensemble`, `diagnostics` and `observations`.
    """
    if not (background_check is None or (np.isreal(background_check) and background_check > 0)):
        raise SettingsError(f"background_check must be positive or None, not {background_check!r}.")
    if not isinstance(leads, int | np.integer) or leads < 0:
        raise SettingsError(f"leads is a number of cycles, so it cannot be {leads!r}.")
    journal, placement = Journal(checkpoint, seed), Placement.parse(dtype, device)
    key = journal.key
    if output is not None and check_writable(output) == journal.path:
        raise SettingsError("The output and the checkpoint need different names.")
    if output is not None and journal.path is not None:
        discard_unfinished(check_writable(output))
    experiment = Experiment(
        dynamics=dynamics,
        observations=observations,
        method=parse_method(method, settings),
        error=error,
        initial=as_dataset(initial),
        spread=spread,
        spin_up=spin_up,
        start=start,
        times=times,
        params=params,
        estimate=estimate,
        model_error=model_error,
    )
    with torch.no_grad(), placement.active():
        run = Run(
            experiment, background_check or math.inf, leads, keep_members, key, Workers(client)
        )
        about = {**run.about, **provenance(), **(attrs or {})}
        with opened_store(run.plans, run.dtype, about, output) as store:
            groups, outcome = run.cycle(store, journal, progress)
            store.finish(groups, outcome)
    if outcome["problems"]:
        warnings.warn(outcome["problems"], ConvergenceWarning, stacklevel=2)
    if isinstance(store, InMemory):
        return store.tree
    return load(output or "", lazily=True)  # type: ignore[no-any-return]


def forecast(dynamics: Dynamics, result: xr.DataTree, times: Any, **options: Any) -> xr.Dataset:
    """Every member of the last analysis in `result`, with its parameters, at the later `times`.

    `options` are those of `mz.simulate`.
    """
    ensemble = as_dataset(result)
    if not isinstance(ensemble, xr.Dataset) or "model_time" not in ensemble.attrs:
        raise DataError(
            "forecast goes on from a result of assimilate. For a state, use mz.simulate."
        )
    clock = Clock(ensemble["time"], dynamics.time_units, ensemble.attrs["model_time"])
    now = clock.numbers(ensemble["time"])
    later = clock.numbers(as_times(times, ensemble["time"], dynamics.time_units)).ravel()
    if not later.size or not later[0] > now:
        raise SettingsError(f"The times must follow the last analysis, at {ensemble['time'].data}.")
    ensemble = ensemble.drop_vars("time")
    estimated = {name: ensemble[name] for name in dynamics.parameters if name in ensemble}
    run = simulate(
        dynamics,
        np.append(now, later),
        {name: ensemble[name] for name in dynamics.variables},
        json.loads(ensemble.attrs["parameters"])
        | estimated
        | dict(options.pop("params", None) or {}),
        **options,
    )
    return run.isel(time=slice(1, None)).assign_coords(time=clock.labels(later))


def as_dataset(initial: Labelled | xr.DataTree | None) -> Labelled | None:
    """Of a whole result, its last ensemble. A lone time is that of the state."""
    if isinstance(initial, xr.DataTree):
        initial = initial.children.get("ensemble", initial).to_dataset()
    if isinstance(initial, xr.DataArray):
        raise DataError("The initial state must be a Dataset, or map each variable to its values.")
    if isinstance(initial, xr.Dataset) and initial.sizes.get("time") == 1:
        return initial.squeeze("time")
    return initial
