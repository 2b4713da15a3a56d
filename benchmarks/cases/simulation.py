"""Simulation."""

import numpy as np
import xarray as xr
from scipy.integrate import solve_ivp

import mizzle as mz
from cases import USER_CODE, Job, apart, case, command, near, rms, seed_from, user_code


def simulating(name, options, every, count, rng, check, initial=None, params=None, **settings):
    """The job of running a shipped model, or one of user_code.py, for `count` intervals."""
    own = hasattr(user_code, name)
    build = getattr(user_code if own else mz.models, name)
    settings["seed"], times = seed_from(rng), every * np.arange(count + 1)
    images = {"observations": initial} if "Advection" in name else {}
    start = None if initial is None else initial.isel(time=-1, missing_dims="ignore")
    return Job(
        lambda: mz.simulate(build(**options, **images), times, start, params, **settings),
        check,
        command(
            "simulate",
            initial,
            model={"name": f"{USER_CODE}:{name}" if own else name, "options": options},
            parameters=params or {},
            simulation={"duration": every * count, "every": every, **settings},
        ),
    )


def follows(tendency, names, tolerance):
    """A check that SciPy, on equations written here, agrees over a run's last interval."""

    def check(run):
        run = run.isel(member=-1, missing_dims="ignore")
        before, after = (
            np.concatenate([run[name].isel(time=index).to_numpy().ravel() for name in names])
            for index in (-2, -1)
        )
        span = run["time"].to_numpy()[-2:]
        exact = solve_ivp(lambda _, x: tendency(x), span, before, rtol=1e-7, atol=1e-9).y[:, -1]
        near(rms(after - exact), 0, tolerance * rms(after - before))

    return check


def ring(x, forcing):
    return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + forcing


def on_dapper(model, names, start, dt, steps, every):
    """Its Runge-Kutta steps from the same start, which agree until chaos parts them."""

    def check(ours, theirs):
        parts = [ours[name].isel(time=1).values.reshape(*start.shape[:-1], -1) for name in names]
        near(np.concatenate(parts, -1), theirs[1], 1e-8)

    inputs = {"model": model, "start": start, "dt": dt, "steps": steps, "every": every}
    return {"DAPPER": apart("dapper", "dapper_cycles:running", check, **inputs)}


