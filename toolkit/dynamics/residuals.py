"""How each misfit of a run follows from the last, as it does where the model is wrong."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mizzle.execution.tensors import as_tensor

# A fit is doubted past these: a misfit in stated errors; and a correlation, also in its own errors.
_MOST_MISFIT, _MOST_CORRELATION, _SIGNIFICANT = 3.0, 0.5, 5.0


class Residuals:
    """Pairs each of `values`, which have time first, with the one before it at the same place."""

    def __init__(self, values: NDArray[np.float64], times: Sequence[float]) -> None:
        series = values.reshape(len(values), -1)
        place, time = np.nonzero(~np.isnan(series.T))
        self.entries = time * series.shape[1] + place
        self.values = series.ravel()[self.entries]
        self.later = np.flatnonzero(place[1:] == place[:-1]) + 1
        gaps = np.take(times, time[self.later]) - np.take(times, time[self.later - 1])
        # In units of the usual gap.
        self.gaps = gaps / np.median(gaps) if len(gaps) else gaps

    def correction(self, expected: Tensor, scale: Tensor, correlation: Tensor) -> Tensor:
        """What the log density of independent errors gains if they are red noise instead."""
        earlier, later = self._pairs(self._standard(expected, scale))
        decay = as_tensor(self.gaps) * correlation.log()
        left = -torch.expm1(2 * decay)
        surprise = (later - decay.exp() * earlier).square() / left
        return (later.square() - surprise - left.log()).sum() / 2

    def problems(self, name: str, expected: Tensor, scale: Tensor) -> list[str]:
        """Why errors that were said to be independent, and of this `scale`, cannot be."""
        standard = self._standard(expected, scale)
        earlier, later = self._pairs(standard)
        misfit = float(standard.square().mean().sqrt())
        correlation = float(earlier @ later / (earlier.norm() * later.norm()))
        advice = (
            "so the intervals are too narrow. Leave out `error`, to fit it with its correlation."
        )
        if misfit > _MOST_MISFIT and len(standard) > 2:
            return [f"The fit misses {name!r} by {misfit:.2g} times its stated error, {advice}"]
        least = max(_MOST_CORRELATION, _SIGNIFICANT / math.sqrt(len(later) or 1))
        if correlation > least and misfit > 0.8:
            return [f"Each misfit of {name!r} follows the last (by {correlation:.2f}), {advice}"]
        return []

    def _standard(self, expected: Tensor, scale: Tensor) -> Tensor:
        entries = torch.from_numpy(self.entries).to(expected.device)
        scale = scale.expand(expected.shape).flatten()[entries] if scale.ndim else scale
        return (as_tensor(self.values) - expected.flatten()[entries]) / scale

    def _pairs(self, standard: Tensor) -> tuple[Tensor, Tensor]:
        later = torch.from_numpy(self.later).to(standard.device)
        return standard[later - 1], standard[later]
