"""Calibrate, emulate and assimilate with the installed command, and check the answers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import xarray as xr

import mizzle as mz
import models

FEEDBACK, CAPACITY = 1.5, 7.0

assert Path(mz.__file__).is_relative_to(sys.prefix)
assert Path(models.__file__).parent == Path.cwd() and mz.models.Lorenz96

years = xr.DataArray(np.arange(31.0), dims="time", attrs={"units": "year"})
truth = 3.7 / FEEDBACK * (1 - np.exp(-FEEDBACK * years.values / CAPACITY))
seen = truth + np.random.default_rng(0).normal(0, 0.05, 31)
xr.Dataset({"tas": ("time", seen, {"units": "K"})}, {"time": years}).to_netcdf("warming.nc")

mizzle = Path(sys.executable).with_name("mizzle")
for command in ("calibrate", "emulate", "assimilate"):
    options = ["--out", f"{command}.nc", "--seed", "0", "--quiet"]
    subprocess.run([mizzle, command, f"{command}.toml", *options], check=True)
    subprocess.run([mizzle, "report", f"{command}.nc"], check=True)

assert abs(mz.load("calibrate.nc")["posterior"]["feedback"].mean() - FEEDBACK) < 0.03
emulator = mz.emulators.GaussianProcess.load("emulate.nc")
predicted = emulator.predict(xr.Dataset({"feedback": FEEDBACK, "capacity": CAPACITY}))
assert abs(predicted["tas"].squeeze() - truth).max() < 0.02
assert abs(mz.load("assimilate.nc")["analysis"]["feedback"][-1] - FEEDBACK) < 0.05
