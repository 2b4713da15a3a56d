"""Observation operators."""

import numpy as np
import xarray as xr
from scipy.interpolate import RegularGridInterpolator

from cases import Job, beside, case, near
from cases.reading import globe
from mizzle import operators

MONTHS = "{} months of 39 by 78"


def operating(ours, peer, theirs):
    def check(result):
        near(result, theirs(), 1e-6)

    return Job(ours, check, peers={peer: beside(theirs, lambda *_: None)})


def places(count, rng):
    return np.stack([rng.uniform(-85, 85, count), rng.uniform(0, 355, count)], -1)


def labelled(points):
    return {
        "lat": xr.DataArray(points[:, 0], dims="point"),
        "lon": xr.DataArray(points[:, 1], dims="point"),
    }


@case("interpolate, one map", 100003, "{} points", built=False)
@case("interpolate, one map, already built", 100003, "{} points", built=True)
def many_points(size, rng, built):
    field, points = globe(rng, 1, rows=123)[0], places(size, rng)
    axes, target = (field["lat"].to_numpy(), field["lon"].to_numpy()), labelled(points)
    ready = built and operators.interpolate(field, target)
    return operating(
        lambda: (ready or operators.interpolate(field, target))(field),
        "SciPy",
        lambda: RegularGridInterpolator(axes, field.to_numpy())(points),
    )


@case("interpolate, stations", 276, MONTHS)
def stations(size, rng):
    field, target = globe(rng, size, "MS", 39), labelled(places(613, rng))
    return operating(
        lambda: operators.interpolate(field, target)(field), "xarray", lambda: field.interp(target)
    )


@case("to_observations, a track", 7001, "{} places and times")
def track(size, rng):
    field = globe(rng, 97)
    times = field["time"].to_numpy()[0] + np.sort(rng.integers(0, 2e6, size)).astype("m8[s]")
    target = labelled(places(size, rng)) | {"time": xr.DataArray(times, dims="point")}
    observed = xr.DataArray(np.zeros(size), target, "point")
    return operating(
        lambda: operators.to_observations(field, observed)(field),
        "xarray",
        lambda: field.interp(target),
    )


@case("regrid", 276, MONTHS)
def regrid(size, rng):
    field = globe(rng, size, "MS", 39)
    weights = np.cos(np.radians(field["lat"])) * xr.ones_like(field["lon"])

    def blocks():
        sums = [x.coarsen(lat=3, lon=3).sum() for x in (field * weights, weights)]
        return sums[0] / sums[1]

    coarse = blocks()[0].drop_vars("time")
    return operating(lambda: operators.regrid(field, coarse)(field), "xarray", blocks)


@case("area_mean", 276, MONTHS)
def area_mean(size, rng):
    field = globe(rng, size, "MS", 39)
    return operating(
        lambda: operators.area_mean(field)(field),
        "xarray",
        lambda: field.weighted(np.cos(np.radians(field["lat"]))).mean(["lat", "lon"]),
    )


@case("time_mean", 276, MONTHS)
def time_mean(size, rng):
    field = globe(rng, size, "MS", 39)
    days = field["time"].dt.days_in_month
    return operating(
        lambda: operators.time_mean(field, "year")(field),
        "xarray",
        lambda: (field * days).resample(time="YS").sum() / days.resample(time="YS").sum(),
    )


@case("anomalies", 276, MONTHS)
def anomalies(size, rng):
    field = globe(rng, size, "MS", 39)

    def departures():
        normal = field.sel(time=slice("1977", "1979")).groupby("time.month").mean()
        return field.groupby("time.month") - normal

    return operating(lambda: operators.anomalies(field, (1977, 1979))(field), "xarray", departures)
