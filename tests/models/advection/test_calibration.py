"""Sequences here are made by exact Fourier shifts, which share no code with the model."""

import numpy as np
import pytest
import torch
import xarray as xr
from scipy import special, stats

import mizzle as mz
from mizzle.models import cloud_advection, make_cloud_sequence
from mizzle.models.advection import fluctuation

WIND = np.array([9.0, -6.0])


def sequence(seed=0, wind=WIND, gusts=0.0, persistence=0.0, noise=0.1, size=96, steps=(300.0,) * 7):
    rng = np.random.default_rng(seed)
    waves = 2 * np.pi * np.fft.fftfreq(256)

    def field(length):
        spectrum = (
            np.fft.fft2(rng.normal(size=(256, 256)))
            / (1 + length**2 * (waves[:, None] ** 2 + waves**2)) ** 1.5
        )
        return spectrum / np.fft.ifft2(spectrum).real.std()

    pattern, gust, frames = field(4), rng.normal(size=2), []
    for step in (*steps, 0.0):
        frames.append(np.fft.ifft2(pattern + noise * field(2)).real[:size, :size])
        east, north = (wind + gusts * gust) * step / 1000
        pattern = pattern * np.exp(-1j * (waves * east + waves[:, None] * north))
        gust = persistence * gust + np.sqrt(1 - persistence**2) * rng.normal(size=2)
    axes = {name: (name, np.arange(size, dtype=float), {"units": "km"}) for name in "yx"}
    time = ("time", np.cumsum([0.0, *steps]), {"units": "s"})
    return xr.Dataset({"rain": (("time", "y", "x"), np.exp(frames))}, {"time": time, **axes})


def calibrated(frames, method="auto", seed=0):
    return mz.infer(cloud_advection(frames), method, seed=seed, progress=False)


def tracked(frames):
    return mz.trace(cloud_advection(frames))["tracked_wind"].value.numpy().T


@pytest.mark.parametrize("method", ["hmc", "smc", "svi"])
def test_a_twin_experiment_recovers_every_parameter(method):
    truth = {"u": 12.0, "v": -7.0, "growth": -1e-4, "diffusivity": 300.0}
    table = mz.summary(
        calibrated(make_cloud_sequence(**truth, noise=0.1, seed=1), method), interval=0.98
    )
    for (name, value), width in zip(truth.items(), (2.5, 2.5, 1e-4, 400), strict=True):
        assert (
            table.loc[name, "1%"] < value < table.loc[name, "99%"] < table.loc[name, "1%"] + width
        )
    assert table["units"].tolist() == ["m s-1", "m s-1", "s-1", "m2 s-1"]


@pytest.mark.parametrize("wind", [(0.0, 0.0), (0.7, 0.2), (-30.0, 4.0), (50.0, -50.0), (0.0, 70.0)])
def test_any_speed_and_direction(wind):
    np.testing.assert_allclose(tracked(sequence(wind=np.array(wind))).mean(0), wind, atol=0.1)


def as_degrees(frames):
    longitude = (179.7 + frames["x"].values / (111.195 * np.cos(np.radians(60))) + 180) % 360 - 180
    latitude = 60 + (frames["y"].values - 47.5) / 111.195
    return frames.rename(x="lon", y="lat").assign_coords(lon=longitude, lat=latitude)


