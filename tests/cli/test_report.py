from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats
from typer.testing import CliRunner

import mizzle as mz
from mizzle import assimilation as da
from mizzle import dist
from mizzle.cli.main import app
from mizzle.emulators import GaussianProcess, latin_hypercube
from mizzle.models import Lorenz63, Lorenz96

pytestmark = pytest.mark.filterwarnings("ignore::mizzle.errors.ConvergenceWarning")
MARKUP = '<script>"{{ 7 * 7 }}" & $\\nope{$ 雨'
QUIET = {"seed": 0, "progress": False}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.size = [], [], len(text)
        self.feed(text)
        self.pictures = [a["aria-label"] for _, a in self.tags if a.get("role") == "img"]
        self.grade = next(attrs["class"] for _, attrs in self.tags if attrs.get("id") == "verdict")
        self.text = "\n".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts += filter(None, [data.strip()])

    def after(self, text, skip=1):
        return self.texts[self.texts.index(text) + skip]


def mizzle(*words):
    return CliRunner().invoke(app, ["report", *words])


def report(result=None):
    if result is not None:
        mz.save(result, "result.nc")
    done = CliRunner().invoke(app, ["report", "result.nc", "--traceback"], catch_exceptions=False)
    page = Page(Path("result.html").read_text(encoding="utf-8"))
    assert page.texts[0].partition(": ")[2] in done.stdout
    links = [attrs[key] for _, attrs in page.tags for key in ("src", "href") if key in attrs]
    assert all(link.startswith(("#", "data:image/png")) for link in links)
    assert "script" not in dict(page.tags)
    return page


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mean_of(values):
    def model():
        mean = mz.sample("level", dist.Normal(0.0, 1.0), units="K")
        mz.deterministic("twice", 2 * mean)
        mz.sample("seen", dist.Normal(mean, 1.0), obs=values)

    return model


MODEL = mean_of(np.array([1.0, 2.0, 3.0]))


@pytest.mark.parametrize(
    ("method", "grade", "picture"),
    [
        *((name, "good", "Pairs") for name in ("smc", "laplace", "enumerate", "importance", "eks")),
        *((name, "good", "Traces") for name in ("hmc", "mh")),
        ("svi", "good", "Loss"),
        ("map", "care", "Predictions and observations"),
        ("eki", "care", "Predictions and observations"),
    ],
)
def test_a_fit_by_each_method(method, grade, picture):
    page = report(mz.infer(MODEL, method, **QUIET))
    assert page.grade == grade and {picture, "Predictions and observations"} <= set(page.pictures)
    assert ("Prior and posterior" in page.pictures) == (grade == "good")
    assert float(page.after("level")) == pytest.approx(1.5, abs=0.06)


def test_learned_params_are_shown():
    def model():
        level = mz.sample("level", dist.Normal(mz.param("centre", 0.0), 1.0))
        mz.sample("seen", dist.Normal(level, 1.0), obs=3.0)

    page = report(mz.infer(model, "svi", **QUIET))
    assert page.grade == "good" and float(page.after("centre")) == pytest.approx(3, abs=0.1)


def test_the_page_opens_with_why_a_fit_failed():
    fit = mz.infer(MODEL, "mh", draws=20, chains=2, **QUIET)
    page = report(fit)
    reasons = fit.attrs["problems"].splitlines()
    assert page.grade == "bad" and page.after("Do not trust this result") == reasons[0]
    assert page.texts.index(reasons[-1]) < page.texts.index("Checks")


def test_priors_and_predictions_are_shown_where_they_were_saved():
    prior = mz.predict(MODEL, seed=0)
    page = report(prior)
    assert page.grade == "none" and page.pictures == ["Marginals", "Predictions and observations"]
    page = report(mz.infer(MODEL, "laplace", predictive=False, **QUIET))
    assert page.pictures == ["Marginals", "Pairs"] and "no predictions" in page.text


