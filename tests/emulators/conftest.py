import numpy as np
import pandas as pd
import pytest
import xarray as xr

from mizzle.emulators import GaussianProcess


class Toy:
    """A simulator with two numbers and a map with a masked corner."""

    lat, lon = np.arange(-75.0, 76, 15), np.arange(0.0, 360, 30)

    def design(self, runs, seed=0):
        values = np.random.default_rng(seed).random((runs, 3)) * [1, 100, 1e-5] + [0, 200, 0]
        return pd.DataFrame(values, columns=["mixing", "height", "rate"])

    def numbers(self, design):
        a, b, c = design["mixing"], design["height"] / 100 - 2, design["rate"] * 1e5
        return pd.DataFrame({"albedo": np.sin(2 * a) + b**2, "rain": 1e-8 * np.exp(2 * c - a)})

    def field(self, design):
        a, b, c = (
            xr.DataArray(column.to_numpy(), dims="member")
            for column in (design["mixing"], design["height"] / 100 - 2, design["rate"] * 1e5)
        )
        lat, lon = (xr.DataArray(v, {n: v}) for n, v in (("lat", self.lat), ("lon", self.lon)))
        north, east = np.deg2rad(lat), np.deg2rad(lon)
        tas = (
            280
            + 5 * a * np.cos(north)
            + 3 * np.sin(east + b) * np.cos(north)
            + 2 * c * np.sin(north)
        )
        return tas.where((lat < 70) | (lon > 50)).rename("tas").assign_attrs(units="K")


@pytest.fixture(scope="session")
def toy():
    return Toy()


@pytest.fixture(scope="session")
def edge():
    """Ice by latitude, for rows of two parameters: where its edge lies, and how it thickens."""
    lat = np.arange(-88.0, 89, 4)

    def ice(rows):
        values = (abs(lat) - 40 - 35 * rows[:, :1]).clip(0) * np.exp(3 * rows[:, 1:])
        return xr.DataArray(values, {"lat": lat}, ("run", "lat"))

    return ice


@pytest.fixture(scope="session")
def of_numbers(toy):
    design = toy.design(60)
    return GaussianProcess().fit(design, toy.numbers(design))


@pytest.fixture(scope="session")
def of_field(toy):
    design = toy.design(50)
    return GaussianProcess().fit(design, toy.field(design))
