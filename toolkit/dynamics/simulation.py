"""`mz.simulate`: running dynamics to a Dataset."""

import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from mizzle.dynamics.base import Dynamics, State, require_dynamics
from mizzle.dynamics.clock import model_times, time_axis
from mizzle.dynamics.grid import Grid
from mizzle.dynamics.inputs import Batch, Labelled
from mizzle.dynamics.marching import legs_between
from mizzle.dynamics.recording import Recording
from mizzle.errors import SettingsError
from mizzle.execution.checkpoints import CheckpointLike, Journal
from mizzle.execution.digest import digest
from mizzle.execution.progress import Progress
from mizzle.execution.tensors import Placement
from mizzle.execution.workers import Workers
from mizzle.io.conventions import CONVENTIONS
from mizzle.io.options import as_list
from mizzle.io.storage import provenance
from mizzle.program.tracing import MAX_RESULT_BYTES
from mizzle.settings import positive_number

if TYPE_CHECKING:
    from distributed import Client

# A checkpoint knows the equations by single steps, at times throughout the run.
_STEPS_A_PROBE, _MOST_PROBES = 20, 64

logger = logging.getLogger(__name__)


def simulate(
    dynamics: Dynamics,
    times: xr.DataArray | ArrayLike,
    initial: Labelled | None = None,
    params: Labelled | None = None,
    *,
    members: int | None = None,
    spin_up: float = 0.0,
    variables: Sequence[str] | None = None,
    seed: int | None = None,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float64",
    client: "Client | None" = None,
    checkpoint: CheckpointLike = None,
    progress: bool = False,
) -> xr.Dataset:
    """Run a model, and keep its fields at each of `times`, with its parameters as coordinates.

    Further dimensions of `initial` or `params`, and `members`, make a batch of runs. In a batch, a
    run that blows up is NaN and is marked in `failed`.

    dynamics: the model.
    times: dates, or numbers in the model's units.
    initial: each variable's value, `spin_up` before the first time. Without it the model makes one.
    params: values in place of the defaults. A list makes a run for each of its values.
    members: that many runs, each with its own noise and random start.
    spin_up: how long to run, in the model's units, before the first time.
    variables: the variables and diagnostics to keep; by default all.
    seed, device, dtype, client, checkpoint, progress: as for `mz.infer`.
    """
    require_dynamics(dynamics, "simulate")
    spin_up = positive_number("spin_up", spin_up, or_zero=True)
    names = as_list(variables or dynamics.fields)
    dynamics.check_names(names, dynamics.fields, "variable")
    journal, placement = Journal(checkpoint, seed), Placement.parse(dtype, device)
    key = journal.key
    time = time_axis(times, dynamics.time_units)
    initial = dynamics.state_from(initial) if isinstance(initial, xr.Dataset) else initial
    batch = Batch.of(dynamics, initial, {} if params is None else params, members)
    _require_room(dynamics, names, batch.size * len(time), placement)

    clock = model_times(time, dynamics)
    with torch.no_grad(), placement.active():
        start = batch.initial_tensors(dynamics, key.child("initial").generator(placement.device))
        run = Recording(
            dynamics,
            _with_batch(dynamics, start, batch),
            batch.parameter_tensors(),
            [clock[0] - spin_up, *clock] if spin_up else clock,
            int(spin_up > 0),
            names,
            placement,
        )
        with journal.recording(lambda: _identity(run)):
            fields, failed = run.make(
                key.child("run"), Workers(client), Progress(progress, journal)
            )
    if failed.any():
        logger.warning(
            "%d of %d runs blew up, and are NaN. See `failed`.", failed.sum(), batch.size
        )
    attrs = {
        "Conventions": CONVENTIONS,
        "title": f"A run of {type(dynamics).__name__}",
        "model": type(dynamics).__name__,
        **({} if dynamics.dt is None else {"dt": dynamics.dt}),
        "spin_up": spin_up,
        "seed": key.seed,
        **provenance(),
    }
    return _labelled(dynamics, batch, time, fields, failed).assign_attrs(attrs)


def _identity(run: Recording) -> dict[str, Any]:
    dynamics, legs = run.dynamics, legs_between(run.times, run.dynamics.dt)
    count = min(max(sum(leg.steps for leg in legs) // _STEPS_A_PROBE, 2), _MOST_PROBES)
    times = np.linspace(run.times[0], run.times[-1] - legs[-1].dt, count).tolist() if legs else []
    probes = run.probe(run.start, times)
    arrays = np.ndarray | xr.DataArray | xr.Dataset
    inputs = {k: v for k, v in vars(dynamics).items() if isinstance(v, arrays) and k[0] != "_"}
    inputs |= {f"/{name}": forcing.data for name, forcing in dynamics.forcings.items()}
    return {
        "settings": digest(np.array(run.times), run.names, dynamics.dt, run.placement),
        "parameters": digest(run.params),
        "equations or initial state": probes,
        "inputs": digest(inputs),
    }


def _with_batch(dynamics: Dynamics, state: State, batch: Batch) -> State:
    if not batch.labels.dims:
        return state
    return {n: value.expand(batch.size, *dynamics.shape(n)) for n, value in state.items()}


def _require_room(dynamics: Dynamics, names: list[str], states: int, placement: Placement) -> None:
    size = states * sum(math.prod(dynamics.shape(n)) for n in names) * placement.dtype.itemsize
    if size > MAX_RESULT_BYTES:
        raise SettingsError(
            f"This run would keep {size / 2**30:,.1f} GiB; the limit is "
            f"{MAX_RESULT_BYTES // 2**30} GiB. Ask for fewer times, members or `variables`."
        )


def _labelled(
    dynamics: Dynamics, batch: Batch, time: xr.DataArray, fields: State, failed: Tensor
) -> xr.Dataset:
    labels, arrays, places = batch.labels, {}, dict(dynamics.grid.labels)
    for name, field in (batch.initial or {}).items():
        places = Grid.of(field, dynamics.variables[name].dims).labels | places
    mappings = [name for name, label in places.items() if "grid_mapping_name" in label.attrs]
    for name, values in fields.items():
        declared = dynamics.fields[name]
        given = batch.initial[name].attrs if batch.initial and name in batch.initial else {}
        array = values.cpu().numpy().reshape(len(time), *labels.shape, *dynamics.shape(name))
        kept = {k: given[k] for k in ("units", "long_name", "standard_name") if k in given}
        kept |= {"grid_mapping": mappings[0]} if mappings and len(declared.dims) > 1 else {}
        arrays[name] = xr.Variable(
            (*labels.dims, "time", *declared.dims),
            np.moveaxis(array, 0, labels.ndim),
            declared.attrs | kept,
        )
    if labels.dims:
        flags = failed.cpu().numpy().reshape(labels.shape)
        arrays["failed"] = xr.Variable(labels.dims, flags, {"long_name": "whether the run blew up"})
    coords: dict[Any, Any] = {name: label for name, label in places.items() if name not in arrays}
    coords |= {"time": time.variable, **labels.coords.variables}
    coords |= {dim: axis.variable for dim, axis in dynamics.grid.coords.items()}
    for name, value in batch.params.items():
        parameter = dynamics.parameters[name]
        attrs = {"long_name": parameter.meaning, "units": parameter.units}
        label = f"{name}_parameter" if name in arrays else name
        coords[label] = xr.Variable(value.dims, value.to_numpy(), attrs)
    return xr.Dataset(arrays, coords)