@pytest.mark.parametrize(("scatter", "grade"), [(1.0, "good"), (10.0, "care")])
def test_a_model_that_misses_its_observations_is_not_passed(scatter, grade):
    values = np.random.default_rng(0).normal(0, scatter, 200)
    values[::10] = np.nan
    page = report(mz.infer(mean_of(values), "laplace", **QUIET))
    share = 2 * stats.norm.cdf(1.645 / scatter) - 1
    assert page.grade == grade and page.after("seen") == "180"
    assert float(page.after("seen", 2).rstrip("%")) == pytest.approx(100 * share, abs=6)
    assert ("does not describe" in page.text) == (grade == "care")


@pytest.mark.parametrize(("value", "words"), [(60.0, "does not describe"), (np.nan, "is missing")])
def test_one_observation_that_is_far_off_or_missing(value, words):
    page = report(mz.infer(mean_of(value), "laplace", **QUIET))
    assert page.grade == "care" and words in page.after("Use this result with care")


def test_exact_probabilities_are_tabled():
    def model():
        wet = mz.sample("wet", dist.Bernoulli(0.25), dims={"day": ["Sat", "Sun"]})
        mz.sample("seen", dist.Bernoulli(0.2 + 0.6 * wet), obs=np.array([1.0, 0.0]), dims="day")

    page = report(mz.infer(model, "enumerate", **QUIET))
    assert float(page.after("wet[Sat] = 1")) == pytest.approx(4 / 7, abs=1e-5)
    assert float(page.after("wet[Sun] = 1")) == pytest.approx(1 / 13, abs=1e-5)


def test_a_sweep_names_its_failures_first():
    def job(cell):
        if cell["lat"] == 20 and cell["lon"] == 7:
            raise ValueError(MARKUP)
        return mean_of(cell)

    data = xr.DataArray(np.ones((2, 3, 3)), {"lat": [10, 20], "lon": [5, 6, 7], "time": range(3)})
    page = report(mz.sweep(job, data, ["lat", "lon"], "laplace", **QUIET))
    assert page.grade == "bad" and MARKUP in page.text and page.pictures == ["Across the items"]
    assert page.after("problems") == "20, 7" and page.after("20, 7") == "failed"
    page = report(mz.sweep(lambda row: row.mean().to_dataset(name="m"), data, "lon", **QUIET))
    assert page.grade == "good" and page.pictures == ["Across the items"]


def test_a_simulation_and_its_failed_members():
    run = mz.simulate(Lorenz63(), np.arange(0, 1, 0.1), params={"rho": [20, 28]}, **QUIET)
    page = report(run)
    assert page.grade == "good" and page.pictures == ["Fields"]
    assert float(page.after("z", 3)) == pytest.approx(run["z"].max().item(), rel=1e-4)
    page = report(run.assign(failed=run["failed"].copy(data=[True, False])))
    assert page.grade == "care" and "1 of 2 runs failed" in page.text


def test_an_assimilation_that_works_one_that_diverges_and_one_analysis():
    def twin(**options):
        return da.assimilate(
            Lorenz96(), da.Twin(cycles=80), error=1.0, spin_up=5, **options, **QUIET
        )

    result = twin(members=15)
    page = report(result)
    assert page.grade == "good" and len(page.pictures) == 4
    rmse = result["diagnostics"]["analysis_rmse"].mean().item()
    assert float(page.after("analysis_rmse")) == pytest.approx(rmse, rel=1e-4)
    result["diagnostics"]["analysis_rmse"] = 3 * result["diagnostics"]["analysis_spread"]
    assert "over 2 times its spread for x (3.0)" in report(result).text
    page = report(twin(method="etkf", members=3, inflation=1.0))
    assert page.grade == "bad" and "diverged" in page.after("Do not trust this result")
    members = result["ensemble"].to_dataset().drop_vars("time").drop_attrs()
    seen = members.mean("member") + 0.01
    page = report(da.analyse(members, seen, "etkf", error=1.0, **QUIET))
    assert page.grade == "care" and "too large" in page.text


