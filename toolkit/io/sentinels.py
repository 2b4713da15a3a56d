"""Codes for "missing" that a file uses without declaring them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_NINES = (99, 99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 99999.9, 999999)
_HUGE = (1e20, 1e30, 1e32, 1e33, 1e34, 1e35, 1e36, 1e37, 1e38, 9.96921e36, 9.999e20, 3.4028235e38)
# What networks use beside those, for a trace, a fault or a value that was not taken.
_OTHERS = (9.99, 666, 777, 888, 6666, 6999, 7777, 8888, 9998, 32767, 32768, 9.99e8, 9.99e33)
_CODES = np.array(
    [-code for code in (*_NINES, *_HUGE, *_OTHERS)] + [c for c in (*_NINES, *_HUGE) if c >= 999]
)
# A few values do not show that 999 is far from the usual.
_FEWEST_BESIDE_999 = 10


def find_sentinels(values: NDArray[Any], least: float = 0) -> list[float]:
    """The customary codes, above `least` in size, that lie far outside the rest of `values`."""
    found: list[float] = []
    while values.size:
        low, high = float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))
        ends = [end for end in {low, high} if abs(end) > least and is_code(end)]
        if not ends:
            break
        found += ends
        values = values[~np.isin(values, ends) & (values == values)]
    if not values.size:
        return [code for code in found if code <= -999 or abs(code) >= 1e20]
    if found and min(found) <= -999:
        # A stray code that is not listed must not shelter these.
        usual = np.nanpercentile(values, [5, 95], method="nearest").astype(float)
    return [
        code
        for code in found
        if _stands_apart(code, *(usual if code <= -999 else (low, high)))
        if not 0 < code < 1000 or values.size >= _FEWEST_BESIDE_999
    ]


def _stands_apart(code: float, low: float, high: float) -> bool:
    """Depths that run to -9999 m pass through it, and a code does not."""
    share = 0.5 if abs(code) < 1e19 else 1 - 1e-6
    return max(low - code, code - high) > max(high - low, share * abs(code))


def is_code(value: float) -> bool:
    size = abs(float(value))
    return size > 9.9 and bool((np.abs(_CODES - value) <= 2e-7 * size).any())
