"""`mizzle calibrate abrupt_4xco2` on the CMIP5 runs, as whole processes on one thread.

    python benchmarks/energy_balance.py FOLDER [--models MOHC BCC] [--peer]

FOLDER holds cmip5_cummins.csv. With --peer, NumPyro fits the same runs.
"""

import argparse
import json
import tempfile
from pathlib import Path

import pandas as pd
from harness import MIZZLE, ONE_THREAD, peer_python, print_header, print_row, process

import mizzle as mz
from mizzle.models import EnergyBalance


def compare(record, seconds, summary):
    priors = {
        name: [float(parameter.prior.loc), float(parameter.prior.scale)]
        for name, parameter in EnergyBalance(stochastic=True).parameters.items()
    }
    script = Path(__file__).parent / "peers" / "numpyro_energy_balance.py"
    command = peer_python("general"), script, record, json.dumps(priors)
    printed, cost = process(*command, environment=ONE_THREAD)
    result, theirs = json.loads(printed), cost.cpu
    moments = pd.DataFrame.from_dict(result["moments"], orient="index", columns=["mean", "sd"])
    gap = (abs(moments["mean"] - summary["mean"]) / moments["sd"]).max()
    return [f"{theirs:.1f}", f"{result['sampling']:.1f}", f"{theirs / seconds:.1f}", f"{gap:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--seed", default="0")
    arguments = parser.parse_args()
    table = pd.read_csv(arguments.folder / "cmip5_cummins.csv").query("experiment == 'abrupt4xCO2'")
    header = ["Model", "CPU s", "Converged", "ESS", "ECS (K)"]
    if arguments.peer:
        header += ["NumPyro CPU s", "After compiling", "Ratio", "Largest gap in means (sd)"]
    print_header(*header)
    with tempfile.TemporaryDirectory() as folder:
        record, output = Path(folder, "run.csv"), Path(folder, "fit.nc")
        for name in arguments.models or table["model"].unique():
            table[table["model"] == name][["year", "tas", "rndt"]].to_csv(record, index=False)
            options = ["--obs", record, "--out", output, "--seed", arguments.seed, "--quiet"]
            command = MIZZLE, "calibrate", "abrupt_4xco2", *options
            seconds = process(*command, environment=ONE_THREAD)[1].cpu
            fit = mz.load(output)
            summary = mz.summary(fit)
            low, middle, high = summary.loc["ecs", ["5%", "50%", "95%"]]
            row = [name, f"{seconds:.1f}", "yes" if fit.attrs["converged"] else "no"]
            row += [f"{fit.attrs['ess']:,.0f}", f"{middle:.2f} ({low:.2f} to {high:.2f})"]
            print_row(*row, *(compare(record, seconds, summary) if arguments.peer else []))


if __name__ == "__main__":
    main()
