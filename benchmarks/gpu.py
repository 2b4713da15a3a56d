"""Time four large jobs on this machine's CPU and on its GPU, and check that they agree.

Peers run on the same card where they are installed. Each time is the better of two runs.
"""

import argparse
import importlib
import sys

import numpy as np
import torch
from harness import print_header, print_row, timed

JOBS = {"smc": "NumPyro", "atmosphere": None, "emulator": "GPyTorch", "letkf": None}


def seconds(label, run, repeats):
    result, cost = timed(run, repeats)
    print(label, f"{cost.wall:.2f}", np.round(result, 4).ravel()[:6], file=sys.stderr)
    return cost.wall, np.asarray(result)


def row(name, repeats):
    job = importlib.import_module(f"devices.{name}")
    gpu, found = seconds(f"{name}, GPU", job.prepare("cuda"), 2)
    cpu, expected = seconds(f"{name}, CPU", job.prepare("cpu"), repeats)
    difference = np.abs(found - expected).max() / np.abs(expected).max()
    cells = [name, f"{cpu:.2f}", f"{gpu:.2f}", f"{cpu / gpu:.1f}", f"{difference:.0e}", "", ""]
    if JOBS[name]:
        try:
            peer, _ = seconds(f"{name}, peer", job.prepare_peer("cuda"), repeats)
        except ImportError as error:
            cells[5] = f"{error.name} is not installed"
        else:
            cells[5:] = f"{peer:.2f}, {JOBS[name]}", f"{peer / gpu:.1f}"
    torch.cuda.empty_cache()
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--repeats", type=int, default=2, help="for the CPU and the peers")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, and a CUDA build of torch")
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} CPU threads")
    print_header("Job", "CPU, s", "GPU, s", "Ratio", "Difference", "Peer on the GPU, s", "Ratio")
    for name in options.jobs:
        print_row(*row(name, options.repeats))


if __name__ == "__main__":
    main()
