"""Sequences here follow exact trajectories with SciPy, and share no code with the model."""

import functools

import numpy as np
import pytest
import torch
import xarray as xr
from scipy import integrate, ndimage
from typer.testing import CliRunner

import mizzle as mz
from mizzle.models import WindFieldAdvection, cloud_advection, nowcast, wind_field, wind_maps

SIZE = 80


def vortex(x, y):
    east, north = (x - 36) / 18, (y - 44) / 18
    speed = 18 * np.exp(-(east**2 + north**2) / 2)
    return np.stack([3 - north * speed, east * speed])


def waves(seed):
    rng = np.random.default_rng([seed, 1])
    k, phase, mean = rng.normal(size=(2, 2, 8)) / 20, rng.uniform(0, 7, (2, 8)), rng.normal(size=2)
    return lambda x, y: np.stack(
        [
            8 * mean[c]
            + 1.5 * np.cos(x[..., None] * k[c, 0] + y[..., None] * k[c, 1] + phase[c]).sum(-1)
            for c in (0, 1)
        ]
    )


def origins(wind, frames):
    """For each frame, the x and y at the start of the air in each of its pixels."""
    return integrate.solve_ivp(
        lambda _, p: -0.3 * wind(*p.reshape(2, -1)).ravel(),
        (0, frames),
        np.mgrid[:SIZE, :SIZE][::-1].ravel(),
        t_eval=np.arange(frames),
        rtol=1e-6,
    ).y.T.reshape(frames, 2, SIZE, SIZE)


def sequence(wind=vortex, seed=0, frames=7, noise=0.1, memory=1.0, dry=False):
    """Pixels of 1 km, every 300 s. `memory` is how much of the pattern outlasts an interval."""
    rng, k = np.random.default_rng(seed), 2 * np.pi * np.fft.fftfreq(192)

    def field(length):
        spectrum = (1 + length**2 * (k[:, None] ** 2 + k**2)) ** -1.5
        values = np.fft.ifft2(np.fft.fft2(rng.normal(size=(192, 192))) * spectrum).real
        return values / values.std()

    pattern, images = field(4), []
    for x, y in origins(wind, frames):
        seen = ndimage.map_coordinates(pattern, [y, x], mode="grid-wrap")
        images.append(np.exp(seen + noise * field(2)[:SIZE, :SIZE]))
        pattern = memory * pattern + np.sqrt(1 - memory**2) * field(4)
    return labelled(np.maximum(np.array(images) - 1.5, 0) if dry else images)


def labelled(rain):
    axes = {name: (name, np.arange(SIZE, dtype=float), {"units": "km"}) for name in "yx"}
    times = np.datetime64("2020-01-01", "ns") + np.arange(len(rain)) * np.timedelta64(300, "s")
    return xr.Dataset(
        {"rain": (("time", "y", "x"), rain, {"units": "mm"})}, {"time": times, **axes}
    )


def showers(wind, seed, frames=10, spacing=12.0):
    """Cells about `spacing` km apart, that grow and die in an hour as the wind carries them."""
    rng, count, images = np.random.default_rng(seed), round(4 * (200 / spacing) ** 2), []
    centres, peaks = rng.uniform(0, 200, (2, 1, count)), rng.uniform(-24, 24 + frames, count)
    radii, lives, heights = rng.lognormal(np.log([4, 6, 1]), [0.45, 0.3, 0.9], (count, 3)).T
    across, down = np.exp(-((np.arange(200)[:, None] - centres) ** 2) / (2 * radii**2))
    for time, (x, y) in enumerate(origins(wind, frames)):
        pattern = (down * heights * np.exp(-(((time - peaks) / lives) ** 2) / 2)) @ across.T
        rain = ndimage.map_coordinates(pattern, [y + 60, x + 60], mode="mirror")
        images.append(np.maximum(rain * rng.lognormal(0, 0.1, rain.shape) - 0.3, 0).round(1))
    return labelled(images)


def fitted(frames, build=wind_field, **options):
    return mz.infer(build(frames), seed=0, progress=False, **options)


@functools.cache
def twin():
    frames = sequence(frames=10)
    return frames, fitted(frames.isel(time=slice(7)))


def errors(fit, wind):
    """Of the posterior mean at each node, and whether the 90% interval holds the truth."""
    draws = fit["posterior"].dataset[["u", "v"]].to_array().stack(sample=("chain", "draw"))
    truth = wind(*np.meshgrid(draws["x"], draws["y"]))
    low, high = np.quantile(draws, [0.05, 0.95], -1)
    return draws.mean("sample").values - truth, (low < truth) & (truth < high)


