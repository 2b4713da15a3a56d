"""Time four large jobs on this machine's CPU and on its GPU, and check that they agree.

Peers run on the same card where they are installed. Each time is the better of two runs.
"""

import argparse
import importlib
import sys
import time

import numpy as np
import torch

JOBS = {"smc": "NumPyro", "atmosphere": None, "emulator": "GPyTorch", "letkf": None}


def timed(label, run, repeats):
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - began)
    print(label, np.round(seconds, 2), np.round(result, 4).ravel()[:6], file=sys.stderr)
    return min(seconds), np.asarray(result)


def row(name, repeats):
    job = importlib.import_module(f"devices.{name}")
    gpu, found = timed(f"{name}, GPU", job.prepare("cuda"), 2)
    cpu, expected = timed(f"{name}, CPU", job.prepare("cpu"), repeats)
    difference = np.abs(found - expected).max() / np.abs(expected).max()
    cells = [name, f"{cpu:.2f}", f"{gpu:.2f}", f"{cpu / gpu:.1f}", f"{difference:.0e}", "", ""]
    if JOBS[name]:
        try:
            peer, _ = timed(f"{name}, peer", job.prepare_peer("cuda"), repeats)
        except ImportError as error:
            cells[5] = f"{error.name} is not installed"
        else:
            cells[5:] = f"{peer:.2f}, {JOBS[name]}", f"{peer / gpu:.1f}"
    torch.cuda.empty_cache()
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--repeats", type=int, default=2, help="for the CPU and the peers")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, and a CUDA build of torch")
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} CPU threads")
    print("| Job | CPU, s | GPU, s | Ratio | Difference | Peer on the GPU, s | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for name in options.jobs:
        print(row(name, options.repeats), flush=True)


if __name__ == "__main__":
    main()