LAYOUTS = {
    "axis order": lambda d: d.transpose("x", "time", "y"),
    "descending": lambda d: d.isel(x=slice(None, None, -1), y=slice(None, None, -1)),
    "shuffled times": lambda d: d.isel(time=[3, 0, 7, 1, 2, 6, 5, 4]),
    "metres": lambda d: d.assign_coords({n: (n, 1e3 * d[n].values, {"units": "m"}) for n in "xy"}),
    "minutes": lambda d: d.assign_coords(
        time=("time", d["time"].values / 60, {"units": "minutes"})
    ),
    "360-day dates": lambda d: d.assign_coords(
        time=xr.date_range("2000-02-30", periods=8, freq="5min", calendar="360_day")
    ),
    "other values": lambda d: d.assign(rain=273 + 1e-7 * d["rain"]),
    "one level": lambda d: d.expand_dims(height=[2000.0]),
    "degrees across the date line": as_degrees,
    "halves swapped at the seam": lambda d: as_degrees(d).sortby("lon"),
    "time beside the index": lambda d: d.rename_dims(time="frame").drop_indexes("time"),
    "forecast steps": lambda d: d.rename(time="step").assign_coords(
        time=np.datetime64("2020-01-01")
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_of_the_file_changes_nothing(layout):
    np.testing.assert_allclose(tracked(LAYOUTS[layout](sequence())), tracked(sequence()), atol=2e-3)


def test_a_turned_grid_with_oblong_pixels_gives_east_and_north():
    frames = sequence()
    x, y = xr.broadcast(frames["x"], 2 * frames["y"])
    turn = np.array([[0.8, -0.6], [0.6, 0.8]])
    east, north = (row[0] * x + row[1] * y for row in turn)
    frames = frames.assign_coords(
        lon=east.drop_attrs() / 111.195, lat=north.drop_attrs() / 111.195
    ).drop_vars(["x", "y"])
    np.testing.assert_allclose(tracked(frames).mean(0), turn @ (WIND * [1, 2]), atol=0.1)


def with_gaps(rain):
    rain[np.random.default_rng(0).random(rain.shape) < 0.2] = np.nan
    rain[:, 20:40, 30:60] = rain[3] = np.nan


def with_range_edge(rain):
    rain[:, np.hypot(*np.mgrid[-48:48, -48:48]) > 45] = 0


def with_clutter(rain):
    rain += 100 * (np.random.default_rng(0).random(rain.shape[1:]) < 0.003)


def with_dry_areas(rain):
    rain[:] = np.round(np.maximum(rain - 3, 0), 1)


@pytest.mark.parametrize("spoil", [with_gaps, with_range_edge, with_clutter, with_dry_areas])
def test_what_real_radars_do(spoil):
    frames = sequence()
    spoil(frames["rain"].values)
    np.testing.assert_allclose(tracked(frames).mean(0), WIND, atol=0.15)


@pytest.mark.parametrize("steps", [(300.0,), (300.0, 300.0)])
def test_a_fill_code_is_found_in_few_frames(steps):
    frames = sequence(steps=steps)
    frames["rain"].values[:, np.hypot(*np.mgrid[-48:48, -48:48]) > 45] = -999
    np.testing.assert_allclose(tracked(frames).mean(0), WIND, atol=0.2)


@pytest.mark.parametrize("strength", [0.3, 0.7, 3.0])
@pytest.mark.parametrize("wind", [WIND, 2.5 * WIND])
def test_land_under_the_cloud_does_not_hold_the_wind_back(strength, wind):
    frames = np.log(sequence(wind=wind, steps=(300.0,) * 11))
    frames["rain"] += strength * np.log(sequence(seed=1)["rain"].values[0])
    np.testing.assert_allclose(tracked(frames).mean(0), wind, atol=0.3)


def test_frames_that_are_coarsened_first_give_the_shift_to_a_tenth_of_a_pixel(monkeypatch):
    frames = sequence(size=192, steps=(300.0,) * 3)
    with_gaps(frames["rain"].values)
    monkeypatch.setattr("mizzle.models.advection.uniform_tracking._MOST_PIXELS", 100**2)
    np.testing.assert_allclose(tracked(frames), [WIND] * 2, atol=0.1 * 1000 / 300)


@pytest.mark.parametrize("seed", range(4))
def test_three_frames_of_creeping_cloud_are_not_taken_for_land(seed):
    frames = np.log(sequence(seed, wind=np.array([0.7, 1.7]), noise=0.01, steps=(300.0,) * 2))
    np.testing.assert_allclose(tracked(frames).mean(0), [0.7, 1.7], atol=0.15)


def test_a_frame_with_no_values_counts_as_absent():
    frames = sequence()
    frames["rain"][1::2] = np.nan
    np.testing.assert_array_equal(tracked(frames), tracked(frames.isel(time=slice(0, None, 2))))


def test_noise_in_a_long_sequence_does_not_pass_for_diffusion():
    frames = np.log(sequence(noise=0.6, size=64, steps=(300.0,) * 40))
    table = mz.summary(calibrated(frames), ["growth", "diffusivity"])
    assert (table["mean"].abs() < 2.2 * table["sd"]).all()


def test_cloud_that_grows_at_rest_is_no_running_total():
    frames = make_cloud_sequence(
        0, 0, variability=0, growth=2e-4, noise=0, size=48, frames=5, seed=0
    )
    np.testing.assert_allclose(tracked(frames), 0, atol=0.1)


def test_uneven_time_steps():
    steps = (120.0, 600.0, 300.0, 900.0)
    pixels = (tracked(sequence(steps=steps)) - WIND) * np.array(steps)[:, None] / 1000
    np.testing.assert_allclose(pixels, 0, atol=0.08)


def test_two_frames_give_a_wide_interval_and_no_growth():
    table = mz.summary(calibrated(sequence(steps=(300.0,))))
    assert table.index.tolist() == ["u", "v"]
    np.testing.assert_allclose(table["50%"], WIND, atol=0.3)
    assert (table["95%"] - table["5%"] > 3).all()


def test_motion_along_stripes_is_not_claimed():
    frames = sequence(wind=np.array([9.0, 0.0]), noise=0.0)
    frames["rain"] = frames["rain"].isel(y=0, drop=True).broadcast_like(frames["rain"])
    table = mz.summary(calibrated(frames))
    assert table.loc["u", "50%"] == pytest.approx(9, abs=0.1) and table.loc["v", "sd"] > 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.isel(time=[0]), "only one frame"),
        (lambda d: d.isel(time=0), "only one frame"),
        (lambda d: d * 0, "no cloud.*blank"),
        (lambda d: d * np.nan, "no cloud.*missing"),
        (
            lambda d: d.copy(data={"rain": np.random.default_rng(0).random((8, 96, 96))}),
            "no cloud.*only noise",
        ),
        (lambda d: d.cumulative("time").sum(), "running total"),
        (lambda d: d.assign(snow=d["rain"]), "Several variables hold images: rain, snow"),
        (lambda d: d.assign_coords(x=d["x"].values), "'x' has no units"),
        (lambda d: d.assign_coords(time=d["time"].values), "'time' holds neither dates"),
        (lambda d: d.assign_coords(x=d["x"].copy(data=d["x"].values ** 2)), "evenly spaced"),
        (lambda d: as_degrees(d).drop_isel(lon=range(40, 60)), "not evenly spaced along 'lon'"),
        (lambda d: d.isel(time=[0, 1, 1]), "repeated or missing times"),
        (lambda d: d.expand_dims(height=[1, 2]), "Select one level"),
        (lambda d: d.drop_vars(["x", "y"]), "Cannot tell where the pixels"),
    ],
)
def test_unusable_sequences_are_named(change, message):
    with pytest.raises(mz.DataError, match=message):
        cloud_advection(change(sequence()))


