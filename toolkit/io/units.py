"""Conversion between the units that files and models state."""

import functools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mizzle.errors import DataError

if TYPE_CHECKING:
    import xarray as xr

WATER_DENSITY = "1000 kg m-3"
GRAVITY = "9.80665 m s-2"

_DEGREES = r"(?i:deg(?:ree)?s?\.?|°|º)[ _]?"
# What meteorologists write, where UDUNITS reads nothing, or coulomb, farad and millibarn.
_SPELLINGS = {
    rf"{_DEGREES}(?i:c|celsius|centigrade)|(?i:centigrade)|oC|C": "degC",
    rf"{_DEGREES}(?i:f|fahrenheit)|F": "degF",
    rf"{_DEGREES}(?i:k|kelvin)": "K",
    r"(?i:mb|hpa)": "hPa",
    r"gpm|(?i:geopotential met(?:er|re)s?)|m of water(?: equivalent)?": "m",
    r"(?i:deg)": "degree",
    r"(?i:kts?)": "knot",
    r"(?i:mph)": "mile/hour",
    r"(?i:mon)": "month",
    r"(?i:decades?)": "(10 year)",
    r"(?i:psu)": "1e-3",
    r"ms(?=(?:\^|\*\*)?-[12])": "m s",
    r"Wm(?=(?:\^|\*\*)?-2)": "W m",
    r"kgm(?=(?:\^|\*\*)?-[23])": "kg m",
}
_PLAIN_NUMBER = {"unitless", "dimensionless", "none", "fraction", "-", "(0 - 1)", "0-1"}
_SUPERSCRIPTS = str.maketrans("⁻¹²³\N{MINUS SIGN}", "-123-")


def udunits_spelling(text: str) -> str:
    """`text` as UDUNITS, and so CF, needs it written."""
    spelling = text.strip().translate(_SUPERSCRIPTS)
    if spelling.lower() in _PLAIN_NUMBER:
        spelling = "1"
    # Carbon is counted by its mass: "PgC/yr", "g C m-2".
    spelling = re.sub(r"\b([kMGTP]?g|Gt) ?C(?![A-Za-z])", r"\1", spelling)
    for written, meant in _SPELLINGS.items():
        spelling = re.sub(rf"(?<![A-Za-z_°])(?:{written})(?![A-Za-z_])", meant, spelling)
    return spelling


@functools.lru_cache(maxsize=1024)
def parse_units(text: str) -> Any:
    """The cf_units Unit that `text` means, or None."""
    import cf_units

    try:
        with cf_units.suppress_errors():
            unit = cf_units.Unit(udunits_spelling(text))
    except ValueError:
        return None
    return None if unit.is_unknown() or unit.is_no_unit() else unit


def convert(
    values: NDArray[Any], source: str, target: str, what: str, *, difference: bool = False
) -> NDArray[Any]:
    """`values` in `target` units. `what` names them in an error.

    A depth of water converts to a mass for each area. A `difference` takes no offset.
    """
    if source == target:
        return values
    start, end = parse_units(source), parse_units(target)
    for text, unit in ((source, start), (target, end)):
        if unit is None:
            raise DataError(
                f"{what} is in {source!r} and is needed in {target!r}, but {text!r} is not a known "
                "unit. State the right one with units= when you open the file, or under "
                "[observations.units]."
            )
    if not _is_same_quantity(start, end):
        start = _as_equivalent(start, end, geopotential="gpm" in (source, target))
    if start is None:
        raise DataError(
            f"{what} is in {source!r}, which cannot be converted to {target!r}. "
            "Correct its 'units' attribute, or convert it first."
        )
    converted = np.asarray(start.convert(np.asarray(values, dtype=np.float64), end))
    return converted - start.convert(0.0, end) if difference else converted


def in_units_of(
    array: "xr.DataArray", units: str, owner: str, like: Mapping[Any, Any] | None = None
) -> "xr.DataArray":
    """`array` in float64 and in `units`, which it is taken to be in if it states none.

    `like` are the attributes of what it stands for, which may show that it is a difference.
    """
    if array.dtype.kind not in "fiub":
        raise DataError(f"{owner} must hold numbers, not {array.dtype.name}.")
    difference = is_difference(array.name, array.attrs) or is_difference("", like or {})
    values, stated = array.to_numpy().astype(np.float64), str(array.attrs.get("units") or units)
    values = convert(values, stated, units, owner, difference=difference)
    return array.copy(deep=False, data=values).assign_attrs(units=units)


def is_ratio(units: str) -> bool:
    """Whether `units` are a multiple of 1, as % and g/kg are. Salinity's 1e-3 is only a habit."""
    unit = parse_units(units)
    if unit is None or (unit == parse_units("psu") and "/" not in units and "-1" not in units):
        return False
    return bool(unit.is_convertible("1")) and "rad" not in unit.definition


def is_difference(name: object, attrs: Mapping[Any, Any]) -> bool:
    """Whether a variable holds changes or spreads, of which 1 degC is 1 K."""
    if (stated := str(attrs.get("units_metadata"))).endswith(("difference", "on_scale")):
        return stated.endswith("difference")
    names = (name, attrs.get("standard_name"), attrs.get("long_name"))
    words = (
        r"anom|difference|uncertainty|deviation|(diurnal|daily|temperature)[ _]range|(?<![a-z])"
        r"(err(or)?|std(ev)?|sd|rmse?|spread|trend|increment|dtr"
        r"|(?<!climate.)(?<!phase.)change"
        r"|warming(?!.level)|bias(?!.?(corr|adj)))(?![a-z])"
    )
    return bool(re.search(words, " ".join(map(str, names)), re.IGNORECASE))


def in_degrees(values: NDArray[Any], units: object) -> NDArray[Any]:
    """Latitudes or longitudes in degrees north or east."""
    text = str(units).lower()
    values = np.degrees(values) if text.startswith("rad") else values
    is_reversed = re.fullmatch(r"(deg(ree)?s?[_ ]?|°)(w|west|south)|.*[_ °]s", text)
    return -values if is_reversed else values


def _is_same_quantity(start: Any, end: Any) -> bool:
    if not start.is_convertible(end):
        return False
    # UDUNITS would also take a unit to its reciprocal, such as seconds to hertz.
    return bool(start.convert(2.0, end) >= start.convert(1.0, end))


def _as_equivalent(start: Any, end: Any, *, geopotential: bool) -> Any:
    """`start` times or over the constant that makes it the same quantity as `end`, or None."""
    pairs = [("m", "kg m-2", WATER_DENSITY), ("m s-1", "kg m-2 s-1", WATER_DENSITY)]
    pairs += [("m", "m2 s-2", GRAVITY)] if geopotential else []
    for plain, weighted, constant in (map(parse_units, pair) for pair in pairs):
        if _is_same_quantity(start, plain) and _is_same_quantity(end, weighted):
            return start * constant
        if _is_same_quantity(start, weighted) and _is_same_quantity(end, plain):
            return start / constant
    return None