def test_a_vortex_is_recovered_and_mapped():
    frames, fit = twin()
    error, held = errors(fit, vortex)
    assert np.sqrt(np.mean(error[:, 1:-1, 1:-1] ** 2)) < 0.3 and held.mean() > 0.85
    maps = wind_maps(fit, frames)
    truth = vortex(*np.meshgrid(frames["x"], frames["y"]))
    assert np.abs(maps["v"] - truth[1]).median() < maps["v_sd"].median() < 0.5
    assert fit["posterior"]["u"].attrs["units"] == "m s-1"


def test_a_twin_experiment_recovers_growth_and_diffusivity(device):
    truth = {"growth": -1e-4, "diffusivity": 300.0}
    dynamics = WindFieldAdvection(size=96, inflow=np.nan)
    run = mz.simulate(dynamics, np.arange(7) * 300.0, params=truth, seed=1)
    fit = fitted(run, device=device)
    table = mz.summary(fit, list(truth), interval=0.98)
    for (name, value), width in zip(truth.items(), (1e-4, 300), strict=True):
        assert table.loc[name, "1%"] < value < table.loc[name, "99%"] < value + width
    assert np.abs(wind_maps(fit, run)["u"] - run["u"][0]).median() < 0.2
    ahead = nowcast(fit, run.isel(time=slice(5)), 2, members=3, seed=0, device=device)["cloud"]
    assert xr.corr(ahead.mean("member"), run["cloud"]) > 0.97


def test_a_turned_grid_across_the_date_line_with_gaps_gives_east_and_north():
    frames, turn = sequence(frames=4), np.array([[0.8, -0.6], [0.6, 0.8]])
    frames["rain"].values[np.random.default_rng(0).random(frames["rain"].shape) < 0.1] = np.nan
    y, x = xr.broadcast(frames["y"].drop_attrs(), frames["x"].drop_attrs())
    east, north = (row[0] * x + row[1] * y for row in turn / 111.195)
    truth = np.einsum("ij,j...->i...", turn, vortex(x.values, y.values))
    frames = frames.assign_coords(lon=east % 360 - 180, lat=north).drop_vars(["x", "y"])
    frames = frames.isel(y=slice(None, None, -1)).transpose("x", "time", "y")
    fit = fitted(frames)
    maps = wind_maps(fit, frames)[["u", "v"]].to_array().transpose(..., "y", "x")[:, ::-1]
    assert np.median(np.abs(maps - truth)) < 0.7  # Of winds up to 14 m/s.
    ahead = nowcast(fit, frames.isel(time=slice(3)), 1, members=2, evolve=False)["rain"]
    xr.testing.assert_equal(ahead["lat"], frames["lat"])
    assert xr.corr(ahead.mean("member"), frames["rain"]) > 0.9


@pytest.mark.slow
def test_noise_beside_the_cloud_claims_no_wind():
    frames = sequence(lambda x, y: np.stack([0 * x, (x - 20) / 4]), noise=0.0)
    frames["rain"].values[..., 36:] = 1 + 0.2 * np.random.default_rng(0).normal(size=(7, 80, 44))
    spread = wind_maps(fitted(frames), frames)["v_sd"]
    assert spread.sel(x=75).mean() > 3 * spread.sel(x=15).mean()


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_frames_of_unrelated_showers_give_no_wind(seed):
    frames = labelled([showers(vortex, [seed, i], 1, 8.0)["rain"][0] for i in range(8)])
    with pytest.raises(mz.DataError, match="no cloud to follow"):
        wind_field(frames)


def test_unusable_frames_and_settings_are_refused():
    frames, fit = twin()
    noise = frames.copy(data={"rain": np.random.default_rng(0).random(frames["rain"].shape)})
    far = frames.assign_coords(x=frames["x"] + 500)
    for call, message in (
        (lambda: wind_field(noise), "no cloud to follow"),
        (lambda: wind_field(frames, nodes=100), "nodes must be a whole number from 4 to 24"),
        (lambda: nowcast(fit, far), "the wind is known only from 0 to 79"),
        (lambda: nowcast(fit, frames, 0), "steps must be"),
        (lambda: nowcast(fit, frames, 10**4, members=100), "the limit is 8 GiB"),
        (lambda: nowcast(frames, frames), "The fit has no winds"),
        (lambda: nowcast(fit, frames.where(frames["time"] < frames["time"][-1])), "last frame"),
    ):
        with pytest.raises(mz.MizzleError, match=message):
            call()


