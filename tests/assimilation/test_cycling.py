"""Whole runs on Lorenz's models: scores, diagnostics, files, workers and checkpoints."""

import contextlib

import numpy as np
import pytest
import torch
import xarray as xr

import mizzle as mz
from mizzle import assimilation as da
from mizzle import dist
from mizzle.assimilation import domains, run
from mizzle.models import ClosedLorenz96, Lorenz63, Lorenz96, TwoScaleLorenz96


def twin(method="letkf", cycles=30, model=None, truth=None, **options):
    options = {"error": 1.0, "spin_up": 5, "seed": 0} | options
    return da.assimilate(
        model or Lorenz96(), da.Twin(cycles=cycles, **truth or {}), method, **options
    )


def assert_same(first, second):
    assert first.children.keys() == second.children.keys()
    for name in first.children:
        xr.testing.assert_identical(first[name].to_dataset(), second[name].to_dataset())


@pytest.mark.parametrize(
    ("method", "recorded"),
    [
        (da.EnKF(members=40, inflation=1.06), 0.22),
        (da.DEnKF(members=40, inflation=1.01), 0.18),
        (da.EAKF(members=7, inflation=1.07, half_width=10.9, rotate=True), 0.23),
        (da.LETKF(members=7, inflation=1.04, half_width=7.3, rotate=True), 0.22),
        (da.ETKF(members=24), 0.18),
        (da.LETKF(members=7), 0.22),
        (da.Var3D(), 0.41),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_short_runs_come_near_the_published_scores(method, recorded):
    scores = da.summary(twin(method, 400), skip=100)["x"]
    assert scores["analysis_rmse"] == pytest.approx(recorded, rel=0.2)
    assert scores["analysis_spread"] == pytest.approx(scores["analysis_rmse"], rel=0.35)
    assert scores["chi_square"] == pytest.approx(1, abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "interval", "error", "method", "recorded"),
    [
        (Lorenz96(), 0.2, 1.0, da.Var4D(window=4), 0.37),
        (Lorenz96(), 0.2, 1.0, da.IEnKS(members=20, window=4, inflation=da.FiniteSize()), 0.31),
        (Lorenz63(), 0.25, 2**0.5, da.IEnKS(members=10, inflation=1.02, rotate=True), 0.31),
        (
            Lorenz63(),
            0.25,
            2**0.5,
            da.ParticleFilter(members=800, jitter=0.9, resample_below=0.2),
            0.28,
        ),
    ],
)
def test_the_costly_methods_come_near_theirs(model, interval, error, method, recorded):
    errors = twin(method, 250, model, {"interval": interval}, error=error)["diagnostics"][
        "analysis_rmse"
    ]
    assert np.sqrt((errors[50:] ** 2).mean("variable")).mean() == pytest.approx(recorded, rel=0.2)


def test_the_diagnostics_are_those_of_the_members():
    result = twin(members=9, keep_members=True)
    truth, table = result["truth"]["x"], result["diagnostics"].to_dataset().sel(variable="x")
    for stage in ("forecast", "analysis"):
        members = result[stage]["x_members"]
        np.testing.assert_allclose(result[stage]["x"], members.mean("member"))
        error = np.sqrt(((members.mean("member") - truth) ** 2).mean("site"))
        np.testing.assert_allclose(table[f"{stage}_rmse"], error)
        np.testing.assert_allclose(
            table[f"{stage}_spread"] ** 2, members.var("member", ddof=1).mean("site")
        )
        apart = abs(members - members.rename(member="other")).mean(["member", "other", "site"])
        np.testing.assert_allclose(
            table[f"{stage}_crps"], abs(members - truth).mean(["member", "site"]) - apart / 2
        )
    ranks = (result["forecast"]["x_members"] < truth).sum("member")
    np.testing.assert_array_equal(table["rank_histogram"], np.bincount(ranks.data.ravel()))
    assert da.summary(result)["x"]["error_estimate"] == pytest.approx(1, abs=0.06)
    for plot, panels in (
        (mz.plots.filter_errors, 1),
        (mz.plots.innovations, 1),
        (mz.plots.rank_histogram, 1),
    ):
        figure = plot(result)
        assert len(figure.axes) == panels and figure.axes[0].has_data()


def test_divergence_is_reported():
    with pytest.warns(mz.ConvergenceWarning, match="The filter diverged"):
        result = twin(da.ETKF(members=7, inflation=None), 150)
    assert result.attrs["diverged"] and result["diagnostics"]["diverged"][-1]


def test_inflation_does_not_hide_divergence_where_the_truth_is_unknown():
    truth = mz.simulate(Lorenz96(), 0.05 * np.arange(150), spin_up=5, seed=0)
    observed = truth + np.random.default_rng(0).normal(size=(150, 40))
    options = {"error": 1.0, "initial": truth.isel(time=0), "spread": 1.0, "seed": 0}
    with pytest.warns(mz.ConvergenceWarning, match="The filter diverged"):
        result = da.assimilate(Lorenz96(), observed, "etkf", members=8, **options)
    assert da.summary(result, skip=100)["x"]["chi_square"] < 2


def test_adaptive_inflation_answers_model_error_and_spares_unobserved_points(still):
    wrong = twin(cycles=250, truth={"params": {"forcing": 6.0}}, members=10)
    assert da.summary(wrong, skip=100)["x"]["analysis_rmse"] < 0.75
    steps, errors = np.random.default_rng(0).normal(size=(2, 200))
    walk = np.cumsum(steps) + errors
    observed = xr.DataArray(walk, {"time": np.arange(200.0), "x": 0.0}, "time", "t")
    result = da.assimilate(
        still(mz.Grid(x=50)), observed, error=1.0, spread=1.0, half_width=2, seed=0
    )
    assert result["observations"]["chi_square"][100:].mean() < 2
    spread = result["analysis"]["t_spread"]
    assert spread[-1, 0] > 0.3 and spread[-1].max() < 3
    np.testing.assert_allclose(spread[-1, 4:], spread[0, 4:])


@pytest.mark.parametrize("method", ["letkf", "eakf", da.ETKF(members=30)])
def test_a_parameter_is_estimated_with_the_state(method):
    settings = {"members": 12} if isinstance(method, str) else {}
    prior = {"forcing": dist.Uniform(5.0, 10.0)}
    result = twin(method, 200, truth={"params": {"forcing": 9.0}}, estimate=prior, **settings)
    last = result["analysis"].to_dataset().isel(time=-1)
    assert abs(last["forcing"] - 9) < min(0.3, 4 * last["forcing_spread"])
    assert (result["truth"]["forcing"] == 9).all()


def test_a_parameters_spread_stops_falling_at_least_spread():
    prior, spreads = {"forcing": dist.Normal(8.0, 1.0)}, []
    for least in (0.0, 0.5):
        result = twin("etkf", 60, estimate=prior, members=30, least_spread=least)
        spreads.append(float(result["forecast"]["forcing_spread"][-1]))
    assert spreads[0] < 0.3 < spreads[1] < 0.7


def test_the_truth_may_come_from_another_model():
    truth = {"dynamics": TwoScaleLorenz96(fast_size=4, dt=0.005), "interval": 0.04}
    result = twin("etkf", 40, ClosedLorenz96(), truth, spin_up=0.5, model_error=0.5)
    assert list(result["truth"]) == ["x"]
    assert result["diagnostics"]["analysis_rmse"][10:].mean() < 1


def test_a_twin_may_have_a_network_of_its_own():
    rng = np.random.default_rng(0)
    coords = {"time": ("n", rng.uniform(0, 4, 3000)), "site": ("n", rng.uniform(0, 40, 3000))}
    network = da.Twin(network=xr.DataArray(np.zeros(3000), coords, "n", "x"))
    times = 0.1 * np.arange(1, 41)
    result = da.assimilate(
        Lorenz96(), network, error=0.5, members=12, start=0, times=times, spin_up=5, seed=0
    )
    scores = da.summary(result)["x"]
    assert scores["used"] == 3000 and scores["analysis_rmse"] < 0.25
    assert scores["chi_square"] == pytest.approx(1, abs=0.1)


def test_forecasts_from_the_analysis_are_scored_beside_persistence():
    model, result = Lorenz96(), twin(members=12, leads=3, params={"forcing": 7.0})
    leads = result["leads"].to_dataset().sel(source="x")
    np.testing.assert_allclose(
        leads["forecast_rms"][1:, 0], result["observations"]["innovation_rms"][1:, 0]
    )
    assert (leads["persistence_rms"].mean("time") > 1.2 * leads["forecast_rms"].mean("time")).all()
    members = da.forecast(model, result, result["outlook"]["time"])
    np.testing.assert_allclose(members["x"].mean("member"), result["outlook"]["x"])


def test_a_run_carries_on_from_its_last_ensemble(linear, ensemble, stations):
    method = da.ETKF(inflation=1.05)
    whole = da.assimilate(linear, stations, method, initial=ensemble, start=0)
    half = da.assimilate(linear, stations.isel(time=slice(3)), method, initial=ensemble, start=0)
    rest = da.assimilate(linear, stations, method, initial=half)
    xr.testing.assert_allclose(rest["analysis"]["x"], whole["analysis"]["x"][3:])


def test_a_streamed_result_equals_one_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_STRETCH_NUMBERS", 5000)
    options = {"members": 25, "keep_members": True, "leads": 2, "cycles": 10}
    expected = twin(da.IEnKS(window=2), **options)
    with twin(da.IEnKS(window=2), output=tmp_path / "run.nc", **options) as streamed:
        assert_same(streamed, expected)
    assert_same(mz.load(tmp_path / "run.nc"), expected)
    assert mz.load(tmp_path / "run.nc").attrs.keys() == expected.attrs.keys()
    mz.save(expected, tmp_path / "saved.nc")
    assert_same(mz.load(tmp_path / "saved.nc"), expected)


class Interrupted(Lorenz96):
    """Stops the first ensemble to pass time 1."""

    armed = True

    def step(self, state, params, time, dt):
        if self.armed and time > 1 and len(state["x"]) > 2:
            self.armed = False
            raise KeyboardInterrupt
        return super().step(state, params, time, dt)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "method",
    [da.LETKF(members=10, rotate=True), da.Var4D(window=2, covariance=da.Noise(deviation=0.4))],
    ids=["letkf", "4dvar"],
)
def test_an_interrupted_run_resumes(tmp_path, monkeypatch, method, streamed):
    monkeypatch.setattr(run, "_STRETCH_NUMBERS", 3000)
    model, output = Interrupted(), tmp_path / "run.nc" if streamed else None
    options = {"cycles": 24, "model": model, "leads": 2}
    if output:
        output.write_text("An earlier result")
    with pytest.raises(KeyboardInterrupt):
        twin(method, checkpoint=tmp_path / "state.nc", output=output, **options)
    assert not output or output.read_text() == "An earlier result"
    with twin(method, checkpoint=tmp_path / "state.nc", output=output, **options) as resumed:
        assert_same(resumed, twin(method, **options))
    for change in ({"error": 2.0}, {"background_check": 4}, {"model_error": 0.1}):
        with pytest.raises(mz.SettingsError, match="from a run with other"):
            twin(method, checkpoint=tmp_path / "state.nc", **options | change)


