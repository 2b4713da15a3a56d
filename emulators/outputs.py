"""One output, whether a number, a series or a map, as a linear function of a few columns."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle.emulators import eofs
from mizzle.emulators.alignment import is_latitude, spread_over
from mizzle.emulators.blocks import in_cache
from mizzle.emulators.ensemble import MOST_COLUMNS, OUTPUT
from mizzle.emulators.options import MIN_RUNS, Options
from mizzle.emulators.tables import as_numbers, frame_of, tensor_of
from mizzle.errors import DataError, ModelError
from mizzle.execution.simulators import RUN

_MOST_LEFTOVER_MODES = 32
# The name of several outputs that are taken as one vector.
STACK = "the outputs"

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Output:
    """cells = offset + basis @ columns + an error like the rows of `leftovers`.

    `columns` are places among the Gaussian processes. The offset is NaN where nothing is known.
    """

    name: str
    runs: xr.DataArray
    columns: Tensor
    offset: Tensor
    basis: Tensor
    leftovers: Tensor
    # Whether each cell has a Gaussian process of its own, and not a share in some EOFs.
    separate: bool

    @cached_property
    def frame(self) -> xr.DataArray:
        """The labels and attributes of one run."""
        one = self.runs.isel({RUN: 0}, drop=True)
        return frame_of(one.sizes, one.coords).assign_attrs(one.attrs)

    @cached_property
    def labels(self) -> dict[str, Any]:
        """As a site's `dims`."""
        frame = self.frame
        return {str(d): frame[d] if d in frame.indexes else frame.sizes[d] for d in frame.dims}

    @cached_property
    def truncation(self) -> tuple[Tensor, Tensor]:
        """The covariance of the leftovers, as a factor of low rank and a diagonal."""
        if not len(self.leftovers):
            return self.basis[:, :0], torch.zeros_like(self.offset)
        errors = self.leftovers / math.sqrt(len(self.leftovers))
        variance = errors.square().sum(0)
        standard = errors / variance.sqrt().clamp(min=1e-150)
        sizes, modes = torch.linalg.eigh(standard @ standard.T)
        count = min(_MOST_LEFTOVER_MODES, len(errors) // 3, int((sizes > 1e-9 * sizes[-1]).sum()))
        # Patterns fitted to a sample explain less of a new run, so some stays on the diagonal.
        factor = math.sqrt(0.5) * errors.T @ modes[:, len(modes) - count :]
        diagonal, live = variance - factor.square().sum(1), variance > 0
        # A cell that few runs have stirred is not to be trusted far beyond its neighbours.
        share = (diagonal / self.spread.square())[live].median() if live.any() else 0.0
        return factor, diagonal.maximum(share * self.spread.square() * live)

    @cached_property
    def spread(self) -> Tensor:
        """Each cell's standard deviation over the runs."""
        values = cells_of(self.runs, self.offset.device)
        return (values - values.nanmean(0)).square().nanmean(0).sqrt().nan_to_num(0.0)

    def values(self, columns: Tensor) -> Tensor:
        return self._masked(self.offset + columns @ self.basis.T)

    def _masked(self, cells: Tensor) -> Tensor:
        """Filling, unlike adding NaN, keeps NaN out of the gradient."""
        return cells.masked_fill(self.offset.isnan(), math.nan)

    def draw(self, columns: Tensor, normal: Callable[[int], Tensor]) -> Tensor:
        """`values` with a draw of the truncation error, from standard `normal` ones by size."""
        factor, variance = self.truncation
        left = normal(factor.shape[1]) @ factor.T + normal(len(variance)) * variance.sqrt()
        return self.values(columns) + left

    def variance(self, deviations: Tensor, root: Tensor) -> Tensor:
        """Of each cell. `root` is a factor of the correlation between our columns' errors."""
        if self.separate:
            return self._masked(deviations.square() @ self.basis.square().T)
        rows = deviations.reshape(math.prod(deviations.shape[:-1]), -1)
        parts = [
            (self.basis @ (rows[block, :, None] * root)).square().sum(-1)
            for block in in_cache(len(rows), self.basis.numel(), rows.device)
        ]
        left = self.truncation[0].square().sum(1) + self.truncation[1]
        return self._masked(torch.cat(parts) + left).view((*deviations.shape[:-1], len(left)))

    def label(self, values: Tensor, leading: xr.DataArray) -> xr.DataArray:
        """`values`, whose last axis is the cells, with the dimensions of `leading` before ours."""
        if shared := set(leading.dims) & set(self.frame.dims):
            raise DataError(f"The points and {self.name} both have a dimension {shared.pop()!r}.")
        array = values.cpu().numpy().reshape(leading.shape + self.frame.shape)
        coords = {**self.frame.coords.variables, **leading.coords.variables}
        return xr.DataArray(
            array, coords, leading.dims + self.frame.dims, self.name, self.frame.attrs
        )

    def through(self, operator: Callable[[xr.DataArray], xr.DataArray]) -> "Output":
        """This output as a linear `operator` sees it, such as a regridding or a mean."""
        size = self.offset.nan_to_num(0.0).abs().amax() + self.basis.abs().sum(1).amax()
        scale = size / self.basis.abs().amax(0).clamp(min=1e-300)
        steps = torch.cat([self.basis.T * scale[:, None], self.leftovers])
        rows = self.offset + torch.cat([0 * self.offset[None], -steps.sum(0, keepdim=True), steps])
        runs = operator(self.runs).transpose(RUN, ...)
        seen = operator(self.label(rows, frame_of({RUN: len(rows)}))).transpose(*runs.dims)
        seen_rows = rows.new_tensor(as_numbers(seen.to_numpy(), self.name)).reshape(len(rows), -1)
        offset, changes = seen_rows[0], (seen_rows[1:] - seen_rows[0]).nan_to_num(0.0)
        if changes.sum(0).abs().amax() > 1e-6 * seen_rows.nan_to_num(0.0).abs().amax() * len(rows):
            raise ModelError(
                f"The operator for {self.name} is not linear. Apply it to the runs, and emulate "
                "what it gives."
            )
        basis, leftovers = changes[1:].split([len(scale), len(self.leftovers)])
        changed: dict[str, Any] = {"offset": offset, "basis": basis.T / scale, "separate": False}
        return replace(self, runs=runs, leftovers=leftovers, **changed)


def stacked(numbers: Sequence[Output]) -> Output:
    """Outputs that are one number each as one vector, labelled by their names."""
    values = np.stack([output.runs.to_numpy() for output in numbers], 1)
    runs = xr.DataArray(values, {OUTPUT: [output.name for output in numbers]}, (RUN, OUTPUT))
    columns, offset = (
        torch.cat([o.columns for o in numbers]),
        torch.cat([o.offset for o in numbers]),
    )
    basis = torch.block_diag(*(output.basis for output in numbers))
    return Output(STACK, runs, columns, offset, basis, basis.new_zeros(0, len(offset)), True)


def alone(outputs: Sequence[Output]) -> Tensor:
    """Which columns are cells in themselves, and not the scores of EOFs."""
    return torch.cat([torch.full_like(o.columns, o.separate, dtype=torch.bool) for o in outputs])


class Encoded(NamedTuple):
    output: Output
    # By run and column: what to fit, and the standard deviation of any noise that was given.
    values: Tensor
    deviations: Tensor | None


def cells_of(runs: xr.DataArray, device: torch.device) -> Tensor:
    return tensor_of(runs.to_numpy(), device).view(len(runs), math.prod(runs.shape[1:]))


def varies(values: Tensor) -> Tensor:
    """Which columns differ between runs by more than rounding."""
    low, high = values.nan_to_num(math.inf).amin(0), values.nan_to_num(-math.inf).amax(0)
    return high - low > 1e-12 * torch.maximum(low.abs(), high.abs())


def is_field(runs: xr.DataArray, options: Options) -> bool:
    """Whether its cells are samples of one quantity, and not a list of quantities."""
    size = math.prod(runs.shape[1:])
    if size > MOST_COLUMNS or (size > 1 and options.rank is not None):
        return True
    return size > 8 and not _is_list(runs)


def _is_list(runs: xr.DataArray) -> bool:
    unnumbered = [
        dim not in runs.coords
        or runs[dim].dtype.kind in "UST"
        or isinstance(runs[dim].values[0], str)
        for dim in runs.dims[1:]
    ]
    named = [dim in runs.coords for dim in runs.dims[1:]]
    return unnumbered == [True] or any(a and b for a, b in zip(unnumbered, named, strict=True))


def complete_runs(values: Tensor) -> Tensor:
    """The runs of a field that have nearly all the cells that most runs have."""
    present = values.isfinite()
    counts = present.sum(0)
    usual = counts >= 0.5 * counts.amax().clamp(min=1)
    return present[:, usual].sum(1) >= (0.9 * usual.sum()).clamp(min=1)


def encode(
    runs: xr.DataArray, noise: Tensor | None, first: int, options: Options, used: Tensor
) -> Encoded:
    """`noise` is by run and cell, and `first` is the place of the output's first column."""
    values, noise = cells_of(runs, options.device)[used], None if noise is None else noise[used]
    needed = MIN_RUNS if options.optimize else 1
    field = is_field(runs, options) and options.optimize
    rows = complete_runs(values) if field else values.isfinite().any(1)
    counts = values[rows].isfinite().sum(0)
    known = counts >= max(needed, 0.8 * int(rows.sum()) * field)
    active = known & varies(values[rows]) if options.optimize and rows.any() else known
    offset = torch.where(known, values[rows].nanmean(0), math.nan)
    if field and (thin := int((~known & (counts > 0)).sum())):
        logger.warning("%s: %d cells that many runs lack are masked.", runs.name, thin)

    if field and active.any():
        cells = values[rows][:, active]
        weights = cell_weights(runs, options, values)[active]
        if _is_list(runs):
            weights = weights / (cells - offset[active]).square().nanmean(0)
        cells = eofs.fill_gaps(cells, weights, options.rank)
        found = eofs.decompose(cells, weights, options.rank)
        scores = values.new_full((len(values), found.patterns.shape[1]), math.nan)
        scores[rows] = (cells - found.mean) @ found.projector
        offset[active], patterns = found.mean, found.patterns
        left = eofs.leftovers(cells, weights, patterns.shape[1])
        if noise is not None:
            noise = (noise[:, active].nan_to_num(0.0).square() @ found.projector.square()).sqrt()
    else:
        scores, left, offset[active] = values[:, active], values[:0, active], 0.0
        patterns = torch.eye(scores.shape[1], dtype=values.dtype, device=values.device)
        noise = None if noise is None else noise[:, active]
    basis = values.new_zeros(len(offset), scores.shape[1])
    leftovers = values.new_zeros(len(left), len(offset))
    basis[active], leftovers[:, active] = patterns, left
    columns = first + torch.arange(scores.shape[1], device=values.device)
    output = Output(str(runs.name), runs, columns, offset, basis, leftovers, not field)
    return Encoded(output, scores, noise)


def cell_weights(runs: xr.DataArray, options: Options, like: Tensor) -> Tensor:
    """The weight of each cell: as given, or else its area."""
    one = runs.isel({RUN: 0}, drop=True)
    given = options.weights
    if isinstance(given, Mapping):
        given = given.get(runs.name)
    if given is None:
        latitudes = [
            c for c in one.coords.values() if c.ndim == 1 and (is_latitude(c) or c.name == "rlat")
        ]
        given = np.cos(np.deg2rad(latitudes[0].astype(float))).clip(0) if latitudes else 1.0
    weights = (
        like.new_tensor(spread_over(given, one, f"The weight of {runs.name}"))
        .flatten()
        .nan_to_num(0.0)
    )
    if (weights < 0).any() or not weights.any():
        raise DataError(f"The weights of {runs.name} must be positive or zero, and not all zero.")
    return weights / weights.amax()
