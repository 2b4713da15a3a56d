"""The benchmark problems for PyMC, which nutpie compiles with numba."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt


def rk4(tendency, start, constants, dt, steps):
    """The states after each step. `tendency` takes the time, the state and the constants."""

    def step(time, *arguments):
        state, fixed = arguments[: len(start)], arguments[len(start) :]

        def ahead(slope, span):
            return [x + span * k for x, k in zip(state, slope, strict=True)]

        k1 = tendency(time, *state, *fixed)
        k2 = tendency(time + dt / 2, *ahead(k1, dt / 2), *fixed)
        k3 = tendency(time + dt / 2, *ahead(k2, dt / 2), *fixed)
        k4 = tendency(time + dt, *ahead(k3, dt), *fixed)
        return ahead(
            [a + 2 * (b + c) + d for a, b, c, d in zip(k1, k2, k3, k4, strict=True)], dt / 6
        )

    times = pt.as_tensor(dt * np.arange(steps))
    return pytensor.scan(step, times, start, constants, return_updates=False)


def eight_schools(data):
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    theta = pm.Deterministic("theta", mu + tau * pm.Normal("eta", 0, 1, shape=data["J"]))
    pm.Normal("y", theta, data["sigma"], observed=data["y"])


def arma11(data):
    y = data["y"]
    mu, phi = pm.Normal("mu", 0, 10), pm.Normal("phi", 0, 2)
    theta, sigma = pm.Normal("theta", 0, 2), pm.HalfCauchy("sigma", 2.5)
    first = y[0] - mu * (1 + phi)
    rest = pytensor.scan(
        lambda surprise, error, theta: surprise - theta * error,
        sequences=y[1:] - mu - phi * y[:-1],
        outputs_info=first,
        non_sequences=theta,
        return_updates=False,
    )
    pm.Potential("errors", pm.logp(pm.Normal.dist(0, sigma), pt.join(0, first[None], rest)))


def _squared_exponential(data):
    x = data["x"]
    rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
    return alpha**2 * pt.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))


def gp_regression(data):
    covariance = _squared_exponential(data) + pm.HalfNormal("sigma", 1) * np.eye(data["N"])
    pm.MvNormal("y", np.zeros(data["N"]), covariance, observed=data["y"])


def gp_poisson(data):
    root = pt.linalg.cholesky(_squared_exponential(data) + 1e-10 * np.eye(data["N"]))
    f = pm.Deterministic("f", root @ pm.Normal("w", 0, 1, shape=data["N"]))
    pm.Poisson("k", pt.exp(f), observed=data["k"].astype(int))


def lotka_volterra(data):
    theta = pm.TruncatedNormal("theta", [1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05], lower=0)
    start = pm.LogNormal("z_init", np.log(10), 1, shape=2)
    sigma = pm.LogNormal("sigma", -1, 1, shape=2)

    def tendency(_, prey, predators, birth, predation, death, feeding):
        return (birth - predation * predators) * prey, (feeding * prey - death) * predators

    later = pt.stack(rk4(tendency, list(start), list(theta), 0.25, 4 * data["N"]), 1)[3::4]
    counts = np.vstack([data["y_init"], data["y"]])
    pm.LogNormal("y", pt.log(pt.join(0, start[None], later)), sigma, observed=counts)


def kilpisjarvi(data):
    alpha = pm.Normal("alpha", data["pmualpha"], data["psalpha"])
    beta = pm.Normal("beta", data["pmubeta"], data["psbeta"])
    pm.Normal("y", alpha + beta * data["x"], pm.HalfFlat("sigma"), observed=data["y"])


def gauss_mix(data):
    mu = pm.Normal("mu", 0, 2, shape=2, transform=pm.distributions.transforms.ordered)
    sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
    low, high = (pm.logp(pm.Normal.dist(mu[i], sigma[i]), data["y"]) for i in range(2))
    pm.Potential("y", pt.logaddexp(pt.log(theta) + low, pt.log1p(-theta) + high))


def one_compartment(data):
    k_a, k_m, v_m, sigma = (pm.HalfCauchy(name, 1) for name in ("k_a", "K_m", "V_m", "sigma"))
    dose, clearance = data["D"] * k_a / data["V"], v_m / data["V"]

    def tendency(time, concentration, dose, clearance, k_a, k_m):
        return [dose * pt.exp(-k_a * time) - clearance * concentration / (k_m + concentration)]

    states = rk4(tendency, [pt.zeros(())], [dose, clearance, k_a, k_m], 0.25, 2 * data["N_t"])[1::2]
    pm.LogNormal("C_hat", pt.log(states), sigma, observed=data["C_hat"])


def energy_balance(data):
    constants = [
        pm.LogNormal(name, np.log(data["prior_median"][name]), 0.5)
        for name in ("feedback", "exchange", "efficacy", "upper", "deep", "forcing")
    ]
    feedback, exchange, efficacy, _, _, forcing = constants
    sigma = pm.HalfNormal("sigma", 0.5)

    def tendency(_, surface, ocean, feedback, exchange, efficacy, upper, deep, forcing):
        uptake = exchange * (surface - ocean)
        return (forcing - feedback * surface - efficacy * uptake) / upper, uptake / deep

    surface, ocean = rk4(tendency, [pt.zeros(()), pt.zeros(())], constants, 1.0, 150)
    flux = forcing - feedback * surface - (efficacy - 1) * exchange * (surface - ocean)
    pm.Normal("tas", surface, sigma, observed=data["tas"])
    pm.Normal("rndt", flux, 3 * sigma, observed=data["rndt"])


def lorenz96(data):
    forcing, start = pm.Normal("forcing", 8, 2), pm.Normal("start", data["background"], 1.0)

    def tendency(_, x, forcing):
        ring = pt.join(0, x[-2:], x, x[:1])
        return [(ring[3:] - ring[:-3]) * ring[1:-2] - x + forcing]

    pm.Normal("x", rk4(tendency, [start], [forcing], 0.025, 20)[3::4], 0.5, observed=data["x"])


MODELS = {
    "arma-arma11": arma11,
    "eight_schools_noncentered": eight_schools,
    "gp_pois_regr-gp_pois_regr": gp_poisson,
    "gp_pois_regr-gp_regr": gp_regression,
    "hudson_lynx_hare-lotka_volterra": lotka_volterra,
    "kilpisjarvi_mod-kilpisjarvi": kilpisjarvi,
    "low_dim_gauss_mix": gauss_mix,
    "one_comp_mm_elim_abs": one_compartment,
    "energy_balance": energy_balance,
    "lorenz96": lorenz96,
}