def test_workers_change_nothing(on_each_cluster, monkeypatch):
    monkeypatch.setitem(domains._REGION_PAIRS, "cpu", 1000)

    class Ring(mz.ODE):
        dt, time_units, noisy, grid = 0.05, "1", ("x",), mz.Grid(site=200, periodic="site")
        variables = {"x": mz.Variable("flow", "1", "site")}

        def tendency(self, state, params, time):
            x = state["x"]
            return {"x": (x.roll(-1) - x.roll(2)) * x.roll(1) - x + 8}

        def noise_amplitude(self, state, params):
            return {"x": 0.1}

    first, *others = on_each_cluster(
        lambda client: twin(cycles=2, model=Ring(), members=4, spread=1.0, spin_up=0, client=client)
    )
    for result in others:
        assert_same(result, first)


def test_workers_score_the_draws_of_a_likelihood(clusters, linear, ensemble, stations):
    model = da.filter_model(linear, stations, "etkf", initial=ensemble, start=0)
    fits = [mz.infer(model, "importance", draws=200, seed=0, client=c) for c in (None, clusters[2])]
    xr.testing.assert_allclose(*(fit["posterior"].to_dataset() for fit in fits))


@pytest.mark.parametrize("method", ["letkf", "enkf", "eakf", "particle", "ienks", "4dvar"])
def test_no_tensor_is_made_on_the_default_device(method, device):
    settings = {"rotate": True, "estimate": "forcing"} if method[-2] == "k" else {}
    settings |= {"covariance": da.Noise(deviation=1.0, length=2)} if method == "4dvar" else {}
    results = []
    for context in (contextlib.nullcontext(), torch.device("meta")):
        with context:
            options = {
                "members": 12,
                "leads": 1,
                "spin_up": 0,
                "dtype": "float32",
                "device": device,
            }
            results.append(twin(method, 3, **options, **settings)["analysis"]["x"])
    assert results[0].dtype == np.float32
    xr.testing.assert_allclose(*results, atol=1e-3)


