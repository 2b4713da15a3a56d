"""Times the readers and the observation operators beside xarray, pandas and SciPy.

Usage: python benchmarks/files.py. `open_mfdataset` needs dask.
"""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from scipy.interpolate import RegularGridInterpolator

import mizzle as mz
from mizzle.io.tables import read_table
from mizzle.operators import anomalies, area_mean, interpolate, regrid, time_mean

Job = Callable[[], Any]
Case = tuple[str, Job, str, Job]
RANDOM = np.random.default_rng(0)


def globe(step: float, times: int, freq: str = "MS") -> xr.DataArray:
    coords = {
        "time": xr.date_range("1980", periods=times, freq=freq),
        "lat": np.arange(90 - step / 2, -90, -step),
        "lon": np.arange(0, 360, step),
    }
    values = RANDOM.normal(280, 10, [len(axis) for axis in coords.values()])
    return xr.DataArray(values, coords, name="t", attrs={"units": "K"})


def reading(folder: Path) -> Iterator[Case]:
    packed = {
        "t": {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767}
    }
    for index, frame in enumerate(globe(5, 1000, "h")):
        frame.expand_dims("time").to_netcdf(folder / f"{index:04}.nc", encoding=packed)
    files = sorted(folder.glob("*.nc"))
    for count in (100, 1000):

        def quickest(count: int = count) -> Any:
            options: Any = {"data_vars": "minimal", "coords": "minimal", "compat": "override"}
            with xr.open_mfdataset(
                files[:count], combine="nested", concat_dim="time", join="override", **options
            ) as dataset:
                return dataset.load(scheduler="synchronous")

        yield (
            f"Open {count:,} files of 36 by 72",
            lambda count=count: mz.open_observations(files[:count]),
            "`open_mfdataset`",
            quickest,
        )
    globe(0.25, 24).to_netcdf(large := folder / "large.cdf", encoding=packed)
    yield (
        "Open one packed file of 25 million values",
        lambda: mz.open_observations(large),
        "`load_dataset`",
        lambda: xr.load_dataset(large),
    )
    table = globe(5, 80).round(2).to_dataframe()
    table.to_csv(path := folder / "table.csv")
    yield (
        f"Read a table of {len(table):,} rows",
        lambda: read_table(path),
        "`read_csv`",
        lambda: pd.read_csv(path, parse_dates=["time"]),
    )


def operators() -> Iterator[Case]:
    field = globe(1, 1)[0]
    points = np.stack([RANDOM.uniform(-89, 89, 10**6), RANDOM.uniform(0, 359, 10**6)], -1)
    stations = {
        name: xr.DataArray(own, dims="point")
        for name, own in zip(field.dims, points.T, strict=True)
    }

    def with_scipy() -> Any:
        return RegularGridInterpolator((field.lat.values, field.lon.values), field.values)(points)

    built = interpolate(field, stations)
    yield (
        "Interpolate to a million points: build and apply",
        lambda: interpolate(field, stations)(field),
        "SciPy",
        with_scipy,
    )
    yield "The same, once built", lambda: built(field), "SciPy", with_scipy

    months = globe(2, 480)
    few = {name: own[:1000] for name, own in stations.items()}
    weights, days = np.cos(np.radians(months.lat)), months.time.dt.days_in_month

    def yearly() -> Any:
        return (months * days).resample(time="YS").sum() / days.resample(time="YS").sum()

    def departures() -> Any:
        normal = months.sel(time=slice("1991", "2010")).groupby("time.month").mean()
        return months.groupby("time.month") - normal

    def blocks() -> Any:
        sums = [x.coarsen(lat=3, lon=3).sum() for x in (months * weights, weights + 0 * months[0])]
        return sums[0] / sums[1]

    coarse = blocks()[0]
    for name, build, peer, job in (
        (
            "To 1,000 stations",
            lambda: interpolate(months, few),
            "`interp`",
            lambda: months.interp(few),
        ),
        ("To a coarser grid", lambda: regrid(months, coarse), "`coarsen`", blocks),
        (
            "Global means",
            lambda: area_mean(months),
            "`weighted`",
            lambda: months.weighted(weights).mean(["lat", "lon"]),
        ),
        ("Yearly means", lambda: time_mean(months, "year"), "`resample`", yearly),
        ("Anomalies", lambda: anomalies(months, (1991, 2010)), "`groupby`", departures),
    ):
        yield f"{name}, 480 months at 2 degrees", lambda build=build: build()(months), peer, job


def seconds(job: Job) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def main() -> None:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    print("| Job | mizzle, s | Peer | Peer, s | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for cases in (reading(Path(folder)), operators()):
            for name, ours, peer, theirs in cases:
                mine, other = np.min([(seconds(ours), seconds(theirs)) for _ in range(3)], axis=0)
                print(
                    f"| {name} | {mine:.3g} | {peer} | {other:.3g} | {other / mine:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
