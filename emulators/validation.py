"""How well an emulator predicts runs that it has not seen."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from mizzle.emulators.alignment import in_units_like, spread_over
from mizzle.emulators.emulator import Emulator, fitted
from mizzle.emulators.ensemble import OUTPUT, read_outputs
from mizzle.emulators.fitting import fit_runs, identity
from mizzle.emulators.outputs import Output, cells_of
from mizzle.emulators.tables import Table, frame_of
from mizzle.emulators.tasks import running
from mizzle.errors import DataError, SettingsError
from mizzle.execution.simulators import RUN
from mizzle.scores import crps_normal

_NORMAL_95 = 1.959964
# For each output: what the runs gave, and the predictions' means and deviations, by run and cell.
Triples = dict[str, tuple[Tensor, Tensor, Tensor]]


@dataclass(frozen=True)
class Validation:
    """`scores` has a row for each output: `r2`, `rmse`, `coverage`, `crps` and `runs`.

    For each run that was checked, `simulated` has its outputs, and `mean` and `deviation` their
    prediction.
    """

    scores: pd.DataFrame
    simulated: xr.Dataset
    mean: xr.Dataset
    deviation: xr.Dataset

    def __repr__(self) -> str:
        return self.scores.to_string(float_format="{:.4g}".format, max_rows=60, na_rep="-")


@torch.no_grad()
def validate(
    emulator: Any,
    parameters: Any = None,
    outputs: Any = None,
    *,
    folds: int | None = None,
    **how: Any,
) -> Validation:
    """R2, root mean square error, the coverage of 95% intervals and the CRPS of each output.

    By default each run of `emulator` is left out in turn, in closed form. With `parameters` and
    `outputs`, those new runs are predicted. With `folds`, everything is fitted again that many
    times, each without a share of the runs; `how` may then have a `client`, a `checkpoint` and
    `progress`. A field's scores are pooled over its cells, about each cell's mean.
    """
    inner = fitted(emulator)
    if (parameters is None) != (outputs is None) or (folds and outputs is not None):
        raise SettingsError("Give both parameters and outputs, or folds, or neither.")
    if unknown := how.keys() - {"client", "checkpoint", "progress"}:
        raise SettingsError(f"validate has no argument {unknown.pop()!r}.")
    if inner.regression is None:
        raise DataError("Every output is constant, so there is nothing to validate.")
    if outputs is not None:
        table = inner.inputs.read(parameters)
        labels = np.arange(len(table.values)) if table.index is None else np.asarray(table.index)
        triples = _on_new_runs(inner, table, outputs)
    else:
        rows = torch.nonzero(inner.used)[:, 0]
        rows = rows[inner.regression.checked] if folds is None else rows
        labels = inner.labels[rows.cpu().numpy()]
        triples = _left_out(inner, rows) if folds is None else _in_folds(inner, rows, folds, how)
    frame = frame_of({RUN: len(labels)}, {RUN: labels})
    scores: dict[str, dict[str, float]] = {}
    for name, triple in triples.items():
        scores |= _score(inner.output(name), *triple)
    datasets = (
        xr.Dataset({name: inner.output(name).label(t[i], frame) for name, t in triples.items()})
        for i in range(3)
    )
    return Validation(pd.DataFrame.from_dict(scores, orient="index").rename_axis(OUTPUT), *datasets)


def _cells(emulator: Emulator, output: Output, mean: Tensor, deviation: Tensor) -> list[Tensor]:
    """A gap in one column stays out of the other columns' cells."""
    mean, deviation = mean[:, output.columns], deviation[:, output.columns]
    gaps = mean.isnan().to(mean.dtype) @ output.basis.abs().T > 0
    variance = output.variance(deviation.nan_to_num(0.0), emulator.error_root(output.columns))
    return [
        x.masked_fill(gaps, torch.nan)
        for x in (output.values(mean.nan_to_num(0.0)), variance.sqrt())
    ]


def _emulated(emulator: Emulator) -> list[Output]:
    return [output for output in emulator.outputs if len(output.columns)]


def _left_out(emulator: Emulator, rows: Tensor) -> Triples:
    assert emulator.regression is not None
    moments = emulator.regression.left_out_mean, emulator.regression.left_out_deviation
    triples = {}
    for output in _emulated(emulator):
        mean, deviation = _cells(emulator, output, *moments)
        triples[output.name] = cells_of(output.runs, emulator.device)[rows], mean, deviation
    return triples


