"""Conversion between the units that files and models state."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mizzle.errors import DataError

# What meteorological files mean by these, where UDUNITS reads coulomb, farad and millibarn.
_AS_METEOROLOGISTS_MEAN = {"C": "degC", "F": "degF", "mb": "hPa"}


def convert(values: NDArray[Any], source: str, target: str, what: str) -> NDArray[Any]:
    """`values` in `target` units. `what` names them in an error."""
    if source == target:
        return values
    import cf_units

    try:
        start, end = (cf_units.Unit(_AS_METEOROLOGISTS_MEAN.get(u, u)) for u in (source, target))
        return np.asarray(start.convert(np.asarray(values, dtype=np.float64), end))
    except ValueError:
        raise DataError(
            f"{what} is in {source!r}, which cannot be converted to {target!r}. "
            "Correct its 'units' attribute, or convert it first."
        ) from None
