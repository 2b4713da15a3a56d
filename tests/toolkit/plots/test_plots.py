"""Each plot draws the numbers that it claims to."""

import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.quiver import Quiver
from scipy import stats

import mizzle as mz
from mizzle.plots import layout

DRAWS = ("chain", "draw")
# matplotlib cannot typeset this, so a figure that takes it for mathematics fails to draw.
AWKWARD = r"$\nope{$"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def tree(**groups):
    return xr.DataTree.from_dict({name: xr.Dataset(group) for name, group in groups.items()})


def drawn(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return figure.axes


def test_prior_and_posterior_are_densities_on_one_scale():
    fit = tree(
        posterior={"speed": (DRAWS, 1 + 0.5 * normal(4, 5000), {"units": "m s-1"})},
        prior={"speed": (DRAWS, 5 * normal(1, 20_000, seed=1))},
    )
    (axes,) = drawn(mz.plots.marginals(fit, truth={"speed": 1.2}))
    shapes = {patch.get_label(): patch for patch in axes.patches}
    for name, exact, error in (("posterior", (1, 0.5), 0.08), ("prior", (0, 5), 0.012)):
        heights, edges, _ = shapes[name].get_data()
        expected = np.diff(stats.norm.cdf(edges, *exact)) / np.diff(edges)
        np.testing.assert_allclose(heights, expected, atol=error)
    assert shapes["90% interval"].get_width() == pytest.approx(1.645, abs=0.04)
    assert axes.get_xlabel() == "speed (m s-1)" and axes.lines[0].get_xdata()[0] == 1.2


def test_counts_constants_and_absent_draws_have_marginals():
    values = {
        "count": np.tile([0, 1, 1, 1], (2, 10)),
        "fixed": np.full((2, 40), 1e20 / 3),
        "zero": np.zeros((2, 40)),
        "half": np.full((2, 40), 0.5),
        "absent": np.full((2, 40), np.nan),
    }
    axes = drawn(mz.plots.marginals(tree(posterior={n: (DRAWS, v) for n, v in values.items()})))
    assert axes[0].patches[-1].get_data().values.tolist() == [0.25, 0.75]
    assert [a.has_data() for a in axes] == [True, True, True, True, False]


def test_pairs_traces_and_loss():
    draws, diverging = normal(2, 50, 2), np.arange(100).reshape(2, 50) == 57
    fit = tree(
        posterior={"b": ((*DRAWS, "zone"), draws), "zone": ["north", "south"]},
        sample_stats={"diverging": (DRAWS, diverging)},
        optimisation={"loss": ("step", [9.0, 4.0, 3.0, 2.5])},
    )
    for truth in ([1, 2], xr.DataArray([2, 1], {"zone": ["south", "north"]})):
        marked = mz.plots.marginals(fit, truth={"b": truth}).axes
        assert [axes.lines[0].get_xdata()[0] for axes in marked] == [1, 2]
    (axes,) = drawn(mz.plots.pairs(fit))
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("b[north]", "b[south]")
    assert set(map(tuple, axes.lines[0].get_xydata())) == set(map(tuple, draws.reshape(-1, 2)))
    np.testing.assert_array_equal(axes.lines[1].get_xydata(), [draws[1, 7]])
    np.testing.assert_array_equal(mz.plots.traces(fit).axes[1].lines[0].get_ydata(), draws[0, :, 1])
    assert mz.plots.loss(fit).axes[1].lines[0].get_xydata().tolist() == [[3, 3], [4, 2.5]]
    settled = tree(optimisation={"loss": ("step", 4 + 1e-10 * normal(9))})
    assert mz.plots.loss(settled).axes[1].get_ylim() == pytest.approx((3.95, 4.05))


def test_predictions_meet_their_own_observations():
    years, places = np.arange(2000, 2006), ["b", "c", "a"]
    result = tree(
        posterior={},
        observed_data={"t": ("year", [1.0, 2.0]), "year": years[:2], "s": 3.0}
        | {"r": ("place", [20.0, 30.0, 10.0]), "place": places},
        posterior_predictive={
            "t": ((*DRAWS, "year"), np.arange(5) + normal(1, 1000, 5)),
            "year": years[1:],
            "r": ((*DRAWS, "place"), np.array([10, 20, 30]) + normal(1, 1000, 3)),
            "place": sorted(places),
            "s": (DRAWS, normal(1, 1000)),
        },
    )
    series, scalar, named = drawn(mz.plots.predictions(result))
    np.testing.assert_allclose(series.lines[0].get_ydata(), [np.nan, 0, 1, 2, 3, 4], atol=0.15)
    np.testing.assert_array_equal(series.lines[1].get_xydata()[:2], [[2000, 1], [2001, 2]])
    np.testing.assert_allclose(*(line.get_ydata() for line in named.lines), atol=0.15)
    assert [label.get_text() for label in named.get_xticklabels()] == sorted(places)
    assert scalar.patches[0].get_width() == pytest.approx(3.29, abs=0.3)
    assert scalar.lines[0].get_xdata()[0] == 3


def test_a_few_series_get_a_panel_each_and_a_map_is_scattered():
    series, field = normal(2, 9), normal(6, 7, seed=1)
    result = tree(
        posterior={},
        observed_data={
            "w": (("part", "t"), series),
            "part": ["u", "v"],
            "f": (("x", "y"), field.T),
        },
        posterior_predictive={
            "w": ((*DRAWS, "part", "t"), series + 0.01 * normal(1, 50, 2, 9)),
            "part": ["u", "v"],
            "f": ((*DRAWS, "y", "x"), field + 0.01 * normal(1, 50, 6, 7)),
        },
    )
    u, v, scatter = drawn(mz.plots.predictions(result))
    assert (u.get_ylabel(), v.get_ylabel()) == ("w[u]", "w[v]")
    np.testing.assert_allclose([line.get_ydata() for line in v.lines], series[[1, 1]], atol=0.01)
    np.testing.assert_allclose(*scatter.lines[0].get_data(), atol=0.01)


def test_arrows_stand_where_their_winds_are():
    lat, lon = xr.DataArray(np.linspace(80, 0, 41), dims="lat"), np.arange(0.0, 120, 2)
    grid = xr.Dataset(coords={"lat": lat, "lon": lon, "time": [0, 1], "level": [850, 500]})
    whole = 0 * (grid["lon"] + grid["level"] + grid["time"] + grid["lat"])
    data = xr.Dataset(
        {
            "t": whole + grid["lat"] + 1000 * grid["time"] + grid["level"],
            "ua": (whole + grid["lon"]).assign_attrs(standard_name="eastward_wind", units="m/s"),
            "v": (whole + grid["lat"] + grid["level"]).assign_attrs(units="m s-1"),
        }
    )
    axes = drawn(mz.plots.fields(data, "t", at={"level": 500}))[0]
    mesh, arrows = axes.collections
    np.testing.assert_array_equal(mesh.get_array()[:, 0], 1500 + lat[::-1])
    np.testing.assert_allclose([arrows.U, arrows.V - 500], [arrows.X, arrows.Y])
    assert not axes.yaxis_inverted() and axes.get_title() == "level = 500, time = 1"
    data["v"].attrs["units"] = "mol m-3"
    assert not mz.plots.fields(data, "t").findobj(Quiver)


@pytest.mark.parametrize("west", [-80, 178])
def test_a_turned_grid_is_drawn_where_it_lies(west):
    j, i = np.mgrid[:40, :50] / 10
    lat, lon, dims = 30 + 0.9 * j + 0.4 * i, west + 0.9 * i - 0.4 * j, ("j", "i")
    speed = {"units": "m s-1"}
    data = xr.Dataset(
        {"u": (dims, lon, speed), "v": (dims, lat, speed)},
        {"lat": (dims, lat), "lon": (dims, (lon + 180) % 360 - 180)},
    )
    axes = drawn(mz.plots.fields(data, "u"))[0]
    arrows = axes.collections[1]
    np.testing.assert_allclose([arrows.U, arrows.V], [arrows.X, arrows.Y])
    assert axes.get_xlabel() == "lon" and axes.get_aspect() == pytest.approx(1.19, abs=0.01)


def test_long_filter_series_are_pooled_as_mean_squares():
    labels = {"time": ("time", 3600.0 * np.arange(300), {"units": "s"}), "variable": ["t"]}
    group = xr.Dataset(
        {"analysis_rmse": (("time", "variable"), np.tile([[1.0], [7.0]], (150, 1)))},
        {**labels, "variable_units": ("variable", ["K"]), "diverged": ("time", [False] * 300)},
    )
    (axes,) = drawn(mz.plots.filter_errors(xr.DataTree.from_dict({"diagnostics": group})))
    np.testing.assert_allclose(axes.lines[0].get_data(), [np.arange(150) / 12, [5.0] * 150])
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("time (days)", "t (K)")


def test_members_give_a_mean_and_a_deviation():
    array = xr.DataArray(5 + normal(30, 9, 9), dims=("member", "y", "x"), name="rain")
    mean, deviation = (a.collections[0].get_array() for a in mz.plots.fields(array).axes[:2])
    np.testing.assert_allclose([mean, deviation], [array.mean("member"), array.std("member")])


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2000", periods=12, freq="D"),
        pd.timedelta_range(0, periods=12, freq="h"),
        xr.date_range("0001", periods=12, calendar="360_day", use_cftime=True),
    ],
    ids=["dates", "durations", "calendar"],
)
def test_any_kind_of_time_and_any_name_can_be_drawn(times):
    few, many = [f"{AWKWARD}{i}" for i in range(3)], [f"{AWKWARD}{i}" for i in range(12)]
    about = {"units": AWKWARD}
    data = xr.Dataset(
        {
            AWKWARD: (("time", "few"), normal(12, 3), about),
            "image": (("time", f"{AWKWARD}s"), normal(12, 12), about),
            "map": (("few", "time", "y", "x"), np.full((3, 12, 2, 2), np.nan)),
        },
        {"time": times, "few": few, f"{AWKWARD}s": many},
    )
    last, lines, image = drawn(mz.plots.fields(data))
    assert last.get_title().endswith(("01-12 00:00:00", "11 hours"))
    assert len(lines.lines) == 3 and len(image.get_yticklabels()) == 12
    fit = tree(posterior={n: (DRAWS, normal(2, 9), about) for n in few})
    for plot in (mz.plots.marginals, mz.plots.pairs, mz.plots.traces):
        assert drawn(plot(fit))