def _in_folds(emulator: Emulator, rows: Tensor, folds: int, how: dict[str, Any]) -> Triples:
    if not isinstance(folds, int) or not 2 <= folds <= len(rows):
        raise SettingsError(f"folds must be a whole number from 2 to {len(rows)}, not {folds!r}.")
    inputs, triples = emulator.inputs, {}
    names = inputs.names if inputs.labelled else None
    table = Table(inputs.design.cpu().numpy(), names, frame_of({RUN: len(inputs.design)}))
    runs = xr.Dataset({output.name: output.runs for output in emulator.outputs})
    for output in _emulated(emulator):
        truth = cells_of(output.runs, emulator.device)[rows]
        triples[output.name] = truth, torch.empty_like(truth), torch.empty_like(truth)
    # Runs with the same parameters stay together, or each would give the others away.
    groups = torch.from_numpy(pd.factorize(pd.Series(map(bytes, table.values)))[0]).to(rows.device)
    fold_of = groups[rows].unique(return_inverse=True)[1] % folds
    options = emulator.options
    with running(lambda: {**identity(table, runs, options), "folds": folds}, **how) as tasks:
        for out in (fold_of == fold for fold in fold_of.unique()):
            refit = fit_runs(table, runs, emulator.container, options, tasks, rows[out])
            moments = refit.columns(refit.inputs.unit(inputs.design[rows[out]]))
            for name, (_, mean, deviation) in triples.items():
                mean[out], deviation[out] = _cells(refit, refit.output(name), *moments)
    return triples


def _on_new_runs(emulator: Emulator, table: Table, outputs: Any) -> Triples:
    if emulator.container.kind == "DataFrame" and isinstance(outputs, np.ndarray):
        columns = list(emulator.container.labels)
        if outputs.shape[1:] == (len(columns),):
            outputs = pd.DataFrame(outputs, table.index, columns)
    runs, triples = read_outputs(outputs, table)[0], {}
    emulator.warn_if_outside(table)
    values = torch.cat(emulator.blocks(table)).to(emulator.device)
    moments = emulator.columns(emulator.inputs.unit(values))
    for name, array in runs.items():
        alone = len(runs) == len(emulator.outputs) == 1
        output = emulator.outputs[0] if alone else emulator.output(str(name))
        if len(output.columns):
            what = f"The simulated {name}"
            frame = frame_of({RUN: len(values), **output.frame.sizes}, output.frame.coords)
            given = in_units_like(array, output.frame, what)
            given = given if given.indexes else given.to_numpy()
            truth = values.new_tensor(spread_over(given, frame, what, repeat=False))
            mean, deviation = _cells(emulator, output, *moments)
            triples[output.name] = truth.reshape(len(values), -1), mean, deviation
    return triples


def _score(
    output: Output, truth: Tensor, mean: Tensor, deviation: Tensor
) -> dict[str, dict[str, float]]:
    """A list of quantities has a row for each; a field has one in all."""
    frame, groups = output.frame, {output.name: torch.nonzero(output.basis.any(1))[:, 0]}
    if output.separate and frame.ndim:
        labels = pd.MultiIndex.from_product([frame.get_index(dim) for dim in frame.dims])
        groups = {
            f"{output.name}[{', '.join(map(str, labels[int(cell)]))}]": cell[None]
            for cell in groups[output.name]
        }
    scores = {}
    for name, cells in groups.items():
        known = (truth[:, cells] + mean[:, cells]).isfinite()
        actual = truth[:, cells].where(known, torch.nan)
        anomaly, actual = (actual - actual.nanmean(0))[known], actual[known]
        expected, spread = mean[:, cells][known], deviation[:, cells][known]
        error = actual - expected
        scores[name] = {
            "r2": float(1 - error.square().sum() / anomaly.square().sum()),
            "rmse": float(error.square().mean().sqrt()),
            "coverage": float((error.abs() <= _NORMAL_95 * spread).double().mean()),
            "crps": float(crps_normal(expected, spread, actual).mean()),
            "runs": int(known.any(1).sum()),
        }
    return scores