def test_an_emulator_is_judged_on_runs_left_out():
    design = latin_hypercube({"a": (0, 1), "b": (0, 1)}, 30, seed=0)
    noise = np.random.default_rng(0).normal(size=30)
    outputs = pd.DataFrame({"smooth": np.sin(3 * design["a"]) + design["b"] + 0.01 * noise})
    GaussianProcess().fit(design, outputs).save("result.nc")
    page = report()
    assert page.grade == "good" and len(page.pictures) == 3 and float(page.after("smooth")) > 0.99
    GaussianProcess().fit(design, outputs.assign(**{MARKUP: noise})).save("result.nc")
    page = report()
    assert page.grade == "care" and f"R2 is under 0.8 for {MARKUP}" in page.text
    GaussianProcess(noise=1e-4, optimize=False).fit(design, noise).save("result.nc")
    page = report()
    assert page.grade == "bad" and "too narrow" in page.text


@pytest.mark.parametrize(
    ("attrs", "grade"),
    [({"evolve": 1}, "none"), ({"evolve": 0}, "care"), ({"evolve": 1, "problems": "No."}, "bad")],
)
def test_a_nowcast(attrs, grade):
    rain = np.random.default_rng(0).gamma(1, size=(3, 2, 9, 9))
    page = report(xr.Dataset({"rain": (("member", "time", "y", "x"), rain)}, attrs=attrs))
    assert page.grade == grade and "3 members" in page.text and page.pictures == ["Fields"]


def test_text_from_the_file_stays_text():
    draws = np.random.default_rng(0).normal(size=(2, 20, 2))
    name = f"a{MARKUP}"
    posterior = xr.Dataset(
        {name: (("chain", "draw", "site"), draws, {"units": MARKUP})}, {"site": [MARKUP, "b"]}
    )
    attrs = {"problems": MARKUP, "method": MARKUP, "settings": MARKUP, "r_hat": 2.0}
    page = report(xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), "posterior": posterior}))
    assert page.after("Do not trust this result") == page.after("settings") == MARKUP
    assert f"{name}[{MARKUP}]" in page.texts and len(page.pictures) == 4


def test_the_page_stays_small_for_very_many_quantities():
    draws, dims = np.random.default_rng(0).normal(size=(2, 10, 300, 300)), ("chain", "draw")
    scalars = {f"s{i}": (dims, draws[..., 0, i]) for i in range(110)}
    posterior = xr.Dataset({"field": ((*dims, "y", "x"), draws), **scalars})
    page = report(xr.DataTree.from_dict({"posterior": posterior}))
    assert "Showing 114 of 90,110 rows" in page.text and "first 16 of 90,110" in page.text
    assert page.size < 2e6 and page.grade == "none"


def test_any_other_data_are_unchecked():
    assert report(xr.Dataset()).grade == "none"
    page = report(
        xr.Dataset({"t": ("n", [1.0, np.nan]), "e": ("m", []), "name": ("n", ["a", "b"])})
    )
    assert page.grade == "none" and "50.0%" in page.texts


def test_a_mistake_loses_nothing():
    mz.save(xr.Dataset({"t": ("n", [1.0, 2.0])}), "result.nc")
    Path("notes.html").write_text("mine")
    Path("link.html").symlink_to("result.nc")
    for words, message in (
        (["absent.nc", "--out", "notes.html"], "no file"),
        (["notes.html", "--out", "other.html"], "notes.html"),
        (["result.nc", "--out", "result.nc"], "cannot be written"),
        (["result.nc", "--out", "link.html"], "cannot be written"),
    ):
        done = mizzle(*words)
        assert done.exit_code == 1 and message in done.stderr
    assert Path("notes.html").read_text() == "mine" and mz.load("result.nc")["t"].size == 2
