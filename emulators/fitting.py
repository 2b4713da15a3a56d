"""From an ensemble to an emulator."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from mizzle.emulators.alignment import spread_over
from mizzle.emulators.emulator import Emulator
from mizzle.emulators.ensemble import Container, read_outputs
from mizzle.emulators.failures import model_failures
from mizzle.emulators.inputs import Inputs
from mizzle.emulators.learning import as_given, learn, spread_rows
from mizzle.emulators.options import MIN_RUNS, Options
from mizzle.emulators.outputs import (
    Encoded,
    Output,
    alone,
    cells_of,
    complete_runs,
    encode,
    is_field,
    varies,
)
from mizzle.emulators.regression import Regression, regress, require_room
from mizzle.emulators.tables import Table, as_numbers, matching_rows, read_parameters
from mizzle.emulators.tasks import Tasks, running
from mizzle.errors import DataError, SettingsError, choices
from mizzle.execution.digest import digest
from mizzle.execution.simulators import RUN
from mizzle.execution.tensors import Placement

_MOST_PARAMETERS = 1000

logger = logging.getLogger(__name__)


def fit_emulator(parameters: Any, outputs: Any, options: Options, **how: Any) -> Emulator:
    """`how` may have a `client`, a `checkpoint` and `progress`."""
    table = read_parameters(parameters)
    runs, container = read_outputs(outputs, table)
    noise = _in_order(options.noise, table, getattr(outputs, "index", None), runs)
    options = options.model_copy(update={"noise": noise})

    def identify() -> dict[str, str]:
        settings = {**dict(options), "device": str(options.device)}
        return {"data": digest(table.values, table.names, runs), "settings": digest(settings)}

    with running(identify, **how) as tasks:
        emulator = fit_runs(table, runs, container, options, tasks)
    for note in emulator.notes:
        logger.warning("%s", note)
    return emulator


@torch.no_grad()
def fit_runs(
    table: Table,
    runs: xr.Dataset,
    container: Container,
    options: Options,
    tasks: Tasks,
    held_out: Tensor | None = None,
) -> Emulator:
    """The outputs of the runs at the places `held_out` are not used."""
    device = Placement.parse("float64", options.device).device
    options = options.model_copy(update={"device": device})
    if table.values.shape[1] > _MOST_PARAMETERS:
        raise DataError(
            f"There are {table.values.shape[1]:,} parameters, and the limit is "
            f"{_MOST_PARAMETERS:,}. Are the table's rows and columns the other way round?"
        )
    failed = _failed_runs(runs, options)
    used = ~failed & ~_repeats(table.values, runs, options)
    if held_out is not None:
        used[held_out] = False
    if (count := int(used.sum())) < (MIN_RUNS if options.optimize else 1):
        raise DataError(
            f"Too few runs: an emulator needs {MIN_RUNS} different ones that worked, and has "
            f"{count} sample{'s' * (count != 1)} ({int(failed.sum())} failed, and "
            f"{int((~failed & ~used).sum())} are repeats)."
        )
    inputs = Inputs.of(table, device, simplify=options.optimize)
    parts: list[Encoded] = []
    for name, array in runs.items():
        first = sum(part.values.shape[1] for part in parts)
        parts.append(encode(array, given_noise(options, runs, str(name)), first, options, used))
    values = torch.cat([part.values for part in parts], 1)
    outputs = tuple(part.output for part in parts)
    if all(output.offset.isnan().all() for output in outputs):
        raise DataError(f"Too few runs: no output has a value in {MIN_RUNS} of them.")
    require_room(count, values.shape[1], options)
    given = [part.deviations for part in parts if part.deviations is not None]
    deviations = torch.cat(given, 1) if given else None

    everywhere = inputs.unit(inputs.design)
    seen, lengths = inputs.seen_by(options.kernel)
    regression = None
    if values.shape[1]:
        unit = everywhere[used]
        if options.optimize:
            chosen = learn(unit, values, deviations, seen, options, tasks)
        else:
            chosen = as_given(values, inputs.span[inputs.free], seen, lengths, options)
        regression = regress(
            unit, values, deviations, chosen, options, alone(outputs), tasks.workers
        )
        outputs = tuple(_with_checked_truncation(o, regression, used) for o in outputs)
    return Emulator(
        options,
        inputs,
        outputs,
        container,
        np.asarray(pd.RangeIndex(len(failed)) if table.index is None else table.index),
        failed,
        used,
        values,
        deviations,
        regression,
        model_failures(everywhere, failed, options) if held_out is None else None,
    )


def _with_checked_truncation(output: Output, regression: Regression, used: Tensor) -> Output:
    """Scale the truncation error until 95% intervals hold a little over that of left-out cells.

    A few odd runs have most of that error, so its plain variance is too wide for the others.
    """
    if not len(output.leftovers):
        return output
    columns, device = output.columns, used.device
    rows = torch.nonzero(regression.left_out_mean[:, columns[0]].isfinite())[:, 0]
    rows = rows[spread_rows(len(rows), 200, device)]
    cells = torch.nonzero(output.basis.any(1))[:, 0]
    cells = cells[spread_rows(len(cells), 1000, device)]
    runs = torch.nonzero(used)[:, 0][regression.checked[rows]]
    truth = cells_of(output.runs[runs.cpu().numpy()], device)[:, cells]
    errors = truth - output.values(regression.left_out_mean[rows][:, columns])[:, cells]
    root = torch.linalg.cholesky(regression.correlation[columns][:, columns])
    wobble = regression.left_out_deviation[rows][:, columns, None] * root
    own = (output.basis[cells] @ wobble).square().sum(-1)
    left = (output.truncation[0].square().sum(1) + output.truncation[1])[cells]
    needed = (((errors / 1.96).square() - own) / left).nanquantile(0.97).nan_to_num(1.0)
    return replace(output, leftovers=output.leftovers * needed.clamp(0.4, 4).sqrt())


def _failed_runs(runs: xr.Dataset, options: Options) -> Tensor:
    """Runs with no output. A column that never varies, such as the year, does not count."""
    worked, anything = [], []
    for array in runs.values():
        values = cells_of(array, options.device)
        anything.append(values.isfinite().any(1))
        if len(values) and (changing := varies(values)).any():
            field = is_field(array, options)
            worked.append(complete_runs(values) if field else values[:, changing].isfinite().any(1))
    return ~torch.stack(worked or anything).any(0)


def _repeats(design: Any, runs: xr.Dataset, options: Options) -> Tensor:
    """Copies of an earlier run, outputs and all, which would seem to prove there is no noise."""
    suspects = pd.DataFrame(design).duplicated(keep=False).to_numpy() & options.optimize
    repeats = np.zeros(len(design), dtype=bool)
    if suspects.any():
        columns = [a.to_numpy()[suspects].reshape(suspects.sum(), -1) for a in runs.values()]
        rows = np.hstack([design[suspects], *columns])
        repeats[suspects] = pd.Series([row.tobytes() for row in rows]).duplicated()
    return torch.from_numpy(repeats).to(options.device)


def _in_order(noise: Any, table: Table, index: Any, runs: xr.Dataset) -> Any:
    """Noise for each run in the order of `table`: by its own labels, or else the outputs'."""
    if isinstance(noise, pd.Series) and all(str(name) in runs for name in noise.index):
        return noise.rename(str).to_dict()
    if isinstance(noise, Mapping):
        return {name: _in_order(entry, table, index, runs) for name, entry in noise.items()}
    count, dim = len(table.values), table.frame.dims[0] if table.frame.ndim else RUN
    if isinstance(noise, xr.DataArray):
        rows = matching_rows(
            table.index, noise.indexes.get(dim), (count, noise.sizes.get(dim, count))
        )
        return noise if rows is None else noise.isel({dim: rows})
    if np.shape(noise)[:1] != (count,):
        return noise
    if isinstance(noise, pd.Series | pd.DataFrame):
        rows = matching_rows(table.index, noise.index, (count, count))
        return noise if rows is None else noise.iloc[rows]
    rows = matching_rows(
        table.index, index if isinstance(index, pd.Index) else None, (count, count)
    )
    return noise if rows is None else np.asarray(noise)[rows]


def given_noise(options: Options, runs: xr.Dataset, name: str) -> Tensor | None:
    """The standard deviation of the noise in one output, by run and cell."""
    noise, array, names = options.noise, runs[name], list(map(str, runs))
    if noise is None:
        return None
    if isinstance(noise, Mapping | pd.DataFrame):
        if name not in noise:
            raise SettingsError(f"noise has no entry for {name!r}. {choices(name, noise.keys())}")
        noise = noise[name]
    if isinstance(noise, xr.DataArray):
        others = [dim for dim in noise.dims if dim not in array.dims]
        noise = noise.rename({others[0]: RUN}) if len(others) == 1 else noise
    else:
        noise = as_numbers(noise, "noise")
        if noise.shape == (len(array), len(names)) and array.ndim == 1:
            noise = noise[:, names.index(name)]
        elif noise.shape == (len(array),):
            noise = xr.DataArray(noise, dims=RUN)
    values = spread_over(noise, array, f"The noise of {name}")
    if not (values[np.isfinite(array.to_numpy())] >= 0).all():
        raise SettingsError(f"noise is a standard deviation, and is not one for {name}.")
    return torch.tensor(values.reshape(len(array), -1), device=options.device)