@pytest.mark.parametrize("method", [da.LETKF(members=8), da.EAKF(members=8), da.EnKF(members=30)])
def test_the_likelihood_of_a_chaotic_model_peaks_at_the_truth(method, device):
    from mizzle.execution.tensors import Placement

    with Placement.parse("float64", device).active():
        likelihood = da.FilterLikelihood(
            Lorenz96(), da.Twin(cycles=50), method, error=1.0, spin_up=5
        )
        scores = likelihood({"forcing": [6.0, 7.0, 8.0, 9.0, 10.0, 1e9]}).cpu()
        assert float(likelihood({"forcing": 7.0})) == pytest.approx(float(scores[1]))
    assert scores.argmax() == 2 and scores[-1] == -np.inf


def test_the_particle_filters_likelihood_approaches_the_exact_one(
    linear, ensemble, stations, kalman
):
    moments = ensemble["x"].mean("member"), np.cov(ensemble["x"].T)
    many = {"x": np.random.default_rng(0).multivariate_normal(*moments, 20_000)}
    likelihood = da.FilterLikelihood(
        linear, stations, "particle", jitter=0.2, initial=many, start=0
    )
    expected = [kalman(stations, drift)[2] for drift in (0.0, 0.3)]
    np.testing.assert_allclose(likelihood({"drift": [0.0, 0.3]}), expected, atol=0.3)


