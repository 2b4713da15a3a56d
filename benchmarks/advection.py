"""Time `mizzle calibrate` of both winds, whole process, on made sequences and any real ones.

OMP_NUM_THREADS=1 python benchmarks/advection.py ['radar/*.nc' ...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import xarray as xr

MODELS = ("cloud_advection", "wind_field")
SIZES = [(64, 6), (256, 12), (256, 120), (1024, 12), (2048, 12)]
MAKE = (
    "import sys, mizzle as mz; size, frames = map(int, sys.argv[2:]); mz.save("
    "mz.models.make_cloud_sequence(4, -3, size=size, frames=frames, seed=5), sys.argv[1])"
)


def measure(model, pattern, output):
    """The CPU seconds, the peak memory in GB, and the posterior."""
    command = [Path(sys.executable).with_name("mizzle"), "calibrate", model, "--quiet"]
    command += ["--obs", pattern, "--out", output, "--seed", "0"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{pattern} failed")
    posterior = xr.load_dataset(output, group="posterior")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9, posterior


def main(folder):
    jobs = [(pattern, model, pattern) for pattern in sys.argv[1:] for model in MODELS]
    for size, frames in SIZES:
        path = folder / f"{size}-{frames}.nc"
        # In a process of its own, since a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, "-c", MAKE, path, str(size), str(frames)], check=True)
        label = f"{frames} frames of {size} by {size}, wind 4, -3"
        jobs += [(label, model, path) for model in MODELS]
    print("| Input | Model | CPU seconds | Peak GB | u, m/s | v, m/s |\n|---|---|---|---|---|---|")
    for label, model, pattern in jobs:
        seconds, memory, posterior = measure(model, pattern, folder / "wind.nc")
        means = (posterior.get(f"mean_{name}", posterior[name]) for name in "uv")
        winds = " | ".join(f"{wind.mean():.2f} +- {wind.std():.2f}" for wind in means)
        print(f"| {label} | `{model}` | {seconds:.1f} | {memory:.2f} | {winds} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
