"""The benchmark problems for NumPyro. Every peer that runs on JAX takes its density from here."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import deterministic, factor, sample


class OrderedPair(dist.Distribution):
    """Two centred normal draws, the smaller first."""

    support = dist.constraints.ordered_vector

    def __init__(self, scale):
        self.each = dist.Normal(0, scale)
        super().__init__(event_shape=(2,))

    def sample(self, key, sample_shape=()):
        return jnp.sort(self.each.sample(key, (*sample_shape, 2)))

    def log_prob(self, value):
        return self.each.log_prob(value).sum(-1) + np.log(2)


def rk4(tendency, start, dt, steps):
    """The states after each step. A state is an array or a tuple of them."""

    def step(state, time):
        def ahead(slope, span):
            return jax.tree.map(lambda x, k: x + span * k, state, slope)

        k1 = tendency(state, time)
        k2 = tendency(ahead(k1, dt / 2), time + dt / 2)
        k3 = tendency(ahead(k2, dt / 2), time + dt / 2)
        k4 = tendency(ahead(k3, dt), time + dt)
        state = ahead(jax.tree.map(lambda a, b, c, d: a + 2 * (b + c) + d, k1, k2, k3, k4), dt / 6)
        return state, state

    return jax.lax.scan(step, start, dt * np.arange(steps))[1]


def eight_schools(data):
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfCauchy(5))
    eta = sample("eta", dist.Normal(np.zeros(data["J"]), 1))
    theta = deterministic("theta", mu + tau * eta)
    sample("y", dist.Normal(theta, data["sigma"]), obs=data["y"])


def arma11(data):
    y = data["y"]
    mu = sample("mu", dist.Normal(0, 10))
    phi = sample("phi", dist.Normal(0, 2))
    theta = sample("theta", dist.Normal(0, 2))
    sigma = sample("sigma", dist.HalfCauchy(2.5))

    def step(error, surprise):
        error = surprise - theta * error
        return error, error

    first = y[0] - mu * (1 + phi)
    _, rest = jax.lax.scan(step, first, y[1:] - mu - phi * y[:-1])
    sample("errors", dist.Normal(0, sigma), obs=jnp.append(first, rest))


def _squared_exponential(data):
    x = data["x"]
    rho = sample("rho", dist.Gamma(25, 4))
    alpha = sample("alpha", dist.HalfNormal(2))
    return alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))


def gp_regression(data):
    covariance = _squared_exponential(data)
    sigma = sample("sigma", dist.HalfNormal(1))
    covariance = covariance + sigma * np.eye(data["N"])
    sample("y", dist.MultivariateNormal(np.zeros(data["N"]), covariance), obs=data["y"])


def gp_poisson(data):
    covariance = _squared_exponential(data) + 1e-10 * np.eye(data["N"])
    white = sample("w", dist.Normal(np.zeros(data["N"]), 1))
    f = deterministic("f", jnp.linalg.cholesky(covariance) @ white)
    sample("k", dist.Poisson(jnp.exp(f)), obs=data["k"].astype(int))


def lotka_volterra(data):
    centre, spread = np.array([[1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05]])
    birth, predation, death, feeding = sample("theta", dist.TruncatedNormal(centre, spread, low=0))
    start = sample("z_init", dist.LogNormal(np.full(2, np.log(10)), 1))
    sigma = sample("sigma", dist.LogNormal(np.full(2, -1.0), 1))

    def tendency(state, _):
        prey, predators = state
        return (birth - predation * predators) * prey, (feeding * prey - death) * predators

    later = jnp.stack(rk4(tendency, tuple(start), 0.25, 4 * data["N"]), 1)[3::4]
    counts = np.vstack([data["y_init"], data["y"]])
    sample("y", dist.LogNormal(jnp.log(jnp.vstack([start, later])), sigma), obs=counts)


def kilpisjarvi(data):
    alpha = sample("alpha", dist.Normal(data["pmualpha"], data["psalpha"]))
    beta = sample("beta", dist.Normal(data["pmubeta"], data["psbeta"]))
    # The prior is flat. SMC needs one that it can draw from, which the factor then cancels.
    sigma = sample("sigma", dist.HalfCauchy(1))
    factor("flat", jnp.log1p(sigma**2))
    sample("y", dist.Normal(alpha + beta * data["x"], sigma), obs=data["y"])


def gauss_mix(data):
    mu = sample("mu", OrderedPair(2))
    sigma = sample("sigma", dist.HalfNormal(np.full(2, 2.0)))
    theta = sample("theta", dist.Beta(5, 5))
    low, high = (dist.Normal(mu[i], sigma[i]).log_prob(data["y"]) for i in range(2))
    factor("y", jnp.logaddexp(jnp.log(theta) + low, jnp.log1p(-theta) + high).sum())


def one_compartment(data):
    k_a, k_m, v_m, sigma = (
        sample(name, dist.HalfCauchy(1)) for name in ("k_a", "K_m", "V_m", "sigma")
    )
    dose, clearance = data["D"] * k_a / data["V"], v_m / data["V"]

    def tendency(concentration, time):
        return dose * jnp.exp(-k_a * time) - clearance * concentration / (k_m + concentration)

    states = rk4(tendency, 0.0, 0.25, 2 * data["N_t"])[1::2]
    sample("C_hat", dist.LogNormal(jnp.log(states), sigma), obs=data["C_hat"])


def energy_balance(data):
    feedback, exchange, efficacy, upper, deep, forcing = (
        sample(name, dist.LogNormal(np.log(data["prior_median"][name]), 0.5))
        for name in ("feedback", "exchange", "efficacy", "upper", "deep", "forcing")
    )
    sigma = sample("sigma", dist.HalfNormal(0.5))

    def tendency(state, _):
        surface, ocean = state
        uptake = exchange * (surface - ocean)
        return (forcing - feedback * surface - efficacy * uptake) / upper, uptake / deep

    surface, ocean = rk4(tendency, (0.0, 0.0), 1.0, 150)
    flux = forcing - feedback * surface - (efficacy - 1) * exchange * (surface - ocean)
    sample("tas", dist.Normal(surface, sigma), obs=data["tas"])
    sample("rndt", dist.Normal(flux, 3 * sigma), obs=data["rndt"])


def lorenz96(data):
    forcing = sample("forcing", dist.Normal(8, 2))
    start = sample("start", dist.Normal(data["background"], 1.0))

    def tendency(x, _):
        return (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + forcing

    sample("x", dist.Normal(rk4(tendency, start, 0.025, 20)[3::4], 0.5), obs=data["x"])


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
