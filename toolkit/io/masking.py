"""The missing values that xarray's decoding leaves in."""

import numpy as np
import xarray as xr

_RANGE_ATTRIBUTES = ("valid_min", "valid_max", "valid_range")


def mask_invalid(decoded: xr.Variable, stored: xr.Variable) -> tuple[xr.Variable, int]:
    """`decoded` with NaN for netCDF's default fill and outside the valid range, and their count."""
    from netCDF4 import default_fillvals

    if decoded.dtype.kind not in "fiu" or stored.dtype.kind not in "fiu":
        return decoded, 0
    attrs, values = stored.attrs, decoded.to_numpy()
    invalid = np.zeros(values.shape, dtype=bool)
    # Bytes have no default fill: the netCDF guide counts all 256 values as data.
    if "_FillValue" not in attrs and stored.dtype.itemsize > 1:
        invalid |= stored.to_numpy() == stored.dtype.type(default_fillvals[stored.dtype.str[1:]])
    declared = np.ravel(attrs.get("valid_range", ()))
    low, high = declared if len(declared) == 2 else map(attrs.get, _RANGE_ATTRIBUTES[:2])
    for limit, beyond in ((low, np.less), (high, np.greater)):
        kind = np.asarray(limit).dtype.kind
        if kind not in "fiu":
            continue
        # CF says that a limit is packed like the data. Floats beside packed integers are not.
        if kind == "f" and stored.dtype.kind != "f":
            invalid |= beyond(values, np.asarray(limit))
        else:
            pair = stored.to_numpy(), np.asarray(limit).astype(stored.dtype)
            unsigned = str(attrs.get("_Unsigned")).lower() == "true"
            invalid |= beyond(*(x.view(f"u{x.itemsize}") if unsigned else x for x in pair))
    invalid &= ~np.isnan(values)
    cleaned = decoded.copy(
        deep=False, data=np.where(invalid, np.nan, values) if invalid.any() else values
    )
    cleaned.attrs = {k: v for k, v in decoded.attrs.items() if k not in _RANGE_ATTRIBUTES}
    return cleaned, int(invalid.sum())