def test_ruled_out_space_is_the_band_that_fits():
    from mizzle.emulators import GaussianProcess, HistoryMatch

    match = HistoryMatch({"sum": 1.0}, {"a": (0, 1), "b": (0, 1)}, error={"sum": 0.02})
    with pytest.raises(mz.SettingsError, match="wave"):
        mz.plots.ruled_out(match)
    design = match.design(20, seed=0)
    match = match.wave(GaussianProcess().fit(design, design.sum(axis=1).to_frame("sum")))
    prior, left = (line.get_xydata().sum(1) for line in drawn(mz.plots.ruled_out(match))[0].lines)
    assert abs(left - 1).max() == pytest.approx(0.06, abs=0.01) and np.ptp(prior) > 1.7
    assert drawn(mz.plots.ruled_out(match, "b"))[0].get_xlabel() == "b"


def test_mistakes_are_named():
    fit = tree(posterior={"speed": (DRAWS, normal(2, 9))})
    run = xr.Dataset({"x": ("zone", [1, 2])}, {"zone": ["n", "s"]})
    for attempt, message in (
        (lambda: mz.plots.marginals(fit, "sped"), "Did you mean 'speed'"),
        (lambda: mz.plots.marginals(fit, truth={"sped": 1}), "Did you mean 'speed'"),
        (lambda: mz.plots.marginals(fit, truth={"speed": [1, 2]}), "must have its sizes"),
        (lambda: mz.plots.marginals(run), "group 'posterior'"),
        (lambda: mz.plots.pairs(fit), "two quantities"),
        (lambda: mz.plots.loss(fit), "svi"),
        (lambda: mz.plots.predictions(fit), "mz.predict"),
        (lambda: mz.plots.fields(run, at={"level": 1}), "no dimension 'level'"),
        (lambda: mz.plots.fields(run, at={"zone": "e"}), "no 'e' along"),
    ):
        with pytest.raises(mz.DataError, match=message):
            attempt()


@given(st.lists(st.integers(1, 60), min_size=1, max_size=3), st.integers(1, 5000))
def test_thinning_keeps_within_its_bound_and_spares_what_fits(shape, most):
    array = xr.DataArray(np.zeros(shape))
    size = layout.thinned(array, array.dims, most).size
    assert 1 <= size <= most and (size == array.size or array.size > most)
