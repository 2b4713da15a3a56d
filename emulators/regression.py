"""Gaussian-process regression on plain tensors: points in the unit cube, and columns of values."""

from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from mizzle.emulators import warping
from mizzle.emulators.blocks import in_cache
from mizzle.emulators.learning import ABSENT, Hyperparameters, latent_noise
from mizzle.emulators.options import Options
from mizzle.emulators.output_warp import OutputWarp
from mizzle.emulators.posterior import LeftOut, Posterior, condition, factorise
from mizzle.errors import DataError
from mizzle.execution.guard import MEASURING
from mizzle.execution.workers import Workers
from mizzle.program.tracing import MAX_RESULT_BYTES

R = TypeVar("R")


@dataclass(frozen=True)
class Predictor:
    """All that a prediction needs. Results have the outputs on their last axis."""

    input_bends: Tensor
    posterior: Posterior
    warp: OutputWarp
    noise: Tensor
    # The factor on each latent variance that makes it honest about left-out runs.
    inflation: Tensor

    def __len__(self) -> int:
        return len(self.noise)

    def __getitem__(self, outputs: slice | Tensor) -> "Predictor":
        parts: list[Any] = [self.posterior, self.warp, self.noise, self.inflation]
        return Predictor(self.input_bends, *(part[outputs] for part in parts))

    def points(self, unit: Tensor) -> Tensor:
        return warping.warp(unit, self.input_bends) - 0.5

    def __call__(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        """Means and standard deviations at rows of `unit`. Differentiable, and safe in `vmap`."""
        anchors = len(self.posterior.anchors)
        if torch._C._functorch.is_batchedtensor(unit):
            if guard := MEASURING.get():
                guard.total_bytes += 8 * unit.itemsize * len(unit) * len(self) * anchors
            return _Folded.apply(unit, self)  # type: ignore[no-any-return, no-untyped-call]
        if not len(self):
            return unit[:, :0], unit[:, :0]
        moments = []
        for rows in in_cache(len(unit), min(anchors, 512), unit.device):
            points = self.points(unit[rows])
            blocks = in_cache(len(self), len(points) * anchors, unit.device)
            parts = [self.posterior[block].marginals(points) for block in blocks]
            mean, variance = (torch.cat(part).T for part in zip(*parts, strict=True))
            variance = self.inflation * (variance + self.noise).clamp(min=1e-30)
            moments.append(self.warp.moments(mean, variance))
        means, deviations = zip(*moments, strict=True)
        return torch.cat(means), torch.cat(deviations)

    def median(self, unit: Tensor) -> Tensor:
        """It needs no variance, which is most of the cost of a mean."""
        points, latent = self.points(unit), []
        for rows in in_cache(len(unit), len(self) * len(self.posterior.anchors), unit.device):
            latent.append(self.posterior.marginals(points[rows], spread=False)[0].T)
        mean = torch.cat(latent)
        return self.warp.inverse(mean, mean, torch.zeros_like(mean))

    def sample(self, unit: Tensor, normal: Tensor) -> Tensor:
        """Joint draws over the rows of `unit`, from standard `normal` ones by draw, row, output."""
        points, columns = self.points(unit), []
        for block in in_cache(len(self), len(unit) ** 2, unit.device):
            posterior = self.posterior[block]
            matrix = posterior.between(points, points)
            rounding = 1e-13 * posterior.covariance.diagonal(points)
            matrix.diagonal(0, 1, 2).add_(self.noise[block, None] + rounding)
            root = factorise(matrix) * self.inflation[block, None, None].sqrt()
            wobble = (root @ normal[..., block].permute(2, 1, 0)).permute(2, 1, 0)
            mean = posterior.marginals(points, spread=False)[0].T
            columns.append(self.warp[block].inverse(mean + wobble, mean, root.square().sum(2).T))
        return torch.cat(columns, -1)


class _Folded(torch.autograd.Function):
    """Under `vmap`, makes the draws more rows. Left to itself, it copies each matrix for each."""

    @staticmethod
    def forward(unit: Tensor, predictor: Predictor) -> tuple[Tensor, Tensor]:
        return predictor(unit)

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def vmap(_: Any, in_dims: Any, unit: Tensor, predictor: Predictor) -> Any:
        unit = unit.movedim(in_dims[0], 0)
        return tuple(x.unflatten(0, unit.shape[:2]) for x in predictor(unit.flatten(0, 1))), (0, 0)


@dataclass(frozen=True)
class Regression:
    hyperparameters: Hyperparameters
    predictor: Predictor
    alone: Tensor
    # Of the runs `checked`, each as predicted from the others: by run and output, NaN in gaps.
    checked: Tensor
    left_out_mean: Tensor
    left_out_deviation: Tensor
    # Between the outputs' errors at one point.
    correlation: Tensor
    log_likelihood: Tensor


def require_room(runs: int, outputs: int, options: Options) -> None:
    needed = 8 * outputs * min(runs, options.inducing) ** 2
    if needed > MAX_RESULT_BYTES:
        raise DataError(
            f"{outputs:,} outputs of {runs:,} runs need {needed / 2**30:.0f} GiB, and the limit is "
            f"{MAX_RESULT_BYTES // 2**30}. Emulate fewer outputs, or lower `inducing` or `rank`."
        )


def regress(
    unit: Tensor,
    values: Tensor,
    deviations: Tensor | None,
    chosen: Hyperparameters,
    options: Options,
    alone: Tensor,
    workers: Workers | None = None,
) -> Regression:
    """Condition on `values`, by run and output, and check the result against left-out runs.

    The columns that are `alone` are outputs in themselves. The others are summed into fields.
    """
    warp, points = chosen.warp, warping.warp(unit, chosen.input_bends) - 0.5
    latent, known = warp.forward(values), latent_noise(values, deviations, warp)
    posterior, left_out, likelihood = condition(
        chosen.covariance,
        points,
        latent.nan_to_num(0.0).T,
        known + chosen.noise[:, None],
        options.inducing,
        workers or Workers(),
    )
    left_out = left_out._replace(residual=left_out.residual * (1 + chosen.optimism[:, None]))
    mean, variance = latent[left_out.rows] - left_out.residual.T, left_out.variance.T
    inflation = torch.ones_like(chosen.noise)
    if options.optimize:
        inflation = _inflation(left_out, mean, values[left_out.rows], warp, alone)
    typical = known.where(known < ABSENT, torch.nan).nanmean(1)
    predictor = Predictor(chosen.input_bends, posterior, warp, chosen.noise + typical, inflation)
    mean, deviation = warp.moments(mean, inflation * variance)
    return Regression(
        chosen,
        predictor,
        alone,
        left_out.rows,
        mean,
        deviation,
        _correlation(left_out.residual / left_out.variance.sqrt()),
        likelihood + warp.log_slope(values).nansum(0),
    )


def _inflation(
    left_out: LeftOut, mean: Tensor, values: Tensor, warp: OutputWarp, alone: Tensor
) -> Tensor:
    """Match the variance of the errors, then widen if 95% intervals still miss too many runs."""
    ratio = (left_out.residual.square() / left_out.variance).nanmean(1).nan_to_num(1.0)
    # A very smooth fit errs little on most runs and much on a few, so narrowing goes only halfway.
    ratio = ratio.clamp(min=1e-4)
    wary = torch.maximum(ratio, ratio.sqrt())
    expected, deviation = warp.moments(mean, wary * left_out.variance.T)
    # A new run is one more among those at hand.
    level = min(0.95 * (1 + 1 / len(values)), 1.0)
    reach = ((values - expected) / deviation).abs().nanquantile(level, dim=0).nan_to_num(0.0)
    return torch.where(alone, wary * (reach / 1.96).clamp(1, 2).square(), ratio)


def _correlation(errors: Tensor) -> Tensor:
    """Of the rows of `errors`, shrunk towards none by as much as few runs call for."""
    count, runs = errors.shape
    errors = errors.nan_to_num(0.0)
    errors = errors / errors.norm(dim=1, keepdim=True).clamp(min=1e-30)
    shrinkage = min(count / (runs + count) * min(4 * count / runs, 1.0), 0.5) + 0.003
    return (errors @ errors.T * (1 - shrinkage)).fill_diagonal_(1.0)


def moved(record: R, device: torch.device) -> R:
    """A copy of a frozen record with all its tensors, at any depth, on `device`."""
    item: Any = record
    if isinstance(item, Tensor):
        item = item.to(device)
    elif isinstance(item, tuple):
        item = tuple(moved(part, device) for part in item)
    elif is_dataclass(item) and not isinstance(item, type):
        item = replace(item, **{f.name: moved(getattr(item, f.name), device) for f in fields(item)})
    return item  # type: ignore[no-any-return]