def test_a_nowcast_of_a_steady_flow_is_sharp_and_repeatable():
    frames, fit = twin()
    seen = frames.isel(time=slice(7))
    ahead = nowcast(fit, seen, 3, members=8, seed=0)["rain"]
    assert ahead.dims == ("member", "time", "y", "x") and ahead.attrs["units"] == "mm"
    np.testing.assert_array_equal(ahead["time"], frames["time"][7:])
    assert xr.corr(np.log(ahead.mean("member")), np.log(frames["rain"]), ("y", "x")).min() > 0.97
    assert (
        ahead[:, -1, :, 0].isnull().mean() > 0.5 and ahead.min() >= seen["rain"][-1].min() * 0.999
    )
    with torch.device("meta"):
        again = nowcast(fit, seen, 3, members=8, seed=0)["rain"]
        wind_field(seen.isel(time=slice(3)))
    xr.testing.assert_equal(again, ahead)


def test_the_ensemble_spreads_as_far_as_a_changing_pattern_strays():
    frames = sequence(seed=1, frames=10, memory=0.93)
    seen = frames.isel(time=slice(7))
    ahead = np.log(nowcast(twin()[1], seen, 3, members=19, seed=0)["rain"])
    truth = np.log(frames["rain"]).where(ahead.notnull().all("member"))
    inside = ((ahead.min("member") < truth) & (truth < ahead.max("member"))).where(truth.notnull())
    np.testing.assert_allclose(inside.mean(("y", "x")), 0.9, atol=0.07)


def test_the_command_line_calibrates_and_then_carries_the_last_frame(tmp_path, monkeypatch):
    from mizzle.cli.main import app

    monkeypatch.chdir(tmp_path)
    frames = twin()[0]
    frames.isel(time=slice(4)).to_netcdf("radar.nc")
    for command in (
        "calibrate wind_field --obs radar.nc --out wind.nc --seed 0",
        "simulate wind_field_advection --obs radar.nc --out next.nc --set model.paths.fit=wind.nc "
        "--set model.options.draws=3 --set model.options.inflow=nan",
        "simulate uniform_advection --obs radar.nc --out uniform.nc",
    ):
        CliRunner().invoke(app, command, catch_exceptions=False)
    carried = mz.load("next.nc")["cloud"].isel(time=2, drop=True)
    assert xr.corr(carried, frames["rain"][5], ("y", "x")).min() > 0.95 and len(carried) == 3
    np.testing.assert_array_equal(mz.load("uniform.nc")["cloud"][0], frames["rain"][3])


def test_the_hurricane_turns_anticlockwise(shared_data):
    frames = mz.open_observations(shared_data / "radar_stageiv" / "*.nc").isel(time=slice(10, 23))
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    ring = (
        fitted(frames)["posterior"]
        .dataset[["u", "v"]]
        .interp(
            lat=("angle", 34.18 + 0.9 * np.sin(angles)),
            lon=("angle", -77.55 + 1.09 * np.cos(angles)),
        )
    )
    speeds = (ring["v"] * np.cos(angles) - ring["u"] * np.sin(angles)).mean("angle")
    assert speeds.quantile(0.01) > 1 and speeds.quantile(0.99) < 15


@pytest.mark.slow
def test_on_unseen_melbourne_frames_the_nowcast_beats_simpler_ones(shared_data):
    frames = mz.open_observations(shared_data / "radar_melbourne" / "*.nc")
    seen, truth = frames.isel(time=slice(6)), frames["precipitation"]
    field, uniform = (
        nowcast(fitted(seen, build), seen, seed=0)["precipitation"].mean("member", skipna=False)
        for build in (wind_field, cloud_advection)
    )
    common = field.notnull() & uniform.notnull()
    scores = [
        ((x - truth) ** 2).where(common).mean()
        for x in (field, uniform, truth[5].drop_vars("time"))
    ]
    assert scores[0] < scores[1] < scores[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options", "least"),
    [
        (sequence, {"noise": 0.2}, 0.83),
        (sequence, {"noise": 0.6}, 0.83),
        (sequence, {"dry": True}, 0.83),
        (sequence, {"frames": 3}, 0.83),
        (showers, {"spacing": 12.0}, 0.83),
        # Among a few showers they are known to be narrow, and must not get narrower.
        (showers, {"spacing": 30.0}, 0.78),
    ],
)
@pytest.mark.filterwarnings("ignore::mizzle.errors.ConvergenceWarning")
def test_ninety_percent_intervals_are_honest(make, options, least):
    # The winds' posterior is Gaussian, so Laplace's method is exact for them.
    fits = {s: fitted(make(waves(s), s, **options), method="laplace") for s in range(200, 220)}
    results = [errors(fit, waves(seed)) for seed, fit in fits.items()]
    error, held = map(np.array, zip(*results, strict=True))
    print(f"{options}: error {np.sqrt(np.mean(error**2)):.2f} m/s, held {held.mean():.1%}")
    assert least < held.mean() < 0.99
