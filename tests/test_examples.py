"""The examples, against exact values."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import mizzle as mz

ROOT = Path(__file__).parents[1]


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


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_python_in_the_docs_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists()
