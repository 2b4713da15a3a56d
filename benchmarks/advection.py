"""Time `mizzle calibrate cloud_advection`, whole process, on made sequences and any real ones.

python benchmarks/advection.py ['radar/*.nc' ...]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import xarray as xr

SIZES = [(64, 6), (256, 12), (256, 120), (1024, 12), (2048, 12)]
MAKE = (
    "import sys, mizzle as mz; size, frames = map(int, sys.argv[2:]); mz.save("
    "mz.models.make_cloud_sequence(4, -3, size=size, frames=frames, seed=5), sys.argv[1])"
)


def measure(pattern, method, output, repeats):
    """The median seconds, the peak memory in GB, and the posterior."""
    command = [Path(sys.executable).with_name("mizzle"), "calibrate", "cloud_advection", "--quiet"]
    command += ["--obs", pattern, "--out", output, "--method", method, "--seed", "0"]
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        seconds.append(time.perf_counter() - start)
        if status:
            sys.exit(f"{pattern} failed")
    return (
        statistics.median(seconds),
        usage.ru_maxrss * 1024 / 1e9,
        xr.load_dataset(output, group="posterior"),
    )


def main(folder):
    jobs = [
        (pattern, pattern, method, 3)
        for pattern in sys.argv[1:]
        for method in ("auto", "hmc", "svi")
    ]
    for size, frames in SIZES:
        path = folder / f"{size}-{frames}.nc"
        # In a process of its own, since a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, "-c", MAKE, path, str(size), str(frames)], check=True)
        jobs.append((f"{frames} frames of {size} by {size}, wind 4, -3", path, "auto", 1))
    print("| Input | Method | Seconds | GB | u | v |\n|---|---|---|---|---|---|")
    for label, pattern, method, repeats in jobs:
        seconds, memory, posterior = measure(pattern, method, folder / "wind.nc", repeats)
        winds = " | ".join(f"{posterior[n].mean():.2f} +- {posterior[n].std():.2f}" for n in "uv")
        print(f"| {label} | {method} | {seconds:.1f} | {memory:.2f} | {winds} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
