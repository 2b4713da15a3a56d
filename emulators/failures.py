"""Where a simulator fails, learned from the runs that did."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mizzle.emulators.learning import Hyperparameters, learn
from mizzle.emulators.options import Options
from mizzle.emulators.regression import Regression, regress
from mizzle.execution.progress import Progress

# Calibration meets a wall where the odds of failure pass exp(_WALL), about one in four.
_WALL, _STEEPNESS = -1.0, 4.0
# The gain in log likelihood, on left-out runs, below which failures count as random.
_EVIDENCE = 3.0


@dataclass(frozen=True)
class Failures:
    """A Gaussian process on failed (1) or not (0), with a logistic link fitted to left-out runs."""

    regression: Regression
    link: Tensor

    def log_odds(self, unit: Tensor) -> Tensor:
        return self.link[0] + self.link[1] * self.regression.predictor(unit)[0][:, 0]

    def log_weight(self, unit: Tensor) -> Tensor:
        """Near zero where runs work, and falling steeply where they do not."""
        return -torch.nn.functional.softplus(_STEEPNESS * (self.log_odds(unit) - _WALL))

    def likely(self, unit: Tensor) -> Tensor:
        return self.log_odds(unit) > _WALL


def failure_options(options: Options) -> Options:
    return Options(warp=False, inducing=options.inducing, device=options.device)


def model_failures(
    unit: Tensor, failed: Tensor, options: Options, chosen: Hyperparameters | None = None
) -> Failures | None:
    """None if no run failed, or if the parameters do not say which do."""
    if not failed.any():
        return None
    values = failed.to(unit.dtype)[:, None]
    options = failure_options(options)
    seen = torch.ones_like(unit[:1])
    chosen = chosen or learn(unit, values, None, seen, options, Progress(False))
    regression = regress(unit, values, None, chosen, options)
    truth = values[regression.checked, 0]
    features = torch.cat([torch.ones_like(truth[:, None]), regression.left_out_mean], 1)
    link, ridge = unit.new_zeros(2), unit.new_tensor([1e-3, 1e-2])
    for _ in range(30):
        chance = (features @ link).sigmoid()
        curvature = (features.T * chance * (1 - chance)) @ features + ridge.diag()
        link = link + torch.linalg.solve(curvature, features.T @ (truth - chance) - ridge * link)
    loss = torch.nn.functional.binary_cross_entropy
    by_chance = loss(truth.mean().expand_as(truth), truth, reduction="sum")
    gain = by_chance - loss((features @ link).sigmoid(), truth, reduction="sum")
    return Failures(regression, link) if link[1] > 0 and gain > _EVIDENCE else None
