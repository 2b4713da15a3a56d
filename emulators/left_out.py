"""What runs that were left out say of a field's errors, beyond each column's own error bar."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.emulators.blocks import spread_rows
from mizzle.emulators.comparison import Comparison, error_factor
from mizzle.emulators.emulator import Emulator
from mizzle.emulators.outputs import Output, cells_of
from mizzle.emulators.regression import Regression
from mizzle.execution.linalg import solve_lower

_MOST_RUNS, _MOST_CELLS, _MOST_WIDENING = 200, 1000, 16.0
# Of a uniform prior on the unit cube; and a step in it for a finite difference.
_PRIOR_PRECISION, _STEP = 12.0, 1e-3


class LeftOutFields(NamedTuple):
    """Some runs, by their places in the design, and how the others predict their columns."""

    runs: Tensor
    # By run and cell. A gap holds the prediction.
    cells: Tensor
    mean: Tensor
    deviation: Tensor

    @classmethod
    def of(cls, output: Output, regression: Regression, used: Tensor) -> "LeftOutFields":
        columns = output.columns
        rows = torch.nonzero(regression.left_out_mean[:, columns[0]].isfinite())[:, 0]
        rows = rows[spread_rows(len(rows), _MOST_RUNS, used.device)]
        runs = torch.nonzero(used)[:, 0][regression.checked[rows]]
        mean = regression.left_out_mean[rows][:, columns]
        cells = cells_of(output.runs[runs.cpu().numpy()], used.device)
        cells = cells.where(cells.isfinite(), output.values(mean))
        return cls(runs, cells, mean, regression.left_out_deviation[rows][:, columns])


def with_checked_truncation(output: Output, regression: Regression, used: Tensor) -> Output:
    """Scale the truncation error until 95% intervals hold a little over that of left-out cells.

    A few odd runs have most of that error, so its plain variance is too wide for the others.
    """
    if not len(output.leftovers):
        return output
    left_out, columns = LeftOutFields.of(output, regression, used), output.columns
    cells = torch.nonzero(output.basis.any(1))[:, 0]
    cells = cells[spread_rows(len(cells), _MOST_CELLS, used.device)]
    errors = (left_out.cells - output.values(left_out.mean))[:, cells]
    root = torch.linalg.cholesky(regression.correlation[columns][:, columns])
    own = (output.basis[cells] @ (left_out.deviation[..., None] * root)).square().sum(-1)
    left = (output.truncation[0].square().sum(1) + output.truncation[1])[cells]
    needed = (((errors / 1.96).square() - own) / left).where(errors != 0, math.nan)
    needed = needed.nanquantile(0.97).nan_to_num(1.0)
    return replace(output, leftovers=output.leftovers * needed.clamp(0.4, 4).sqrt())


def widened(emulator: Emulator, output: Output) -> tuple[Output, float]:
    """A factor on a field's errors that makes posteriors honest, and the field with it applied.

    Error bars that are right for each cell can be too narrow for a posterior, as an emulator errs
    most in ways that a change of parameters would mimic: it puts an edge in the wrong place.
    """
    if not len(output.leftovers) or not output.basis.any():
        return output, 1.0
    if output not in emulator.cache:
        variance = min(max(_mimicked_variance(emulator, output), 1.0), _MOST_WIDENING)
        factor = math.sqrt(variance)
        emulator.cache[output] = replace(output, leftovers=factor * output.leftovers), factor
    return emulator.cache[output]  # type: ignore[no-any-return]


def _mimicked_variance(emulator: Emulator, output: Output) -> float:
    """Of left-out runs' errors along the field's response to the parameters, over that expected."""
    assert emulator.regression is not None
    left_out, exact = (
        LeftOutFields.of(output, emulator.regression, emulator.used),
        Comparison(output),
    )
    reduced = exact.reduce(left_out.cells, exact.usable(output.offset.isfinite()))
    factor = error_factor(reduced, left_out.deviation, emulator.error_root(output.columns))
    misfits = solve_lower(factor, reduced.value - left_out.mean @ reduced.design.T)
    unit = emulator.inputs.unit(emulator.inputs.design[left_out.runs])
    (runs, size), rank = unit.shape, misfits.shape[1]
    found, expected = misfits.square().sum(), misfits.new_tensor(misfits.numel())
    if size < rank:
        steps = _STEP * torch.eye(size + 1, size, dtype=unit.dtype, device=unit.device)
        predictor = emulator.regression.predictor[output.columns]
        moved = predictor.median((unit[:, None] + steps).flatten(0, 1)).unflatten(0, (runs, -1))
        slopes = reduced.design @ (moved[:, :-1] - moved[:, -1:]).mT / _STEP
        slopes = torch.linalg.solve_triangular(factor, slopes, upper=False)
        directions, sizes, _ = torch.linalg.svd(slopes, full_matrices=False)
        # A direction counts by how far it narrows the prior.
        weights = sizes.square() / (sizes.square() + _PRIOR_PRECISION)
        found = (weights * (misfits[:, None] @ directions)[:, 0].square()).sum()
        expected = weights.sum()
    # The errors' correlations were fitted to these same runs, which flatters them.
    optimism = 1 + min(2 * rank / len(emulator.values), 1.0)
    return optimism * float((found / expected).nan_to_num(1.0))
