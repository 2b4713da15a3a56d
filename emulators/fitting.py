"""From an ensemble to an emulator."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from mizzle.emulators.emulator import Emulator
from mizzle.emulators.ensemble import Container, read_outputs, units_among
from mizzle.emulators.failures import model_failures
from mizzle.emulators.inputs import Inputs
from mizzle.emulators.learning import as_given, learn
from mizzle.emulators.left_out import with_checked_truncation
from mizzle.emulators.noise import given_noise, in_order
from mizzle.emulators.options import MIN_RUNS, Options
from mizzle.emulators.outputs import (
    Encoded,
    alone,
    cells_of,
    complete_runs,
    encode,
    is_field,
    varies,
)
from mizzle.emulators.regression import regress, require_room
from mizzle.emulators.tables import Table, read_parameters
from mizzle.emulators.tasks import Tasks, running
from mizzle.errors import DataError
from mizzle.execution.digest import digest
from mizzle.execution.tensors import Placement

_MOST_PARAMETERS = 1000

logger = logging.getLogger(__name__)


def fit_emulator(parameters: Any, outputs: Any, options: Options, **how: Any) -> Emulator:
    """`how` may have a `client`, a `checkpoint` and `progress`."""
    table, runs, container, options = read_ensemble(parameters, outputs, options)
    with running(partial(identity, table, runs, options), **how) as tasks:
        return fit_runs(table, runs, container, options, tasks)


def read_ensemble(
    parameters: Any, outputs: Any, options: Options
) -> tuple[Table, xr.Dataset, Container, Options]:
    """All with their runs in one order. Runs that were labelled with the design lend it units."""
    table = read_parameters(parameters)
    runs, container = read_outputs(outputs, table)
    noise = in_order(options.noise, table, getattr(outputs, "index", None), runs)
    table = replace(table, units={**units_among(outputs, table), **table.units})
    return table, runs, container, options.model_copy(update={"noise": noise})


def identity(table: Table, runs: xr.Dataset, options: Options) -> dict[str, str]:
    """What a checkpoint of another fit would differ in."""
    settings = {**dict(options), "device": str(options.device)}
    return {"data": digest(table.values, table.names, runs), "settings": digest(settings)}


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
        outputs = tuple(with_checked_truncation(o, regression, used) for o in outputs)
    emulator = Emulator(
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
    for note in emulator.notes if held_out is None else ():
        logger.warning("%s", note)
    return emulator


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