def test_the_models_own_time_runs_on_after_dated_analyses():
    class Tide(mz.ODE):
        dt = 600.0
        variables = {"height": mz.Variable("height", "m")}

        def tendency(self, state, params, time):
            return {"height": 1e-4 * np.cos(time / 7200) + 0 * state["height"]}

    start, hours = np.datetime64("2020-01-01", "ns"), np.arange(4, 7)
    result = da.assimilate(
        Tide(), da.Twin(cycles=3, interval=3600), error=1e-4, spread=1e-4, start=start, seed=0
    )
    times, expected = start + hours * np.timedelta64(1, "h"), 0.72 * np.sin(hours / 2)
    np.testing.assert_allclose(da.forecast(Tide(), result, times)["height"][0], expected, atol=1e-3)
    gauge = xr.DataArray(expected, {"time": times}, name="height")
    later = da.assimilate(Tide(), gauge, error=1.0, initial=result)
    np.testing.assert_allclose(later["forecast"]["height"], expected, atol=1e-3)


def test_a_later_run_keeps_the_parameters(linear, ensemble, stations):
    options, early = {"initial": ensemble, "start": 0, "seed": 0}, stations.isel(time=slice(3))
    whole = da.assimilate(linear, stations, "etkf", inflation=1, params={"drift": 0.3}, **options)
    half = da.assimilate(linear, early, "etkf", inflation=1, params={"drift": 0.3}, **options)
    rest = da.assimilate(linear, stations, "etkf", inflation=1, initial=half)
    xr.testing.assert_allclose(rest["analysis"]["x"], whole["analysis"]["x"][3:])
    assert (da.forecast(linear, half, [4], params={"drift": 1.0})["drift"] == 1).all()

    settings = {"inflation": 1.3, "estimate": "drift"}
    whole = da.assimilate(linear, stations, "etkf", **settings, **options)
    half = da.assimilate(linear, early, "etkf", **settings, **options)
    rest = da.assimilate(linear, stations, "etkf", initial=half, **settings)
    xr.testing.assert_allclose(rest["analysis"]["drift"], whole["analysis"]["drift"][3:])
    with pytest.raises(mz.SettingsError, match="own estimates of drift"):
        da.assimilate(linear, stations, initial=half)
