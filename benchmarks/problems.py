"""The benchmark problems, written for mizzle as a user would write them.

Eight come from posteriordb, with reference posteriors. Two are physics problems on made data.
"""

import numpy as np
import torch
from reference import rk4

import mizzle as mz
from mizzle import dist


def eight_schools(data):
    mu = mz.sample("mu", dist.Normal(0, 5))
    tau = mz.sample("tau", dist.HalfCauchy(5))
    eta = mz.sample("eta", dist.Normal(0, 1), dims={"school": data["J"]})
    theta = mz.deterministic("theta", mu + tau * eta)
    mz.sample("y", dist.Normal(theta, data["sigma"]), obs=data["y"])


def arma11(data):
    y = mz.data(data["y"])
    mu = mz.sample("mu", dist.Normal(0, 10))
    phi = mz.sample("phi", dist.Normal(0, 2))
    theta = mz.sample("theta", dist.Normal(0, 2))
    sigma = mz.sample("sigma", dist.HalfCauchy(2.5))
    surprises = (y[1:] - mu - phi * y[:-1]).unbind()
    errors = [y[0] - mu * (1 + phi)]
    for surprise in surprises:
        errors.append(surprise - theta * errors[-1])
    mz.factor("errors", dist.Normal(0, sigma).log_prob(torch.stack(errors)))


def _squared_exponential(data):
    x = mz.data(data["x"])
    rho = mz.sample("rho", dist.Gamma(25, 4))
    alpha = mz.sample("alpha", dist.HalfNormal(2))
    return alpha**2 * torch.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))


def gp_regression(data):
    covariance = _squared_exponential(data)
    sigma = mz.sample("sigma", dist.HalfNormal(1))
    covariance = covariance + sigma * torch.eye(data["N"])
    mz.sample("y", dist.MultivariateNormal(torch.zeros(data["N"]), covariance), obs=data["y"])


def gp_poisson(data):
    covariance = _squared_exponential(data) + 1e-10 * torch.eye(data["N"])
    white = mz.sample("w", dist.Normal(0, 1), dims={"point": data["N"]})
    f = mz.deterministic("f", torch.linalg.cholesky(covariance) @ white)
    mz.sample("k", dist.Poisson(f.exp()), obs=data["k"])


def lotka_volterra(data):
    theta = mz.sample(
        "theta", dist.TruncatedNormal([1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05], low=0)
    )
    start = mz.sample("z_init", dist.LogNormal(np.log(10), 1), dims={"species": 2})
    sigma = mz.sample("sigma", dist.LogNormal(-1, 1), dims={"species": 2})
    birth, predation, death, feeding = theta

    def tendency(state, _):
        prey, predators = state
        return torch.stack(
            [(birth - predation * predators) * prey, (feeding * prey - death) * predators]
        )

    states = rk4(tendency, start, 0.25, 4 * data["N"])[::4]
    counts = np.vstack([data["y_init"], data["y"]])
    mz.sample("y", dist.LogNormal(torch.stack(states).log(), sigma), obs=counts)


def kilpisjarvi(data):
    alpha = mz.sample("alpha", dist.Normal(data["pmualpha"], data["psalpha"]))
    beta = mz.sample("beta", dist.Normal(data["pmubeta"], data["psbeta"]))
    sigma = mz.sample("sigma", dist.Flat(low=0))
    mz.sample("y", dist.Normal(alpha + beta * mz.data(data["x"]), sigma), obs=data["y"])


def gauss_mix(data):
    mu = mz.sample("mu", dist.Ordered(dist.Normal(0, 2), 2))
    sigma = mz.sample("sigma", dist.HalfNormal(2), dims={"component": 2})
    theta = mz.sample("theta", dist.Beta(5, 5))
    weights = dist.Categorical(torch.stack([theta, 1 - theta]))
    mz.sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=data["y"])


def one_compartment(data):
    k_a, k_m, v_m, sigma = (
        mz.sample(name, dist.HalfCauchy(1)) for name in ("k_a", "K_m", "V_m", "sigma")
    )
    dose, clearance = data["D"] * k_a / data["V"], v_m / data["V"]

    def tendency(concentration, time):
        return dose * torch.exp(-k_a * time) - clearance * concentration / (k_m + concentration)

    states = rk4(tendency, torch.zeros_like(k_a), 0.25, 2 * data["N_t"])[2::2]
    mz.sample("C_hat", dist.LogNormal(torch.stack(states).log(), sigma), obs=data["C_hat"])


def energy_balance(data):
    names = ("feedback", "exchange", "efficacy", "upper", "deep", "forcing")
    feedback, exchange, efficacy, upper, deep, forcing = (
        mz.sample(name, dist.LogNormal(np.log(data["prior_median"][name]), 0.5)) for name in names
    )
    sigma = mz.sample("sigma", dist.HalfNormal(0.5))

    def tendency(state, _):
        surface, ocean = state
        uptake = exchange * (surface - ocean)
        return torch.stack(
            [(forcing - feedback * surface - efficacy * uptake) / upper, uptake / deep]
        )

    surface, ocean = torch.stack(rk4(tendency, forcing.new_zeros(2), 1.0, 150)[1:], 1)
    flux = forcing - feedback * surface - (efficacy - 1) * exchange * (surface - ocean)
    mz.sample("tas", dist.Normal(surface, sigma), obs=data["tas"])
    mz.sample("rndt", dist.Normal(flux, 3 * sigma), obs=data["rndt"])


def lorenz96(data):
    forcing = mz.sample("forcing", dist.Normal(8, 2))
    start = mz.sample("start", dist.Normal(data["background"], 1.0))

    def tendency(x, _):
        return (x.roll(-1) - x.roll(2)) * x.roll(1) - x + forcing

    states = rk4(tendency, start, 0.025, 20)[4::4]
    mz.sample("x", dist.Normal(torch.stack(states), 0.5), obs=data["x"])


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
