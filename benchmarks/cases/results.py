"""Results."""

from functools import partial
from pathlib import Path

import arviz_stats
import numpy as np
import xarray as xr

import mizzle as mz
from cases import REPEATS, Job, beside, case, near, seed_from, user_code
from cases.inference import ERROR, arrays, canopy_data, on_jax


def made_fit(rng, scalars=3, cells=0):
    """Independent standard normals, as four chains."""
    shape = (4, 503)
    draws = {f"rate_{i}": (("chain", "draw"), rng.normal(size=shape)) for i in range(scalars)}
    if cells:
        draws["field"] = (("chain", "draw", "cell"), rng.normal(size=(*shape, cells)))
    attrs = {"method": "hmc", "converged": 1, "problems": "", "r_hat": 1.0}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), "posterior": xr.Dataset(draws)})


@case("predict", 173, "{} readings")
def predict(size, rng):
    data, seed = canopy_data(size, rng)[0], seed_from(rng)
    model = partial(user_code.canopy, data, ERROR)
    fit = mz.infer(model, "laplace", seed=seed, progress=False)

    def scatters_alike(flux):
        flux = np.reshape(flux, (-1, size))
        near(np.std((data["flux"].to_numpy() - flux.mean(0)) / flux.std(0)), 1, 0.25)

    def numpyro(ours):
        draws = {name: own.to_numpy().ravel() for name, own in ours["posterior"].items()}
        inputs = {"name": "canopy", "data": arrays(data, error=ERROR, flux=None), "draws": draws}
        theirs, cost, compiling = on_jax("predicting", **REPEATS, **inputs)
        assert theirs["flux"].size == ours["posterior_predictive"]["flux"].size
        scatters_alike(theirs["flux"])
        return cost, cost + compiling

    return Job(
        lambda: mz.predict(model, fit, seed=seed),
        lambda result: scatters_alike(result["posterior_predictive"]["flux"].to_numpy()),
        peers={"NumPyro": numpyro},
    )


@case("summary", 131, "{} cells, 2,012 draws")
def summary(size, rng):
    fit = made_fit(rng, cells=size)

    def check(table):
        near(table["mean"][3:], fit["posterior"]["field"].mean(("chain", "draw")), 1e-9)
        near(table["r_hat"], 1, 0.02)

    theirs = partial(arviz_stats.summary, fit, round_to="none")
    peer = beside(theirs, lambda ours, theirs: near(ours["r_hat"], theirs["r_hat"], 1e-3))
    return Job(lambda: mz.summary(fit), check, peers={"ArviZ": peer})


def same_draws(fit, other):
    xr.testing.assert_equal(fit["posterior"].to_dataset(), other["posterior"].to_dataset())


@case("save, a field", 1009, "{} cells, 2,012 draws", counted="cells")
@case("save, scalars", 41, "{} scalars", counted="scalars")
def save(size, rng, counted):
    fit = made_fit(rng, **{counted: size})

    def writing(write):
        (path := Path("fit.nc")).unlink(missing_ok=True)
        write(fit, path)
        return path

    def check(path):
        same_draws(xr.load_datatree(path), fit)

    peer = beside(partial(writing, xr.DataTree.to_netcdf), lambda _, path: check(path))
    return Job(partial(writing, mz.save), check, peers={"xarray": peer})


@case("load, a field", 1009, "{} cells, 2,012 draws", counted="cells")
@case("load, scalars", 41, "{} scalars", counted="scalars")
def load(size, rng, counted):
    mz.save(fit := made_fit(rng, **{counted: size}), "fit.nc")
    return Job(
        lambda: mz.load("fit.nc"),
        partial(same_draws, fit),
        peers={"xarray": beside(lambda: xr.load_datatree("fit.nc"), same_draws)},
    )
