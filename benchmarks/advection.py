"""Time `mizzle calibrate` of both winds, whole process, on made sequences and any real ones.

python benchmarks/advection.py ['radar/*.nc' ...]
"""

import sys
import tempfile
from pathlib import Path

import xarray as xr
from harness import MIZZLE, ONE_THREAD, print_header, print_row, process

import mizzle as mz

MODELS = ("cloud_advection", "wind_field")
SIZES = [(64, 6), (256, 12), (256, 120), (1024, 12), (2048, 12)]


def main(folder):
    jobs = [(pattern, model, pattern) for pattern in sys.argv[1:] for model in MODELS]
    for size, frames in SIZES:
        path = folder / f"{size}-{frames}.nc"
        mz.save(mz.models.make_cloud_sequence(4, -3, size=size, frames=frames, seed=5), path)
        label = f"{frames} frames of {size} by {size}, wind 4, -3"
        jobs += [(label, model, path) for model in MODELS]
    print_header("Input", "Model", "CPU seconds", "Peak GB", "u, m/s", "v, m/s")
    for label, model, pattern in jobs:
        options = "--obs", pattern, "--out", folder / "wind.nc", "--seed", 0
        _, cost = process(MIZZLE, "calibrate", model, *options, environment=ONE_THREAD)
        posterior = xr.load_dataset(folder / "wind.nc", group="posterior")
        means = (posterior.get(f"mean_{name}", posterior[name]) for name in "uv")
        winds = (f"{wind.mean():.2f} +- {wind.std():.2f}" for wind in means)
        print_row(label, f"`{model}`", f"{cost.cpu:.1f}", f"{cost.megabytes / 1e3:.2f}", *winds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
