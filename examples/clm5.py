"""Calibrating six parameters of the land model CLM5 on observed maps, from 200 runs.

    python examples/clm5.py clm5_ppe.nc

The ensemble is that of Dagon, Sanderson, Fisher and Lawrence (2020). Its parameters are scaled
from 0 to 1, and its maps of productivity and latent heat are totals for each cell.
"""

import sys

import xarray as xr

import mizzle as mz
from mizzle import dist
from mizzle.emulators import Calibration, Error, GaussianProcess, sobol_indices, validate

FIELDS = ["gpp", "lhf"]


def calibrate(path, *, progress=True):
    clm = xr.load_dataset(path)
    gp = GaussianProcess().fit(clm["params"], clm[FIELDS])
    observed = {name: clm[f"{name}_obs"] for name in FIELDS}
    # No parameters bring the model within the observations' error, and it is wrong over whole
    # regions at once. So the discrepancy is correlated, and its size is learned for each field.
    size = {name: (clm[name].mean("member") + observed[name]) / 2 for name in FIELDS}
    discrepancy = {
        name: Error(
            0.3 * (abs(field) + 0.1 * field.mean()), length=1500, factor=dist.LogNormal(0, 1)
        )
        for name, field in size.items()
    }
    model = Calibration(gp, observed, error=Error(relative=0.1), discrepancy=discrepancy)
    return gp, model, model.infer(seed=0, progress=progress)


def main(path):
    gp, model, fit = calibrate(path)
    shares = sobol_indices(gp).sel(order="total", drop=True).mean(["lat", "lon"])
    print(validate(gp), shares.to_dataframe().round(2), sep="\n\n")
    print(f"\n{mz.summary(fit).round(3).to_string()}\n\nMisfit: {fit.attrs['misfit']:.2f}")
    print(f"\nThe runs to make next:\n{model.next_runs(fit, 5).round(3)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
