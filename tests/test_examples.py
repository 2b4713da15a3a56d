"""The examples, against exact values; and the code and the links in the docs."""

import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

import mizzle as mz
from mizzle.cli.main import app

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def example(name):
    return SimpleNamespace(**runpy.run_path(ROOT / "examples" / f"{name}.py"))


@pytest.mark.parametrize("method", range(4), ids=["enumerate", "rejection", "importance", "mh"])
def test_buses(method):
    buses = example("buses")
    tolerance = 0.03 if method else 0.01
    assert buses.chance_of_weekend(buses.buses, buses.METHODS[method]) == pytest.approx(
        0.6561, abs=tolerance
    )
    weights = np.array([2, 5]) * stats.nbinom.pmf(4, [2, 10], 0.5)
    found = buses.chance_of_weekend(buses.buses_with_uncertain_rates, buses.METHODS[method])
    assert found == pytest.approx(weights[0] / weights.sum(), abs=tolerance)


def test_enumeration_is_exact_for_buses():
    buses = example("buses")
    for model, likelihood in (
        (buses.buses, stats.poisson.pmf(4, [10, 2])),
        (buses.buses_with_uncertain_rates, stats.nbinom.pmf(4, [10, 2], 0.5)),
    ):
        fit = mz.infer(model, "enumerate", draws=100, seed=0, progress=False)
        joint = likelihood * [5 / 7, 2 / 7]
        np.testing.assert_allclose(fit["probabilities"]["weekend"], joint / joint.sum(), atol=1e-6)
        assert fit.attrs["log_evidence"] == pytest.approx(np.log(joint.sum()), abs=1e-6)


def test_monty_hall():
    assert example("monty_hall").chance_that_switching_wins() == pytest.approx(2 / 3, abs=1e-4)


@pytest.mark.parametrize("method", ["enumerate", "nuts"])
def test_salary_survey(method):
    survey = example("salary_survey")
    table = survey.fit_survey(method)
    assert (abs(table["mean"] - table["truth"]) < 2.5 * table["sd"]).all()
    # The two groups hardly overlap, so the share's posterior is nearly conjugate.
    monthly = (survey.make_answers() < 9000).sum()
    assert table.loc["share", "mean"] == pytest.approx((monthly + 1) / 202, abs=0.003)


@pytest.mark.parametrize("degree", [1, 3])
def test_regression(degree):
    table, evidence, exact = example("regression").compare(degree)
    assert (abs(table["mean"] - table["exact_mean"]) < 0.1 * table["exact_sd"]).all()
    np.testing.assert_allclose(table["sd"], table["exact_sd"], rtol=0.07)
    assert evidence == pytest.approx(exact, abs=0.03)


def test_demo(tmp_path, capsys):
    example("demo").main(tmp_path)
    assert "truth" in capsys.readouterr().out and (tmp_path / "wind.png").stat().st_size > 10_000
    assert float(mz.load(tmp_path / "wind.nc")["posterior"]["u"].mean()) == pytest.approx(
        12, abs=0.6
    )


def test_el_nino_is_forecast_in_years_that_the_fit_never_saw():
    pytest.importorskip("iris_sample_data")
    fit, result, errors, correlations = example("el_nino").main()
    assert 3 < fit["posterior"]["period"].median() < 4
    assert (errors["oscillator"] < errors[["no change", "normal"]].min(axis=1)).loc[:3].all()
    assert result["observations"]["chi_square"].mean() == pytest.approx(1, abs=0.25)
    assert correlations["filtered warmth"] > correlations["index"] + 0.05 > 0.5


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def follow_tutorial(skip=None):
    """A block that begins with a file's name is saved, and `mizzle` is run."""
    names = {}
    for language, text in blocks(TUTORIAL):
        if named := re.match(r"# (\S+\.py)\n", text):
            Path(named[1]).write_text(text)
        elif language == "sh":
            for line in text.splitlines():
                done = CliRunner().invoke(app, shlex.split(line)[1:])
                assert done.exit_code == 0 and "WARNING" not in done.output, done.output
        elif not (skip and skip in text):
            exec(text, names)
    return mz.load("wind.nc")["posterior"].to_dataset()


def nowcast_gain(output):
    ours, still = (float(line.split()[-1]) for line in output.splitlines()[-2:])
    return still / ours


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    wind = follow_tutorial()
    for name, truth in (("u", 12), ("v", -7)):
        assert abs(wind[name].mean() - truth) < 3 * wind[name].std() < 2.5
    assert nowcast_gain(capsys.readouterr().out) > 1.5
    assert all(Path(name).exists() for name in ("track.html", "wind.html", "winds.png"))


@pytest.mark.slow
def test_the_tutorial_on_real_radar(tmp_path, monkeypatch, capsys, shared_data):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shared_data / "radar_melbourne", "radar", copy_function=shutil.copyfile)
    wind = follow_tutorial(skip="make_cloud_sequence").mean()
    assert (wind["u"], wind["v"]) == pytest.approx((9.9, 11.6), abs=1)
    assert nowcast_gain(capsys.readouterr().out) > 1.5


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL], ids=name_of)
def test_the_python_in_the_docs_runs_and_their_toml_is_valid(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(text for language, text in blocks(page) if language == "python"), {})
    assert all(tomllib.loads(text) for language, text in blocks(page) if language == "toml")


def test_every_link_leads_somewhere_and_every_page_is_linked():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    broken, linked = [], set()
    for page in PAGES:
        for link, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
            target = (page.parent / link).resolve() if link else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name_of(page)}: {link}#{anchor}")
            if page.name == "README.md" or page.parent.name == "benchmarks":
                linked.add(target)
    assert not broken + [f"No link to {name_of(page)}" for page in set(PAGES[1:]) - linked]
    listed = (ROOT / "docs" / "examples.md").read_text("utf-8")
    assert all(f"examples/{path.name}" in listed for path in (ROOT / "examples").glob("*.py"))