@case("Lorenz63", 530, "{} steps")
def lorenz63(size, rng):
    def tendency(state):
        x, y, z = state
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    start = rng.normal([-5, -6, 22])
    initial = xr.Dataset(dict(zip("xyz", start, strict=True)))
    check = follows(tendency, "xyz", 1e-3)
    job = simulating("Lorenz63", {"dt": 0.01}, 0.1, size // 10, rng, check, initial)
    job.peers = on_dapper("Lorenz63", "xyz", start, 0.01, size, 10)
    return job


@case("Lorenz96", 47, "23 members of {} sites, 500 steps")
def lorenz96(size, rng):
    start = rng.normal(2, 3, (23, size))
    initial = xr.Dataset({"x": (("member", "site"), start)}, {"site": np.arange(size)})
    check = follows(lambda x: ring(x, 8), "x", 0.02)
    job = simulating("Lorenz96", {"size": size, "dt": 0.05}, 0.25, 100, rng, check, initial)
    job.peers = on_dapper("Lorenz96", "x", start, 0.05, 500, 5)
    return job


@case("ClosedLorenz96", 59, "{} members of 13 sites, 500 steps")
def closed(size, rng):
    params = {"forcing": 14.0, "closure_0": 0.4, "closure_1": 0.7}
    check = follows(lambda x: ring(x, 13.6 - 0.7 * x), "x", 0.02)
    options = {"size": 13, "degree": 1, "dt": 0.02}
    return simulating("ClosedLorenz96", options, 0.1, 100, rng, check, None, params, members=size)


@case("TwoScaleLorenz96", 11, "{} members of 13 by 17, 500 steps")
def two_scales(size, rng):
    def tendency(state):
        x, y = state[:13], state[13:]
        fast = 100 * (np.roll(y, 1) - np.roll(y, -2)) * np.roll(y, -1) - 10 * y + x.repeat(17)
        return np.append(ring(x, 20 - y.reshape(13, 17).sum(1)), fast)

    options, check = {"size": 13, "fast_size": 17, "dt": 0.002}, follows(tendency, "xy", 0.02)
    x, y = rng.normal(3, 4, (size, 13)), rng.normal(0, 0.2, (size, 13, 17))
    initial = xr.Dataset({"x": (("member", "site"), x), "y": (("member", "site", "fast"), y)})
    job = simulating("TwoScaleLorenz96", options, 0.01, 100, rng, check, initial)
    job.peers = on_dapper((13, 17), "xy", np.hstack([x, y.reshape(size, -1)]), 0.002, 500, 5)
    return job


@case("your own ODE", 230, "{} steps")
def own(size, rng):
    def tendency(state):
        warmth, depth = state
        return 0.13 * depth - 0.03 * np.tanh(warmth) * warmth**2, -0.13 * warmth

    check = follows(tendency, ["warmth", "depth"], 1e-3)
    return simulating("Recharge", {}, 1.0, size // 2, rng, check)


@case("EnergyBalance", 173, "29 members, {} years")
def energy_balance(size, rng):
    def check(run):
        # The heat that came in is in the layers, and one ZJ is 0.0621 W year m-2 of the globe.
        mean = run.mean("member")
        near(0.0621 * mean["heat_content"][-1] / mean["rndt"].integrate("time"), 1, 0.08)
        near(mean["rndt"][-20:].mean(), 7.4 - 1.1 * mean["tas"][-20:].mean(), 0.15)
        assert run["tas"].isel(time=-1).std() > 0.01

    params = {"feedback": 1.1, "efficacy": 1.0}
    options = {"stochastic": True}
    return simulating("EnergyBalance", options, 1.0, size, rng, check, None, params, members=29)


def side(points, multiple=1):
    return multiple * round(points**0.5 / multiple)


@case("QuasiGeostrophic, ocean", 2304, "{} points, 300 steps", growth=13)
def ocean(size, rng):
    model = mz.models.QuasiGeostrophic(side(size, 6), setting="pyqg")
    initial = mz.simulate(model, [0], variables=["q"], seed=seed_from(rng)).isel(time=0, drop=True)

    def check(run):
        first, last = run["q"].to_numpy()
        assert 0.1 * rms(first) < rms(last - first) and 0.5 < rms(last) / rms(first) < 1.5

    def agrees(ours, theirs):
        near(rms(ours["q"][-1] - theirs[0, 0]), 0, 1e-2 * rms(theirs))

    options = {"size": side(size, 6), "setting": "pyqg", "dt": 1800.0}
    job = simulating("QuasiGeostrophic", options, 54e4, 1, rng, check, initial, variables=["q"])
    inputs = {"q": initial["q"].to_numpy()[None], "dt": 1800.0, "steps": [300]}
    job.peers = {"pyqg": apart("pyqg", "pyqg_runs:running", agrees, **inputs)}
    return job


@case("QuasiGeostrophic, cloud", 3, "{} members of 40 by 40, 96 steps")
def atmosphere(size, rng):
    # Waves of one length, alike in both layers, drift as Rossby found whatever their strength.
    options = {"size": 40, "length": 1.2e7, "cloud": True, "dt": 900.0}
    grid = mz.simulate(mz.models.QuasiGeostrophic(**options), [0], seed=0).isel(time=0, drop=True)
    phases, unit = xr.DataArray(rng.uniform(0, 6, size), dims="member"), 2 * np.pi / 1.2e7

    def waves(time):
        x, y = unit * (grid["x"] - (9 - 1.6e-11 / (5 * unit**2)) * time), unit * grid["y"]
        return 1e-5 * (np.sin(2 * x + y + phases) + np.cos(x - 2 * y)) + 0 * grid["layer"]

    def check(run):
        near(run["q"].isel(time=-1) - waves(86400), 0, 1e-8)

    initial = xr.Dataset({"q": waves(0).assign_attrs(units="s-1"), "cloud": grid["cloud"]})
    params = {"upper_wind": 9.0, "lower_wind": 9.0, "drag": 1e-12}
    return simulating("QuasiGeostrophic", options, 21600.0, 4, rng, check, initial, params)


# A Legendre transform costs the points to the power 1.5, in its tables too.
@case("BarotropicVorticity", 729, "{} harmonics, 96 steps", growth=32, memory=32)
def barotropic(size, rng):
    options, phase = {"truncation": side(size) - 1, "dt": 450.0}, rng.uniform(0, 6)
    grid = mz.simulate(mz.models.BarotropicVorticity(**options), [0], seed=0)
    lat, lon = np.radians(grid["lat"]), np.radians(grid["lon"])

    def wave(time):
        """A harmonic of degree 4, which drifts west at a tenth of the Earth's rate."""
        return 3e-5 * np.cos(lat) ** 3 * np.sin(lat) * np.cos(3 * (lon + 7.292e-6 * time) + phase)

    def check(run):
        near(run["vorticity"].isel(time=-1) - wave(43200), 0, 5e-8)

    initial = xr.Dataset({"vorticity": wave(0).assign_attrs(units="s-1")})
    return simulating("BarotropicVorticity", options, 10800.0, 4, rng, check, initial)


@case("CloudAdvection", 32761, "{} pixels, 9 steps", name="CloudAdvection")
@case("WindFieldAdvection", 32761, "{} pixels, 9 steps", name="WindFieldAdvection")
def advection(size, rng, name):
    axis = 1000.0 * (np.arange(side(size)) - side(size) / 2)
    y, x = (xr.DataArray(axis, {d: (d, axis, {"units": "m"})}, d) for d in "yx")
    place, phase, uniform = 1j * y + x, rng.uniform(0, 6), name == "CloudAdvection"
    turning, inside = 8 / axis[-1], (abs(place) < axis[-1] - 35e3).to_numpy()
    wind = 7.3 - 4.1j + 0 * place if uniform else 1j * turning * place

    def cloud(time):
        origin = place - wind * time if uniform else place * np.exp(-1j * turning * time)
        return 2 + np.sin(origin.real / 5300 + phase) * np.cos(origin.imag / 7100)

    def is_carried(last):
        near(np.asarray(last)[inside], cloud(2700).to_numpy()[inside], 0.02)

    fields = {"cloud": cloud(0).assign_attrs(units="1")}
    if not uniform:
        fields |= {"u": wind.real.assign_attrs(units="m s-1")}
        fields |= {"v": wind.imag.assign_attrs(units="m s-1")}
    initial = xr.Dataset(fields).expand_dims(time=[np.datetime64("2031-05-06", "ns")])
    params = {"u": 7.3, "v": -4.1} if uniform else {}
    options, kept = {"variable": "cloud"}, {"variables": ["cloud"]}
    job = simulating(
        name,
        options,
        300.0,
        9,
        rng,
        lambda run: is_carried(run["cloud"][-1]),
        initial,
        params,
        **kept,
    )
    inputs = {"cloud": cloud(0).to_numpy(), "shift": 0.3 * np.stack([wind.real, wind.imag])}
    inputs["steps"] = 9
    peer = apart("general", "pysteps_jobs:advecting", lambda _, run: is_carried(run[-1]), **inputs)
    job.peers = {"pysteps": peer}
    return job
