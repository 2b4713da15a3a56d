"""What a model says of its parameters and variables."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import xarray as xr
from torch import Tensor

from mizzle.dist.base import Distribution
from mizzle.dist.bounded import Truncated
from mizzle.errors import ModelError
from mizzle.execution.tensors import Value, as_tensor
from mizzle.io.units import in_units_of, is_ratio

State: TypeAlias = Mapping[str, Tensor]
# The share of a prior that may lie out of bounds, to be rejected draw by draw.
_NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class Parameter:
    """A constant of the physics. Its prior is cut off at its bounds."""

    # A few words, which become its long name.
    meaning: str
    # As UDUNITS writes them; "1" for none.
    units: str
    # Its value where none is given.
    default: float
    # What is believed of it before a calibration: a distribution from `mizzle.dist`.
    prior: Distribution
    # A value beyond these is refused.
    bounds: tuple[float, float] = (-math.inf, math.inf)

    def __post_init__(self) -> None:
        if not isinstance(self.prior, Distribution):
            raise ModelError(f"The prior of {self.meaning!r} must come from mizzle.dist.")
        self.check(f"The default of {self.meaning!r}", self.default)
        low, high = (bound if math.isfinite(bound) else None for bound in self.bounds)
        if (low, high) != (None, None) and self.prior.has_cdf and not self.prior.event_dim:
            support = self.prior.support
            lowest = max(self.bounds[0], float(getattr(support, "lower_bound", -math.inf)))
            highest = min(self.bounds[1], float(getattr(support, "upper_bound", math.inf)))
            below, above = self.prior.for_this_run().log_tails(as_tensor([lowest, highest]))
            if below[0].exp() + above[1].exp() > _NEGLIGIBLE:
                object.__setattr__(self, "prior", Truncated(self.prior, low, high))

    def check(self, name: str, value: float) -> None:
        low, high = self.bounds
        if not (low <= value <= high and math.isfinite(value)):
            units = "" if self.units == "1" else f" {self.units}"
            works = f" Its default, {self.default:g}, works." if low <= self.default <= high else ""
            raise ModelError(
                f"{name} = {value:g}{units} is outside its bounds, {low:g} to {high:g}.{works}"
            )


@dataclass(frozen=True)
class Variable:
    """A field of the state, or one that is derived from it."""

    # A few words, which become its long name. With a word such as "anomaly", 1 degC is 1 K.
    meaning: str
    # As UDUNITS writes them. "1" takes a ratio such as % as a fraction, and all else as it is.
    units: str
    # The axes of the grid that it lies along.
    dims: tuple[str, ...] = ()
    # Where a run starts, unless it is given a state: a number, an array or a DataArray.
    initial: Value = 0.0
    # A start beyond these is refused, and one that is fitted stays within them.
    bounds: tuple[float, float] = (-math.inf, math.inf)
    # Its name in CF's table, if it has one.
    standard_name: str | None = None

    def __post_init__(self) -> None:
        dims = (self.dims,) if isinstance(self.dims, str) else tuple(self.dims)
        object.__setattr__(self, "dims", dims)

    @property
    def attrs(self) -> dict[str, str]:
        """Its CF attributes."""
        named = {"standard_name": self.standard_name} if self.standard_name else {}
        return {"long_name": self.meaning, "units": self.units, **named}

    def units_for(self, stated: str | None) -> str:
        """The units in which the model holds data that are in `stated` ones."""
        return stated if stated and self.units == "1" and not is_ratio(stated) else self.units

    def converted(self, array: xr.DataArray, owner: str) -> xr.DataArray:
        """`array` in those units. `owner` names it in an error."""
        units = self.units_for(str(array.attrs.get("units") or ""))
        return in_units_of(array, units, owner, self.attrs)
