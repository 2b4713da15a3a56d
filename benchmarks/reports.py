"""The CPU time and size of reports on small and large results, and of --help."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import xarray as xr

import mizzle as mz

DRAWS = ("chain", "draw")


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def fit(variables):
    attrs = {"method": "hmc", "converged": 1, "r_hat": 1.0}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), "posterior": xr.Dataset(variables)})


def scalars(count):
    return fit({f"p{i}": (DRAWS, draws) for i, draws in enumerate(normal(count, 4, 500))})


def field(side):
    return fit({"field": ((*DRAWS, "y", "x"), normal(4, 125, side, side))})


def run(times):
    fields = {name: (("time", "y", "x"), normal(times, 256, 256)) for name in "tq"}
    return xr.Dataset(fields, attrs={"model": "Noise", "spin_up": 0})


CASES = {
    "A fit of 10 scalars": lambda: scalars(10),
    "A fit of 100 scalars": lambda: scalars(100),
    "A fit of 1,000 scalars": lambda: scalars(1000),
    "A fit of a field of 10,000": lambda: field(100),
    "A fit of a field of 250,000": lambda: field(500),
    "A run of 100 times, 256 by 256": lambda: run(100),
    "A run of 1,000 times": lambda: run(1000),
}


def seconds(*words):
    command = [Path(sys.executable).with_name("mizzle"), *words]
    before = os.times()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return sum(os.times()[2:4]) - sum(before[2:4])


if __name__ == "__main__":
    print(f"--help: {min(seconds('--help') for _ in range(5)):.2f} s\n")
    print("| Result | File (MB) | Report (s) | Page (MB) |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        result, page = Path(folder, "result.nc"), Path(folder, "result.html")
        for name, make in CASES.items():
            mz.save(make(), result)
            took, sizes = (
                seconds("report", result),
                [p.stat().st_size / 1e6 for p in (result, page)],
            )
            print(f"| {name} | {sizes[0]:.1f} | {took:.1f} | {sizes[1]:.1f} |", flush=True)
