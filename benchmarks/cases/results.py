"""Results."""

from functools import partial
from pathlib import Path

import xarray as xr
from harness import NotInstalledError

import mizzle as mz
from cases import Job, beside, case, near, seed_from, user_code
from cases.inference import ERROR, canopy_data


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

    def check(result):
        flux = result["posterior_predictive"]["flux"]
        scores = (data["flux"] - flux.mean(("chain", "draw"))) / flux.std(("chain", "draw"))
        near(scores.std(), 1, 0.25)

    return Job(lambda: mz.predict(model, fit, seed=seed), check)


@case("summary", 131, "{} cells, 2,012 draws")
def summary(size, rng):
    fit = made_fit(rng, cells=size)

    def arviz(ours):
        try:
            from arviz_stats import summary
        except ImportError as error:
            raise NotInstalledError from error
        theirs = partial(summary, fit, round_to="none")
        return beside(theirs, lambda a, b: near(a["r_hat"], b["r_hat"], 1e-3))(ours)

    def check(table):
        near(table["mean"][3:], fit["posterior"]["field"].mean(("chain", "draw")), 1e-9)
        near(table["r_hat"], 1, 0.02)

    return Job(lambda: mz.summary(fit), check, peers={"ArviZ": arviz})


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
