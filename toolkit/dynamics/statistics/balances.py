"""Combinations of statistics that a budget ties together, as that of energy does.

Such a combination is nearly the rate of change of some store, so its average over a record is the
change of that store over the record's length. That is far less than its slow waves suggest, since
their variance rises with frequency: at frequency f it is `steady + stored * f^2`.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The log odds against a flat spectrum that a balance needs. The combination was chosen to look
# like one, so it needs more for each statistic that there was to choose from.
_LOG_ODDS, _LOG_ODDS_A_STATISTIC = 2.0, 0.5
_KNEES = 40


@dataclass(frozen=True)
class Balance:
    # The combination, as a weight for each statistic.
    weights: Floats
    steady: float
    stored: float


def find_balances(
    anomalies: Floats, present: NDArray[np.bool_], waves: int, spectrum: Floats
) -> tuple[Floats, list[Balance]]:
    """The combinations that are not balances, as columns; and the balances, uncorrelated with them.

    `anomalies` have the axes run, time and statistic, and `spectrum` is their usual estimate.
    """
    from scipy import fft, linalg

    runs, length, size = anomalies.shape
    # Sines, as cosines would also see the change of a store from one end to the other.
    amplitudes = fft.dst(anomalies, axis=1, norm="ortho")[:, :waves].reshape(-1, size)
    amplitudes /= math.sqrt(present.mean())
    offset = fft.dst(present.astype(float), axis=1, norm="ortho")[:, :waves].reshape(-1, 1)
    frequencies = np.tile(np.pi * np.arange(1, waves + 1) / length, runs)
    # From the combination that most lacks slow waves to that which most has them.
    slow = amplitudes / np.hypot(frequencies, frequencies[-1] / 4)[:, None]
    axes = linalg.eigh(slow.T @ slow, amplitudes.T @ amplitudes)[1]
    balances: list[Balance] = []
    for index in range(size):
        others = axes[:, index + 1 :]
        fit = _Fit(
            amplitudes @ axes[:, index], np.hstack([offset, amplitudes @ others]), frequencies
        )
        if fit.log_odds < _LOG_ODDS + _LOG_ODDS_A_STATISTIC * (size - index - 1):
            break
        # What is not known of the combination lets in some of the others' variance.
        leak = float(np.sum(fit.doubt[1:, 1:] * (others.T @ spectrum @ others)))
        weights = axes[:, index] - others @ fit.slopes[1:]
        balances.append(Balance(weights, fit.steady + leak, fit.stored))
    return axes[:, len(balances) :], balances


class _Fit:
    """A regression whose errors have the variance `stored * (knee^2 + f^2)`.

    The results are posterior means, with flat priors on the slopes and on the knee's logarithm.
    """

    def __init__(self, values: Floats, others: Floats, frequencies: Floats) -> None:
        knees = np.geomspace(frequencies[0] / 10, frequencies[-1], _KNEES)
        # The last row is a flat spectrum.
        shapes = np.vstack([knees[:, None] ** 2 + frequencies**2, np.ones_like(frequencies)])
        weighted = others.T / shapes[:, None]
        inverse = np.linalg.inv(weighted @ others)
        slopes = (inverse @ (weighted @ values)[..., None])[..., 0]
        squares = ((values - slopes @ others.T) ** 2 / shapes).sum(1)
        freedom = len(values) - others.shape[1]
        logs = np.linalg.slogdet(inverse)[1] - np.log(shapes).sum(1) - freedom * np.log(squares)
        logs = (logs[:-1] - logs[-1]) / 2 - math.log(_KNEES)
        self.log_odds = float(np.logaddexp.reduce(logs))
        chances = np.exp(logs - self.log_odds)
        scales = chances * squares[:-1] / (freedom - 2)
        self.steady, self.stored = float(scales @ knees**2), float(scales.sum())
        self.slopes: Floats = chances @ slopes[:-1]
        self.doubt: Floats = np.tensordot(scales, inverse[:-1], 1)
