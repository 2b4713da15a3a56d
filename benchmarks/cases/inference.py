"""Inference."""

import itertools
from functools import partial

import harness
import numpy as np
import xarray as xr
from launcher import JAX_SETTINGS
from scipy import optimize, stats
from scoring import ess

import mizzle as mz
from cases import LIMIT, USER_CODE, Job, case, command, near, recovers, seed_from, user_code

ESS = 1000
ERROR = 2.5


def canopy_data(size, rng, error=ERROR):
    """The observations, and each unknown's posterior mean and deviation by quadrature."""
    centre, spread = np.array([np.log(0.04), np.log(22), 3]), np.array([0.5, 0.4, 1.5])
    light = 1900 * rng.random(size) ** 2

    def unknowns(z):
        free = centre + spread * z
        return np.exp(free[0]), np.exp(free[1]), free[2]

    def expected(z):
        efficiency, capacity, respiration = unknowns(z)
        return respiration - 1 / (1 / (efficiency * light) + 1 / capacity)

    def residuals(z):
        return np.append((expected(z) - flux) / error, z)

    flux = rng.normal(expected(rng.uniform(-1, 1, 3)), error)
    peak = optimize.least_squares(residuals, np.zeros(3))
    root = np.linalg.cholesky(np.linalg.inv(peak.jac.T @ peak.jac))
    axis, weight = np.polynomial.hermite_e.hermegauss(7)
    nodes = np.array([*itertools.product(axis, repeat=3)])
    points = peak.x + nodes @ root.T
    misfits = np.array([np.sum(residuals(z) ** 2) / 2 - peak.cost for z in points])
    weights = np.prod([*itertools.product(weight, repeat=3)], 1)
    weights *= np.exp((nodes**2).sum(1) / 2 - misfits)
    names, values = ("efficiency", "capacity", "respiration"), np.array([*map(unknowns, points)]).T
    data = xr.Dataset({"light": ("reading", light), "flux": ("reading", flux)})
    return data, {name: moments(own, weights) for name, own in zip(names, values, strict=True)}


def moments(values, weights):
    mean = np.average(values, weights=weights)
    return mean, np.sqrt(np.average((values - mean) ** 2, weights=weights))


def has_moments(draws, exact):
    for name, (mean, deviation) in exact.items():
        values = np.asarray(draws[name])
        # A point estimate has one draw, and need only lie in the bulk.
        near(values.mean(), mean, deviation * (0.2 if values.size > 1 else 1))
        if values.size > 1:
            near(values.std(), deviation, 0.15 * deviation)


def is_exact(exact):
    def check(fit):
        assert fit.attrs["converged"], fit.attrs["problems"]
        has_moments(fit["posterior"], exact)

    return check


def fitting(name, data, rng, check, method="auto", settings=None, **options):
    """The job of fitting a model of user_code.py."""
    model = partial(getattr(user_code, name), data, **options)
    how = {"method": method, "seed": seed_from(rng), **(settings or {})}
    named = {"name": f"{USER_CODE}:{name}", "options": options}
    return Job(
        lambda: mz.infer(model, progress=False, **how),
        check,
        command("calibrate", data, model=named, inference=how),
    )


def arrays(data, **more):
    return {name: array.to_numpy() for name, array in data.items()} | more


def on_jax(job, **inputs):
    """A job's result and cost, and that of compiling it, on one core."""
    settings = JAX_SETTINGS | {"JAX_NUM_CPU_DEVICES": "1"}
    settings["XLA_FLAGS"] += " " + harness.ONE_THREAD["XLA_FLAGS"]
    job = f"numpyro_cases:{job}"
    return harness.peer("general", job, limit=LIMIT, environment=settings, **inputs)


def sampler(module, name, data, exact):
    """It is charged its warm-up, and the share of a longer run that gives the ESS."""

    def measure(_):
        inputs = {"sampler": module, "name": name, "data": data, "batches": 16}
        (draws, notes), cost, compiling = on_jax("sampling", **inputs)
        has_moments(draws, exact)
        sampling = notes["sampling"] / cost.wall
        share = 1 - sampling + sampling * ESS / ess(draws, notes.get("particles"))
        return cost * share, cost * share + compiling

    return measure


def approximation(data, exact):
    def measure(_):
        draws, cost, compiling = on_jax("approximating", name="canopy", data=data)
        has_moments(draws, exact)
        return cost, cost + compiling

    return measure


def on_pyro(data, exact):
    """The shortest of its fits that passes the same check."""

    def measure(_):
        fits, cost, _ = harness.peer("general", "pyro_cases:fitting", limit=LIMIT, data=data)
        for seconds, draws in sorted(fits, key=lambda fit: fit[0]):
            try:
                has_moments(draws, exact)
            except AssertionError:
                continue
            return (cost * (seconds / cost.wall),)
        raise AssertionError("none of Pyro's fits is accurate")

    return measure