def test_the_likelihood_of_the_tracks_is_the_stated_mixture():
    rng = np.random.default_rng(0)
    times, series = np.array([0.0, 1.0, 2.5, 3.0]), rng.normal(size=(1, 4))
    errors = 0.1 * np.eye(4) + 0.02
    table = fluctuation.Fluctuations(*map(torch.tensor, (times, series, errors[None])), 0.7)
    lags, logs = np.abs(times[:, None] - times), np.linspace(-7, 7, 300)
    terms = [
        np.log(weight * share)
        + stats.multivariate_normal(
            np.full(4, 0.3), 0.49 * np.exp(3 * z) * rho**lags + errors
        ).logpdf(series[0])
        for rho, weight in fluctuation.PERSISTENCE.items()
        for z, share in zip(logs, special.softmax(-(logs**2) / 2), strict=True)
    ]
    assert float(fluctuation.Fluctuating([0.3], table).log_prob(series)) == pytest.approx(
        special.logsumexp(terms), abs=0.01
    )


def test_predicted_tracks_scatter_like_the_real_ones():
    model = cloud_advection(sequence(gusts=1.0, steps=(300.0,) * 11))
    fit = mz.predict(model, mz.infer(model, seed=0, progress=False), seed=0)
    predicted, seen = (fit[g]["tracked_wind"] for g in ("posterior_predictive", "observed_data"))
    for statistic, tolerance in (("mean", 0.3), ("std", 0.15)):
        of_predicted, of_seen = (getattr(x, statistic)("wind_time") for x in (predicted, seen))
        np.testing.assert_allclose(of_predicted.median(("chain", "draw")), of_seen, atol=tolerance)
    assert predicted.std("wind_time").quantile(0.95) < 2 * seen.std("wind_time").max()


@pytest.mark.parametrize(
    "options", [{"frames": 1}, {"persistence": 2}, {"size": 1.5}, {"interval": 0}, {"u": 1e7}]
)
def test_a_sequence_that_cannot_be_made_is_refused(options):
    with pytest.raises(mz.SettingsError):
        make_cloud_sequence(**{"u": 1.0, "v": 1.0, **options})


@pytest.mark.parametrize("method", ["hmc", "svi"])
def test_melbourne(shared_data, method):
    frames = mz.open_observations(shared_data / "radar_melbourne" / "*.nc")
    table = mz.summary(calibrated(frames, method)).loc[["u", "v"]]
    np.testing.assert_allclose(table["mean"], [9.9, 11.6], atol=1.5)
    assert ((table["sd"] > 0.1) & (table["sd"] < 1.5)).all()


@pytest.mark.slow
@pytest.mark.parametrize("persistence", [0.0, 0.7])
def test_ninety_percent_intervals_are_honest(persistence):
    quantiles = []
    # With 100 sequences the width ratio has a sampling error of 0.13, and the count one of 3.
    for seed in range(250):
        frames = sequence(seed, gusts=0.6, persistence=persistence, noise=0.3, steps=(300.0,) * 11)
        quantiles.append(
            mz.summary(calibrated(frames, "auto", seed), ["u", "v"])[["5%", "mean", "95%"]].values
        )
    low, centre, high = np.moveaxis(np.array(quantiles) - WIND[:, None], -1, 0)
    held = 100 * ((low < 0) & (high > 0)).mean(0)
    widths = (high - low).mean(0) / (2 * 1.645 * np.sqrt((centre**2).mean(0)))
    print(f"persistence {persistence}: u, v held {held}%; width ratio {widths.round(2)}")
    assert (held >= 83).all()
    if not persistence:
        assert (held <= 96).all() and (widths <= 1.5).all()
