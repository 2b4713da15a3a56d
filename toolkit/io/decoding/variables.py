"""From a file's stored variables to values, dates and text, with what the user states."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from mizzle.io.calendars import decode_times, digit_units, is_dated
from mizzle.io.contents import new_variable
from mizzle.io.decoding import cells
from mizzle.io.decoding.masking import STORAGE_ATTRIBUTES, Rules, Verdict, decode
from mizzle.io.options import Options
from mizzle.io.report import Report
from mizzle.io.roles import YEAR_NAME, role_of
from mizzle.io.units import parse_units

_TEXT_TIME = re.compile(r"text_time|yyyy.mm.dd.*", re.IGNORECASE)


@dataclass(frozen=True)
class Decoder:
    """Decodes the variables of one file. `options` have that file's spelling."""

    source: Path
    options: Options
    report: Report

    def state(self, name: str, attrs: dict[str, Any]) -> None:
        """Correct `attrs` with what the user states."""
        if name in self.options.units:
            attrs["units"] = self.options.units[name]
        if name == self.options.time_variable:
            attrs["standard_name"] = "time"
        if self.options.calendar and (
            is_dated(attrs.get("units")) or role_of(name, attrs) == "time"
        ):
            attrs["calendar"] = self.options.calendar

    def decode(
        self,
        name: str,
        dims: tuple[str, ...],
        stored: NDArray[Any],
        attrs: dict[str, Any],
        *,
        is_data: bool,
        dated: bool = True,
        verdict: Verdict | None = None,
    ) -> xr.Variable:
        """`attrs` have been through `state`. Without `dated`, numbers stay numbers."""
        role, what = role_of(name, attrs), f"{name!r} in {self.source}"
        kept = {key: value for key, value in attrs.items() if key not in STORAGE_ATTRIBUTES}
        if kept.get("standard_name") == "unknown":  # As GRIB converters write it.
            del kept["standard_name"]
        values, units = stored, attrs.get("units")
        if stored.dtype.kind in "fiu":
            rules = self._rules(
                name, is_data=is_data and not is_dated(units), is_axis=dims == (name,)
            )
            values = decode(stored, attrs, rules, verdict or Verdict(), self.report.masked[name])
            units = units or (digit_units(values) if role == "time" else None)
            if dated and is_dated(units):
                values = decode_times(values, str(units), str(attrs.get("calendar", "")), what)
            elif is_data:
                self._check_units(name, values, kept)
        elif stored.dtype.kind in "UO" and (role == "time" or _TEXT_TIME.fullmatch(str(units))):
            values = self._dates_from_text(stored, attrs.get("calendar"), what)
        if values.dtype.kind == "M" or (values.dtype.kind == "O" and values is not stored):
            kept = {key: value for key, value in kept.items() if key not in ("units", "calendar")}
            values = values.astype("datetime64[us]") if values.dtype.kind == "M" else values
        return new_variable(dims, values, kept)

    def _rules(self, name: str, *, is_data: bool, is_axis: bool) -> Rules:
        options = self.options
        stated = [*options.missing.get(name, ()), *(options.missing.get("", ()) if is_data else ())]
        is_axis = is_axis or YEAR_NAME.fullmatch(name) is not None
        least = np.inf if is_axis or "sentinels" in options.ignore else 0 if is_data else 998
        return Rules(
            [] if is_axis else [code for code in stated if not isinstance(code, str)],
            options.valid_range.get(name),
            # Longitudes from 0 to 360 often sit beside a range of -180 to 180.
            use_declared_range=is_data and "valid_range" not in options.ignore,
            least_sentinel=least,
        )

    def _check_units(self, name: str, values: NDArray[Any], attrs: dict[str, Any]) -> None:
        units = attrs.get("units")
        if name in self.options.units or not values.size:
            return
        if not re.search(r"^C$|(?i:cel|deg.*c$|°C)", str(units)):
            return
        low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
        if low > 150 and high < 350 and parse_units(str(units)) == parse_units("degC"):
            attrs["units"] = "K"
            self.report.note(
                f"{name!r} says {units!r}, but all its values lie between 150 and 350, so it is "
                f"taken to be in K. If it is not, state units = {{{name} = 'degC'}}."
            )

    def _dates_from_text(self, stored: NDArray[Any], calendar: Any, what: str) -> NDArray[Any]:
        texts = pd.Series(stored.ravel(), dtype=object).dropna()
        if not all(isinstance(text, str) for text in texts):
            return stored
        texts = texts.astype(str).str.strip()
        texts = texts[~texts.isin(cells.MISSING)]
        if texts.empty or not (self.options.date_format or cells.is_date(texts.iloc[0])):
            return stored
        dates = cells.parse_dates(texts, lambda _: what, self.options.date_format, calendar)
        return dates.reindex(range(stored.size)).to_numpy().reshape(stored.shape)
