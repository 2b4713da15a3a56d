"""The sampling covariance of time averages, from the one record that they came from.

An average's covariance is the series' spectrum at frequency zero, over its length. The slowest
cosine waves of the record are nearly independent draws with that covariance (Lazarus, Lewis, Stock
and Watson, 2018), so their sample covariance estimates it, with known degrees of freedom.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mizzle.dynamics.statistics.balances import Floats, find_balances
from mizzle.errors import DataError, listing

# The fewest waves that will do, beyond one for each statistic, and how many times that is enough.
# More would gain little, and would hide a weak, slow variation behind the faster ones.
_FEWEST_SPARE, _PLENTY = 5, 3
# Each wave's half period spans at least this many correlation times.
_CORRELATION_TIMES = 2
# A short record understates its correlation time, as it cannot show the slowest variations.
_MARGIN = 2
# A balance shows in how the spectrum rises, so it is sought in faster waves, and in more of them.
# The slowest set that shows one is used.
_FASTER, _MORE = (1.5, 3, 6), 8


@dataclass(frozen=True)
class Averages:
    mean: Floats
    # Of so many samples.
    count: int
    covariance: Floats
    # The spectrum at low frequencies f, in radians a sample, is steady + stored * f^2.
    steady: Floats
    stored: Floats
    # In samples: the longest correlation time, and the half period of the fastest wave used.
    memory: float
    resolution: float

    @classmethod
    def of(cls, series: Floats, names: Sequence[str], interval: float, unknowns: int) -> "Averages":
        """`series` has the axes run, time and statistic. A time at which any is NaN is a gap.

        The covariances allow for their own noise, in a fit of so many `unknowns`.
        """
        from scipy import fft, linalg

        runs, length, size = series.shape
        present = np.isfinite(series.sum(-1))
        share, mean = present.mean(), series[present].mean(0)
        anomalies = np.where(present[..., None], series - mean, 0.0)
        memory = _longest_correlation(anomalies, _principal_axes(anomalies, mean, names))
        wanted = math.ceil(_PLENTY * (size + _FEWEST_SPARE) / (runs * share))
        most = int(length / (_CORRELATION_TIMES * memory))
        waves = min(most, wanted)
        freedom = int(runs * waves * share)
        if freedom < size + _FEWEST_SPARE:
            needed = (
                math.ceil((size + _FEWEST_SPARE) / (runs * share)) * _CORRELATION_TIMES * memory
            )
            raise DataError(
                f"The record is too short to show how {size} averages vary: it spans "
                f"{length * interval:.4g}, and they stay correlated for {memory * interval:.3g}. "
                f"It needs at least {needed * interval:.3g}, or fewer statistics. If it drifts or "
                "starts with a spin-up, leave that part out."
            )
        amplitudes = fft.dct(anomalies, axis=1, norm="ortho")[:, 1 : waves + 1].reshape(-1, size)
        # Over those waves a red spectrum has fallen a little from its value at zero.
        reach = math.pi * waves * (_MARGIN * memory - 1) / (2 * length) + 1e-9
        spectrum = amplitudes.T @ amplitudes / (len(amplitudes) * share) * reach / math.atan(reach)
        spectrum *= _inflation(freedom, size - unknowns)

        for searched in sorted({min(int(x * most), _MORE * wanted, length) for x in _FASTER}):
            free, balances = find_balances(anomalies, present, searched, spectrum)
            if balances:
                break
        count, resolution = int(present.sum()), length / waves
        if not balances:
            return cls(mean, count, spectrum / count, spectrum, 0 * spectrum, memory, resolution)
        tied = np.column_stack([balance.weights for balance in balances])
        back = np.linalg.inv(np.hstack([free, tied]))

        def of_statistics(among_free: Floats, among_tied: Floats) -> Floats:
            return np.asarray(back.T @ linalg.block_diag(among_free, among_tied) @ back)

        rest = free.T @ spectrum @ free
        steady = of_statistics(rest, np.diag([balance.steady for balance in balances]))
        stored = of_statistics(0 * rest, np.diag([balance.stored for balance in balances]))
        # A run's total is off by the change of each store, which is the running sum.
        stores = (anomalies @ tied).cumsum(1)
        stores = (stores - stores.mean(1, keepdims=True)).reshape(runs * length, -1)
        ends = of_statistics(0 * rest, 2 * stores.T @ stores / length)
        return cls(
            mean, count, steady / count + ends / count**2, steady, stored, memory, resolution
        )

    def covariance_of(self, weights: Floats) -> Floats:
        """That of an average with `weights` in time that rise from zero and fall back smoothly."""
        changes = np.diff(weights, prepend=0, append=0)
        return self.steady * float(weights @ weights) + self.stored * float(changes @ changes)


def _inflation(freedom: int, spare: int) -> float:
    """The factor on a covariance that makes up for its own noise, with `spare` statistics.

    With a Wishart estimate in the place of the true covariance, fitted values scatter more and
    their stated variance is too small. This factor brings the mean square of each one's error, in
    stated deviations, back to 1.
    """
    left = freedom - max(spare, 0)
    return freedom * (freedom - 1) / ((left - 1) * (left - 2))


def _principal_axes(anomalies: Floats, mean: Floats, names: Sequence[str]) -> Floats:
    """Combinations of the statistics that are uncorrelated. Refuses any that never varies."""
    rows = anomalies.reshape(-1, len(mean))
    spread = rows.std(0)
    if (constant := spread <= 1e-12 * np.abs(mean)).any():
        raise DataError(
            f"These statistics never change in the record: {listing(np.array(names)[constant])}. "
            "Leave them out."
        )
    variances, axes = np.linalg.eigh(rows.T @ rows / len(rows) / spread / spread[:, None])
    if variances[0] < 1e-12 and len(rows) > len(mean):
        tied = np.array(names)[np.abs(axes[:, 0]) > 1e-3]
        raise DataError(f"One of these statistics follows from the others: {listing(tied)}.")
    return np.asarray(axes / spread[:, None])


def _longest_correlation(anomalies: Floats, axes: Floats) -> float:
    """The longest integrated correlation time, of a statistic or of a combination, in samples."""
    from scipy import fft

    length, longest = anomalies.shape[1], 1.0
    padded = fft.next_fast_len(2 * length, real=True)
    for axis in (*np.eye(len(axes)), *axes.T):
        power = np.abs(fft.rfft(anomalies @ axis, padded)) ** 2
        covariance = fft.irfft(power.mean(0), padded)[:length]
        # Past the first lag at which it is lost in its own noise, the sum would add only noise.
        lost = np.argmax(covariance <= covariance[0] / math.sqrt(anomalies[..., 0].size))
        longest = max(longest, 2 * covariance[: lost or length].sum() / covariance[0] - 1)
    return longest
