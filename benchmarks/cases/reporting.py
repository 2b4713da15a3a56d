"""Plots, reports and help."""

import io
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import xarray as xr
from matplotlib.image import imread

import mizzle as mz
from cases import Job, case, seed_from, user_code
from cases.emulation import fitted, history_match
from cases.inference import ERROR, canopy_data
from cases.reading import globe
from cases.results import made_fit
from mizzle import assimilation as da
from mizzle import emulators, plots
from mizzle.cli.report.page import write_report


def drawing(*figures):
    """The job of making each figure and writing it as a PNG."""

    def draw():
        files = [io.BytesIO() for _ in figures]
        for make, file in zip(figures, files, strict=True):
            make().savefig(file, format="png")
        return files

    def check(files):
        for file in files:
            file.seek(0)
            assert imread(file).std() > 0.05, "a figure is blank"

    return Job(draw, check)


def predicted(readings, draws, rng):
    model, seed = partial(user_code.canopy, canopy_data(readings, rng)[0], ERROR), seed_from(rng)
    fit = mz.infer(model, "svi", draws=draws, seed=seed, progress=False)
    return mz.predict(model, fit, draws=500, seed=seed)


def analysis(cycles, rng):
    how = {"error": 1.0, "members": 19, "spin_up": 3, "seed": seed_from(rng), "progress": False}
    return da.assimilate(mz.models.Lorenz96(13), da.Twin(cycles=cycles), "etkf", **how)


@case("marginals, pairs, traces, loss, predictions", 2003, "{} draws")
def fit_plots(size, rng):
    fit = predicted(173, size, rng)
    kinds = plots.marginals, plots.pairs, plots.traces, plots.loss, plots.predictions
    return drawing(*(partial(kind, fit) for kind in kinds))


@case("fields", 65522, "a map of {} cells, with winds")
def maps(size, rng):
    field = globe(rng, 2, rows=round((size / 2) ** 0.5))
    wind = (field - 280).assign_attrs(units="m s-1")
    return drawing(partial(plots.fields, xr.Dataset({"t": field, "u": wind, "v": wind})))


@case("validation, sobol_indices, main_effects", 37, "{} runs")
def emulator_plots(size, rng):
    gp = fitted(rng, size)
    return drawing(
        partial(plots.validation, emulators.validate(gp)),
        partial(plots.sobol_indices, emulators.sobol_indices(gp, draws=256)),
        partial(plots.main_effects, emulators.main_effects(gp, draws=16)),
    )


@case("ruled_out")
def ruled_out(_, rng):
    return drawing(partial(plots.ruled_out, history_match(rng)[0]))


@case("filter_errors, innovations, rank_histogram", 97, "{} cycles")
def filter_plots(size, rng):
    result, kinds = (
        analysis(size, rng),
        (plots.filter_errors, plots.innovations, plots.rank_histogram),
    )
    return drawing(*(partial(kind, result) for kind in kinds))


def reporting(word):
    """The job of reporting on result.nc, whose page must name `word` and hold figures."""

    def page(_):
        return Path("result.html").read_text()

    def check(text):
        assert word in text and ("<img" in text or "<svg" in text)
        Path("result.html").unlink()

    return Job(
        lambda: page(write_report("result.nc", "result.html")), check, "report result.nc", page
    )


@case("report, a fit", 61, "{} scalars, and 20 cells for each")
def fit_report(size, rng):
    mz.save(made_fit(rng, size, 20 * size), "result.nc")
    return reporting("rate_2")


@case("report, a run", 43, "{} times of 181 by 362")
def run_report(size, rng):
    run = globe(rng, size, rows=181).astype(np.float32).to_dataset(name="warmth")
    mz.save(run.assign_attrs(model="Noise", spin_up=0), "result.nc")
    return reporting("warmth")


@case("report, an emulator", 37, "{} runs", growth=1000, memory=100)
def emulator_report(size, rng):
    fitted(rng, size).save("result.nc")
    return reporting("albedo")


@case("report, an analysis", 97, "{} cycles")
def analysis_report(size, rng):
    mz.save(analysis(size, rng), "result.nc")
    return reporting("etkf")


@case("init")
def init(*_):
    def check(tables):
        assert tables["model"]["name"] == "wind_field"

    return Job(
        None, check, "init wind_field", lambda _: tomllib.loads(Path("wind_field.toml").read_text())
    )


@case("--help")
def usage(*_):
    def check(printed):
        assert "calibrate" in printed

    return Job(None, check, "--help", str)
