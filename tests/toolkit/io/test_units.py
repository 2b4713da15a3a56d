import numpy as np
import pytest

import mizzle as mz
from mizzle.io.units import convert, is_difference


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        *[
            (celsius, "K", 274.15)
            for celsius in ("C", "degC", "deg C", "degrees_C", "°C", "Celsius")
        ],
        ("F", "degC", -155 / 9),
        ("C/decade", "K year-1", 0.1),
        ("km", "m", 1000),
        ("mb", "hPa", 1),
        ("hPa", "Pa", 100),
        ("mm/day", "kg m-2 s-1", 1 / 86400),
        ("kg m**-2", "mm", 1),
        ("m of water equivalent", "kg m-2", 1000),
        ("gpm", "m2 s-2", 9.80665),
        ("ms-1", "km/h", 3.6),
        ("kts", "m s-1", 1852 / 3600),
        ("W m⁻² K⁻¹", "Wm-2 K-1", 1),
        ("PgC/yr", "Gt/yr", 1),
        ("%", "unitless", 0.01),
    ],
)
def test_units_convert_both_ways(source, target, expected):
    assert convert(np.array(1.0), source, target, "x") == pytest.approx(expected)
    assert convert(np.array(expected), target, source, "x") == pytest.approx(1)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("mm", "mm/day", "cannot be converted"),
        ("kg m-3", "1", "cannot be converted"),
        ("s", "Hz", "cannot be converted"),
        ("m2 s-2", "m", "cannot be converted"),
        ("farenheit", "K", "'farenheit' is not a known unit"),
    ],
)
def test_units_that_cannot_match_are_an_error(source, target, message):
    with pytest.raises(mz.DataError, match=message):
        convert(np.ones(1), source, target, "x")


def test_differences_are_told_by_their_names():
    for name in (
        "t_error",
        "temperature change since 1850",
        "diurnal temperature range",
        "tas_std",
    ):
        assert is_difference(name, {})
    for name in ("bias-corrected temperature", "terrain temperature", "climate change run", "tas"):
        assert not is_difference(name, {})
