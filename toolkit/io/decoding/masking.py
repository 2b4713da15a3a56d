"""From stored numbers to values: unpacking, and masking what is not data."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mizzle.io.report import DECLARED
from mizzle.io.sentinels import find_sentinels, is_code

# They describe the file and not the values, and would corrupt a copy that was saved with them.
STORAGE_ATTRIBUTES = frozenset(
    {"_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned", "_Encoding"}
    | {"valid_min", "valid_max", "valid_range", "unpacked_valid_range", "actual_range"}
    | {"_ChunkSizes", "least_significant_digit", "coordinates"}
)

_IN_CACHE = 2**15

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Rules:
    """What to mask beyond what the variable declares. Stated values are in unpacked units."""

    missing: Sequence[float] = ()
    valid_range: Sequence[float] | None = None
    use_declared_range: bool = True
    # Undeclared codes count only if they are larger than this.
    least_sentinel: float = 0


@dataclass
class Verdict:
    """What only the values can tell. `decode` fills in what is not yet known."""

    limits_are_packed: bool | None = None
    sentinels: list[float] | None = None


def decoded_dtype(stored: np.dtype[Any], attrs: Mapping[str, Any]) -> np.dtype[Any]:
    """The smallest float that holds the values."""
    factors = [np.asarray(attrs[k]).dtype for k in ("scale_factor", "add_offset") if k in attrs]
    return np.result_type(stored, np.float32, *(f if f.kind == "f" else float for f in factors))


def decode(
    stored: NDArray[Any],
    attrs: Mapping[str, Any],
    rules: Rules,
    verdict: Verdict,
    counts: Counter[str],
) -> NDArray[Any]:
    """The unpacked values, with NaN for each that is not data, counted by reason in `counts`."""
    dtype = decoded_dtype(stored.dtype, attrs)
    signed = stored.dtype
    if str(attrs.get("_Unsigned")).lower() == "true" and signed.kind == "i":
        stored = stored.view(signed.str.replace("i", "u"))
    if not stored.size:
        return stored.astype(dtype) if _is_packed(attrs) else stored
    values = _unpacked(stored, attrs, dtype) if _is_packed(attrs) else stored
    masked, count = np.zeros(stored.shape, bool), 0
    if np.isnan(low := stored.min()):
        masked, low = np.asarray(np.isnan(stored)), np.fmin.reduce(stored, None)
        counts[DECLARED] += (count := int(np.count_nonzero(masked)))
    span = np.array([low, np.fmax.reduce(stored, None) if count else stored.max()])

    def mask(reason: str, found: Mask) -> None:
        nonlocal count
        np.logical_or(masked, found, out=masked)
        counts[reason] += (total := int(np.count_nonzero(masked))) - count
        count = total

    for reason, found in _faults(stored, signed, values, attrs, rules, verdict, masked, span):
        mask(reason, found)
    if count:
        values = values.astype(dtype, copy=not values.flags.writeable)
        np.copyto(values, np.nan, where=masked)
    if verdict.sentinels is None:
        # Floats that were masked in place are NaN by now.
        rest = stored[~masked] if count and values is not stored else stored
        codes = find_sentinels(
            rest if count or any(map(is_code, span)) else span, rules.least_sentinel
        )
        # Packing spreads real values over all the small positive codes.
        verdict.sentinels = [code for code in codes if not _is_packed(attrs) or code <= -999]
    for code in verdict.sentinels:
        if (found := stored == code).any():
            mask(f"equal to the undeclared code {code:g}", found)
            values = values.astype(dtype, copy=not values.flags.writeable)
            values[found] = np.nan
    return values


def _unpacked(stored: NDArray[Any], attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    scale, offset = _factor(attrs, "scale_factor", 1), _factor(attrs, "add_offset", 0)
    flat, values = stored.ravel(), np.empty(stored.size, dtype)
    for start in range(0, stored.size, _IN_CACHE):
        part = values[start : start + _IN_CACHE]
        part[:] = flat[start : start + _IN_CACHE]
        part *= scale
        part += offset
    return values.reshape(stored.shape)


def _faults(
    stored: NDArray[Any],
    signed: np.dtype[Any],
    values: NDArray[Any],
    attrs: Mapping[str, Any],
    rules: Rules,
    verdict: Verdict,
    masked: Mask,
    span: NDArray[Any],
) -> Iterator[tuple[str, Mask]]:
    """Each reason to mask, and where it applies. `masked` grows as the caller applies them.

    The `span` of the stored values rules out most, without a pass over them.
    """
    from netCDF4 import default_fillvals

    packed = values is not stored
    fills = {*_numbers(attrs.get("_FillValue")), *_numbers(attrs.get("missing_value"))}
    codes = dict.fromkeys(fills, DECLARED)
    # Bytes have no default fill: the netCDF guide counts all 256 values as data.
    if "_FillValue" not in attrs and signed.itemsize > 1:
        codes.setdefault(default_fillvals[signed.str[1:]], "never written")
    for code, reason in codes.items():
        slack = 1e-6 * abs(code)
        if signed != stored.dtype or float(span[0]) - slack <= code <= float(span[1]) + slack:
            yield reason, _equals(stored.view(signed) if code < 0 else stored, code)
    for code in rules.missing:
        yield f"equal to {code:g}", _equals(stored, code) | _equals(values, code)
    if rules.valid_range is not None:
        low, high = rules.valid_range
        yield "outside the stated range", (values < low) | (values > high)
    elif rules.use_declared_range and (limits := _declared_range(attrs, signed, stored.dtype)):
        outside = _outside(stored, *limits)
        if packed:
            slack = abs(_factor(attrs, "scale_factor", 1)) / 2
            unpacked = _outside(values, limits[0] - slack, limits[1] + slack)
            if verdict.limits_are_packed is None:
                losses = (
                    float(np.mean(x[~masked])) if not masked.all() else 0.0
                    for x in (outside, unpacked)
                )
                verdict.limits_are_packed = _are_packed(limits, stored.dtype, attrs, *losses)
            outside = outside if verdict.limits_are_packed else unpacked
        yield "outside the valid range", outside
    if np.isinf(span).any():
        yield "infinite", np.isinf(stored)


def _declared_range(
    attrs: Mapping[str, Any], signed: np.dtype[Any], dtype: np.dtype[Any]
) -> tuple[Any, Any] | None:
    limits = _numbers(attrs.get("valid_range"))
    if len(limits) != 2:
        lows, highs = _numbers(attrs.get("valid_min")), _numbers(attrs.get("valid_max"))
        if not lows and not highs:
            return None
        limits = [*lows, -np.inf][:1] + [*highs, np.inf][:1]
    if signed != dtype:
        limits = [x % 256**dtype.itemsize if isinstance(x, int) else x for x in limits]
    return min(limits), max(limits)


def _outside(stored: NDArray[Any], low: float, high: float) -> Mask:
    if stored.dtype.kind == "f":
        # A limit in float64 must not cut off the same number in float32.
        with np.errstate(over="ignore"):
            low, high = np.array([low, high], dtype=np.float64).astype(stored.dtype)
    return np.asarray((stored < low) | (stored > high))


def _are_packed(
    limits: Sequence[float],
    stored: np.dtype[Any],
    attrs: Mapping[str, Any],
    lost_if_packed: float,
    lost_if_unpacked: float,
) -> bool:
    """CF says that limits are packed like the data, but many files give them unpacked."""
    if (lost_if_packed > 0.5) != (lost_if_unpacked > 0.5):
        return lost_if_unpacked > 0.5
    stated = [limit for limit in limits if np.isfinite(limit)]
    if stored.kind == "f" or not any(isinstance(limit, float) for limit in stated):
        return True
    scale, offset = _factor(attrs, "scale_factor", 1), _factor(attrs, "add_offset", 0)
    return any(abs(limit) > abs(offset) + abs(scale) * 256.0**stored.itemsize for limit in stated)


def _is_packed(attrs: Mapping[str, Any]) -> bool:
    return _factor(attrs, "scale_factor", 1) != 1 or _factor(attrs, "add_offset", 0) != 0


def _factor(attrs: Mapping[str, Any], name: str, default: float) -> float:
    value = attrs.get(name)
    # Widened as it was written: float32's 0.01 is otherwise 0.009999999776.
    written = str(value) if isinstance(value, np.float32) else value
    return float(next(iter(_numbers(written)), default))


def _numbers(attribute: Any) -> list[Any]:
    """The numbers in an attribute, which some files write as text."""
    if attribute is None:
        return []
    if not isinstance(attribute, str | bytes):
        numbers = np.ravel(attribute)
        return numbers.tolist() if numbers.dtype.kind in "fiu" else []
    try:
        return [float(word.rstrip("f")) for word in str(attribute).replace(",", " ").split()]
    except ValueError:
        return []


def _equals(array: NDArray[Any], code: float) -> Mask:
    if array.dtype.kind != "f":
        return np.asarray(array == code)
    # One of the two has often been through float32.
    with np.errstate(over="ignore"):
        single = np.float32(code)
        if array.dtype == np.float32:
            return np.asarray(array == single)
        return np.asarray((array == code) | (array == single) | (array == float(str(single))))