READINGS = "3 unknowns, {} readings"


@case("auto", 173, READINGS, method="auto")
@case("smc", 173, READINGS, method="smc")
@case("hmc", 173, READINGS, method="hmc")
@case("nuts", 173, READINGS, method="nuts")
@case("mh", 173, READINGS, method="mh")
@case("svi", 173, READINGS, method="svi")
@case("laplace", 173, READINGS, method="laplace")
@case("map", 173, READINGS, method="map")
@case("eks", 173, READINGS, method="eks")
@case("eki", 173, READINGS, method="eki")
@case("enumerate", 37, READINGS, method="enumerate")
@case("importance", 173, "3 unknowns, {} weak readings", method="importance")
@case("rejection", 37, "3 unknowns, {} weak readings", method="rejection")
def light_response(size, rng, method):
    error = ERROR * size**0.5 if method in ("importance", "rejection") else ERROR
    data, exact = canopy_data(size, rng, error)
    job = fitting("canopy", data, rng, is_exact(exact), method, error=error)
    plain = arrays(data, error=error)
    job.peers = {
        "smc": {"BlackJAX SMC": sampler("blackjax_smc", "canopy", plain, exact)},
        "hmc": {"BlackJAX ChEES": sampler("blackjax_chees", "canopy", plain, exact)},
        "nuts": {"NumPyro": sampler("numpyro_nuts", "canopy", plain, exact)},
        "svi": {"Pyro": on_pyro(plain, exact)},
        "laplace": {"NumPyro with SciPy": approximation(plain, exact)},
    }.get(method, {})
    return job


@case("svi, minibatches", 5003, READINGS)
def minibatches(size, rng):
    data, exact = canopy_data(size, rng)
    settings = {"minibatch": {"reading": 500}}
    return fitting("canopy", data, rng, is_exact(exact), "svi", settings, error=ERROR)


# HMC's steps shrink as the fourth root of the unknowns.
@case("auto, a hierarchy", 29, "{} stations", growth=18)
def hierarchy(size, rng):
    years = rng.integers(5, 40, size).astype(float)
    counts = rng.poisson(years * np.exp(rng.normal(1.2, 0.45, size))).astype(float)
    level, log_spread = (x.ravel() for x in np.mgrid[0.5:2:61j, -2:0.3:61j])
    rates = np.linspace(-2, 4, 301)[:, None]
    each = stats.poisson.pmf(counts, years * np.exp(rates)).T
    each = each @ stats.norm.pdf(rates, level, np.exp(log_spread))
    score = np.log(each).sum(0) - (level - 1) ** 2 / 2 - 2 * (log_spread + 1) ** 2
    weights = np.exp(score - score.max())
    exact = {"level": moments(level, weights), "spread": moments(np.exp(log_spread), weights)}
    data = xr.Dataset({"years": ("station", years), "storms": ("station", counts)})
    job = fitting("storms", data, rng, is_exact(exact))
    job.peers = {"NumPyro": sampler("numpyro_nuts", "storms", arrays(data), exact)}
    return job


@case("auto, discrete sites", 113, "{} days")
def mixture(size, rng):
    data = xr.Dataset({"anomaly": ("reading", rng.normal(3.1 * (rng.random(size) < 0.3)))})
    check = partial(recovers, truth={"share": 0.3, "rise": 3.1}, narrower_than=0.4)
    return fitting("regimes", data, rng, check)


# The covariance is factored once, and each draw needs one triangular solve.
@case("auto, a known covariance", 29, "{} readings", growth=100, memory=100)
def known_covariance(size, rng):
    covariance = 0.7 ** abs(np.subtract.outer(np.arange(size), np.arange(size)))
    bias = rng.multivariate_normal(np.full(size, 1.7), covariance)
    weights = np.linalg.solve(covariance, np.ones(size))
    precision = weights.sum() + 1 / 9
    exact = {"offset": (weights @ bias / precision, precision**-0.5)}
    data = xr.Dataset({"bias": ("row", bias), "covariance": (("row", "column"), covariance)})
    return fitting("shared_errors", data, rng, is_exact(exact))


@case("auto, correlated errors", 211, "{} uneven times")
def correlated(size, rng):
    hours, bias = rng.uniform(0.2, 2, size).cumsum(), [rng.normal()]
    for kept in np.exp(-np.diff(hours) / 3):
        bias.append(rng.normal(kept * bias[-1], np.sqrt(1 - kept**2)))
    data = xr.Dataset({"bias": ("hour", 1.7 + 0.8 * np.array(bias))}, {"hour": hours})
    check = partial(recovers, truth={"offset": 1.7, "scale": 0.8}, narrower_than=0.3)
    return fitting("drift", data, rng, check)
