"""`mizzle calibrate abrupt_4xco2` on the CMIP5 runs, as whole processes on one thread.

    python benchmarks/energy_balance.py FOLDER [--models MOHC BCC] [--peer PYTHON]

FOLDER holds cmip5_cummins.csv. PYTHON has NumPyro, which then fits the same runs.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

import mizzle as mz
from mizzle.models import EnergyBalance

ONE_THREAD = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
}


def cpu_seconds(*command):
    """The time that a command takes, and what it prints."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    printed = subprocess.check_output(command, env=os.environ | ONE_THREAD, text=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, printed


def compare(python, record, seconds, summary):
    priors = {
        name: [float(parameter.prior.loc), float(parameter.prior.scale)]
        for name, parameter in EnergyBalance(stochastic=True).parameters.items()
    }
    script = Path(__file__).parent / "peers" / "numpyro_energy_balance.py"
    theirs, printed = cpu_seconds(python, script, record, json.dumps(priors))
    result = json.loads(printed)
    moments = pd.DataFrame.from_dict(result["moments"], orient="index", columns=["mean", "sd"])
    gap = (abs(moments["mean"] - summary["mean"]) / moments["sd"]).max()
    return [f"{theirs:.1f}", f"{result['sampling']:.1f}", f"{theirs / seconds:.1f}", f"{gap:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--peer")
    parser.add_argument("--seed", default="0")
    arguments = parser.parse_args()
    table = pd.read_csv(arguments.folder / "cmip5_cummins.csv").query("experiment == 'abrupt4xCO2'")
    header = ["Model", "CPU s", "Converged", "ESS", "ECS (K)"]
    if arguments.peer:
        header += ["NumPyro CPU s", "After compiling", "Ratio", "Largest gap in means (sd)"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    mizzle = Path(sys.executable).with_name("mizzle")
    with tempfile.TemporaryDirectory() as folder:
        record, output = Path(folder, "run.csv"), Path(folder, "fit.nc")
        for name in arguments.models or table["model"].unique():
            table[table["model"] == name][["year", "tas", "rndt"]].to_csv(record, index=False)
            options = ["--obs", record, "--out", output, "--seed", arguments.seed, "--quiet"]
            seconds, _ = cpu_seconds(mizzle, "calibrate", "abrupt_4xco2", *options)
            fit = mz.load(output)
            summary = mz.summary(fit)
            low, middle, high = summary.loc["ecs", ["5%", "50%", "95%"]]
            row = [name, f"{seconds:.1f}", "yes" if fit.attrs["converged"] else "no"]
            row += [f"{fit.attrs['ess']:,.0f}", f"{middle:.2f} ({low:.2f} to {high:.2f})"]
            row += compare(arguments.peer, record, seconds, summary) if arguments.peer else []
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
