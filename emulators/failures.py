"""Where a simulator fails, learned from the runs that did."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mizzle.emulators.blocks import spread_rows
from mizzle.emulators.learning import Hyperparameters, learn
from mizzle.emulators.options import Options
from mizzle.emulators.regression import Regression, regress
from mizzle.emulators.tasks import Tasks

# Calibration meets a wall where the odds of failure pass exp(_WALL), about one in four.
_WALL, _STEEPNESS = -1.0, 4.0
# The gain in log likelihood, on held-out runs, below which failures count as random.
_EVIDENCE, _FOLDS = 3.0, 4


@dataclass(frozen=True)
class Failures:
    """A Gaussian process on failed (1) or not (0), and a logistic link from it to a chance."""

    regression: Regression
    # The log odds' intercept and slope, and the log odds at the wall.
    link: Tensor
    # If not, only the surroundings of the failed runs themselves are avoided.
    predictable: bool

    def log_odds(self, unit: Tensor) -> Tensor:
        return self.link[0] + self.link[1] * self.regression.predictor(unit)[0][:, 0]

    def log_weight(self, unit: Tensor) -> Tensor:
        """Near zero where runs work, and falling steeply where they do not."""
        return -torch.nn.functional.softplus(_STEEPNESS * (self.log_odds(unit) - self.link[2]))

    def likely(self, unit: Tensor) -> Tensor:
        return self.log_odds(unit) > self.link[2]


def failure_options(options: Options) -> Options:
    return Options(warp=False, inducing=options.inducing, device=options.device)


def failure_process(
    unit: Tensor, failed: Tensor, options: Options, chosen: Hyperparameters | None = None
) -> Regression:
    values, seen = failed.to(unit.dtype)[:, None], torch.ones_like(unit[:1])
    chosen = chosen or learn(unit, values, None, seen, options, Tasks())
    return regress(unit, values, None, chosen, options, failed.new_zeros(1))


def model_failures(unit: Tensor, failed: Tensor, options: Options) -> Failures | None:
    if not failed.any():
        return None
    options = failure_options(options)
    regression, rate = failure_process(unit, failed, options), failed.to(unit.dtype).mean()
    link = _fitted_link(unit, failed, options) if failed.sum() >= _FOLDS else None
    if link is not None:
        return Failures(regression, torch.cat([link, link.new_full((1,), _WALL)]), True)
    # The usual rate far from failed runs, and near certainty at each of them.
    slope = (3 - rate.logit()).clamp(min=1) / (1 - rate)
    link = torch.stack([rate.logit() - slope * rate, slope, (rate.logit() + 2).clamp(min=_WALL)])
    return Failures(regression, link, False)


def _fitted_link(unit: Tensor, failed: Tensor, options: Options) -> Tensor | None:
    """From whole refits, since length scales fitted to a few failures find patterns in chance."""
    rows = spread_rows(len(unit), 1000, unit.device)
    rows = rows[failed[rows].to(torch.int8).argsort(stable=True)]
    fold_of = torch.arange(len(rows), device=unit.device) % _FOLDS
    truth = failed[rows].to(unit.dtype)
    features = torch.ones_like(truth[:, None]).repeat(1, 2)
    if min(truth.sum(), (1 - truth).sum()) < _FOLDS:
        return None
    for out in (fold_of == fold for fold in range(_FOLDS)):
        refit = failure_process(unit[rows[~out]], failed[rows[~out]], options)
        features[out, 1] = refit.predictor(unit[rows[out]])[0][:, 0]
    link, ridge = unit.new_zeros(2), unit.new_tensor([1e-3, 1e-2])
    for _ in range(30):
        chance = (features @ link).sigmoid()
        curvature = (features.T * chance * (1 - chance)) @ features + ridge.diag()
        link = link + torch.linalg.solve(curvature, features.T @ (truth - chance) - ridge * link)
    loss = torch.nn.functional.binary_cross_entropy
    by_chance = loss(truth.mean().expand_as(truth), truth, reduction="sum")
    gain = by_chance - loss((features @ link).sigmoid(), truth, reduction="sum")
    return link if link[1] > 0 and gain > _EVIDENCE else None
