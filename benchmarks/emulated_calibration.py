"""Posteriors through an emulator, beside the truth and beside direct calibration.

python benchmarks/emulated_calibration.py energy-balance | lorenz
python benchmarks/emulated_calibration.py edge | clm5 ENSEMBLES [--cases N]
"""

import argparse
import logging
import os
import warnings
from pathlib import Path

from harness import ONE_THREAD, print_header, print_row

os.environ.update(ONE_THREAD)

import numpy as np
import torch
import xarray as xr

import mizzle as mz
from mizzle import dist
from mizzle.emulators import (
    Calibration,
    GaussianProcess,
    HistoryMatch,
    Simulation,
    calibrate_emulate_sample,
    latin_hypercube,
)
from mizzle.models import EnergyBalance, TwoScaleLorenz96


def compare(direct, result, names):
    runs, calls = result.fit.attrs["simulator_runs"], direct.attrs["evaluations"]
    print(f"Direct, by {direct.attrs['method']}: {calls:,} runs, {calls / runs:.0f} times {runs}.")
    print()
    print_header("Parameter", "Direct", "Emulated", "Shift / sd", "Ratio of sd")
    for name in names:
        (a, s), (b, t) = (
            (float(f["posterior"][name].mean()), float(f["posterior"][name].std()))
            for f in (direct, result.fit)
        )
        both = f"{a:.4g} ± {s:.2g}", f"{b:.4g} ± {t:.2g}"
        print_row(f"`{name}`", *both, f"{(b - a) / s:+.2f}", f"{t / s:.2f}")
    print(direct.attrs["problems"], result.fit.attrs["problems"])


def energy_balance(arguments):
    """150 years of warming and heat uptake after CO2 is quadrupled, with six unknowns."""
    dynamics, years = EnergyBalance(layers=2), np.arange(1.0, 151.0)
    priors = {name: parameter.prior for name, parameter in dynamics.parameters.items()}
    simulator = Simulation(dynamics, years, ["tas", "rndt"], options={"spin_up": 1.0})
    truth = simulator.run({"feedback": [0.8], "efficacy": [1.4]}).isel(run=0, drop=True)
    generator, error = np.random.default_rng(arguments.seed), {"tas": 0.1, "rndt": 0.3}
    observed = {n: truth[n] + generator.normal(0, size, len(years)) for n, size in error.items()}

    def model():
        response = dynamics.response(dynamics.sample_parameters(*priors), years)
        for name, size in error.items():
            mz.sample(name, dist.Normal(response[name], size), obs=observed[name].to_numpy())

    options = {"seed": arguments.seed, "progress": False}
    result = calibrate_emulate_sample(simulator, observed, priors, error=error, runs=180, **options)
    compare(mz.infer(model, **options), result, priors)


def lorenz(arguments):
    """Five time averages of both scales, with three unknowns."""
    dynamics = TwoScaleLorenz96(8, fast_size=8, dt=0.005)
    truth = {"forcing": 18.0, "coupling": 1.1, "amplitude_ratio": 9.0}
    times = np.arange(0, 20, 0.05)
    record = mz.simulate(
        dynamics, times, params=truth, spin_up=2, variables=["x", "y"], seed=arguments.seed
    )
    model = mz.statistics_model(
        dynamics, record, ["x", "x^2", "y", "y^2", "x*y"], spin_up=1, unknown=list(truth)
    )
    priors = {
        "forcing": dist.Normal(20, 3),
        "coupling": dist.LogNormal(0, 0.25),
        "amplitude_ratio": dist.LogNormal(2.2, 0.2),
    }
    options = {"seed": arguments.seed, "progress": False}
    result = calibrate_emulate_sample(
        model, model.observed, priors, error=model.observed_covariance, runs=72, **options
    )
    compare(
        mz.infer(mz.with_priors(model, priors), "eks", runs=4, ess=400, **options), result, priors
    )


def clm5(arguments):
    """Each run of the second design as the observations of an emulator of the first."""
    clm = xr.load_dataset(arguments.ensembles / "clm5_ppe.nc")
    first, second = (clm.isel(member=clm["design"] == design) for design in (1, 2))
    gp, names = GaussianProcess().fit(first["params"], first["gpp"]), clm["param"].to_numpy()
    priors, method = dict.fromkeys(names, (0, 1)), mz.SMC(particles=512, runs=8, ess=150)
    ends, quiet = [], {"progress": False, "predictive": False}
    for case in range(arguments.cases):
        fit = Calibration(gp, second["gpp"][case], priors).infer(method, seed=case, **quiet)
        ends.append([np.quantile(fit["posterior"][name], [0.05, 0.95]) for name in names])
    (low, high), truth = np.moveaxis(ends, -1, 0), second["params"][: arguments.cases].to_numpy()
    held = (low < truth) & (truth < high)
    print_header("Parameter", "Truth inside the 90% interval", "Its width over the prior's")
    for name, share, width in zip(names, held.mean(0), (high - low).mean(0) / 0.9, strict=True):
        print_row(f"`{name}`", f"{share:.0%}", f"{width:.3f}")
    print_row("All", f"{held.mean():.1%}", "")


def edge(arguments):
    """An ice edge that moves with one parameter, from 30 runs: ten designs, and `cases` truths."""
    lat, rng = np.linspace(-80, 80, 40), np.random.default_rng(arguments.seed)
    # The posterior is worked out on a grid round the truth, several times as wide as itself.
    offsets = torch.cartesian_prod(*[torch.linspace(-0.06, 0.06, 48, dtype=torch.float64)] * 2)

    def ice(rows):
        values = (abs(lat) - 40 - 35 * rows[:, :1]).clip(0) * np.exp(3 * rows[:, 1:])
        return xr.DataArray(values, {"lat": lat}, ("run", "lat"))

    held, kept = [], []
    for seed in rng.integers(2**31, size=10):
        design = latin_hypercube({"a": (0, 1), "b": (0, 1)}, 30, seed=seed)
        gp = GaussianProcess().fit(design, ice(design.to_numpy()))
        truths = rng.random((arguments.cases, 2))
        error, own = 0.01 * float(ice(truths).std("run").mean()), []
        for truth, run in zip(truths, ice(truths), strict=True):
            observed, near = run + rng.normal(0, error, len(lat)), torch.tensor(truth) + offsets
            own.append(HistoryMatch(observed, error=error).wave(gp).plausible(truths))
            scores = gp.distribution(near, error=error).log_prob(observed.to_numpy())
            weights = scores.where(((near > 0) & (near < 1)).all(1), -torch.inf).softmax(0)
            held += ((weights @ (offsets < 0).double() - 0.5).abs() < 0.45).tolist()
        kept.append(own)
    truth = np.eye(arguments.cases, dtype=bool)
    print_header("Truth inside the 90% interval", "Truth ruled out", "Other points ruled out")
    kept = np.array(kept)
    shares = np.mean(held), 1 - kept[:, truth].mean(), 1 - kept[:, ~truth].mean()
    print_row(*(f"{share:.1%}" for share in shares))


def main():
    problems = {"energy-balance": energy_balance, "lorenz": lorenz, "edge": edge, "clm5": clm5}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=problems)
    parser.add_argument("ensembles", type=Path, nargs="?", help="the folder with clm5_ppe.nc")
    parser.add_argument("--cases", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    problems[arguments.problem](arguments)


if __name__ == "__main__":
    main()
