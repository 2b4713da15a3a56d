"""The iterative ensemble Kalman smoother."""

import math
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mizzle.assimilation.forecasting import Forecaster
from mizzle.assimilation.inflation import FiniteSize
from mizzle.assimilation.method import EnsembleKalman, Problem, Update
from mizzle.errors import SettingsError


class IEnKS(EnsembleKalman):
    """Bocquet and Sakov's smoother: Gauss-Newton on the members' weights, `window` cycles back.

    Each iteration reruns the ensemble through the window and fits the newest observations, until a
    step is below `tolerance` deviations of the analysis. The window then slides by one cycle.
    """

    name: ClassVar[str] = "ienks"

    # In cycles.
    window: int = Field(default=1, ge=1)
    # The most Gauss-Newton steps in a cycle.
    iterations: int = Field(default=10, ge=1)
    tolerance: float = Field(default=0.01, ge=0)

    @property
    def lag(self) -> int:
        return self.window

    def prepare(self, forecaster: Forecaster, members: Tensor) -> None:
        if (dynamics := forecaster.system.dynamics).noisy:
            raise SettingsError(
                f"The smoother fits a deterministic run, but {type(dynamics).__name__} is "
                "stochastic. Choose a filter, or give the noise as model_error."
            )

    def analyse(self, problem: Problem, memory: None) -> Update:
        count, mean = len(problem.start), problem.start.mean(0)
        anomalies, forecast, predicted = problem.start - mean, problem.forecast, problem.predicted
        weights = anomalies.new_zeros(count)
        transform = inverse = torch.eye(count, dtype=mean.dtype, device=mean.device)
        start, analysis, effective = problem.start, forecast, _projection(anomalies)
        for iteration in range(self.iterations):
            if iteration:
                forecast, (*_, predicted) = problem.rerun(start)
                predicted = torch.where(problem.precision > 0, predicted, 0.0)
                if not math.isfinite(float(forecast.sum() + predicted.sum())):
                    break
            centre = predicted.mean(0)
            # The slope of the prediction along each of the original anomalies.
            slopes = inverse @ ((predicted - centre) * problem.precision)
            slopes = slopes if effective is None else effective @ (effective.T @ slopes)
            curvatures, directions = torch.linalg.eigh(slopes @ slopes.T)
            curvatures = curvatures.clamp(min=0)
            stiffness = self._stiffness(curvatures, weights)
            downhill = (slopes @ problem.misfits(centre) - stiffness * weights) @ directions
            total = curvatures + stiffness
            step = directions @ (downhill / total)
            scales = ((count - 1) / total).sqrt()
            weights, transform = weights + step, (directions * scales) @ directions.T
            start = torch.addmm(mean, transform + weights, anomalies)
            # The last step reaches the analysis time through the linearised model.
            latest = forecast.mean(0)
            analysis = torch.addmm(latest, (transform + step) @ inverse, forecast - latest)
            inverse = (directions / scales) @ directions.T
            if float((downhill.square() / total).sum()) < self.tolerance**2 * count:
                break
        return Update(analysis, start)

    def _stiffness(self, curvatures: Tensor, weights: Tensor) -> Tensor | float:
        """The precision of the weights' prior: members - 1, unless the covariance is in doubt."""
        count = len(weights)
        if not isinstance(self.inflation, FiniteSize):
            return count - 1.0
        # The prior is (1 + 1 / n + w'w)^(-n / 2). Its mode is drawn back towards no inflation as
        # the observations lose their effect (Bocquet, Raanes and Hannart 2015).
        kept = ((count - 1) / (curvatures + count - 1)).mean()
        correction = (1 - 1 / count**2) ** (kept / 2)
        offset = (1 + 1 / count) / correction + weights.square().sum() / self.inflation.certainty
        return count * correction / offset


def _projection(anomalies: Tensor) -> Tensor | None:
    """A basis of the weights that move the state, if the members outnumber its variables.

    Along the others a prediction's slope is only the model's curvature, which no step can follow.
    """
    if anomalies.shape[1] >= len(anomalies) - 1:
        return None
    basis, sizes, _ = torch.linalg.svd((anomalies / anomalies.norm(dim=0)).nan_to_num(0.0), False)
    return basis * (sizes > 100 * torch.finfo(sizes.dtype).eps)  # type: ignore[no-any-return]
