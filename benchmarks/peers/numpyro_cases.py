"""The models of benchmarks/cases/user_code.py, for the samplers that run on JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from numpyro.infer import Predictive
from peers import blackjax_chees, blackjax_smc, jax_start, numpyro_nuts
from peers.jax_target import Target
from peers.numpyro_models import MODELS

SAMPLERS = {
    "blackjax_chees": blackjax_chees,
    "blackjax_smc": blackjax_smc,
    "numpyro_nuts": numpyro_nuts,
}


def canopy(data):
    efficiency = sample("efficiency", dist.LogNormal(np.log(0.04), 0.5))
    capacity = sample("capacity", dist.LogNormal(np.log(22), 0.4))
    respiration = sample("respiration", dist.Normal(3, 1.5))
    gain = efficiency * data["light"]
    flux = respiration - gain * capacity / (gain + capacity)
    sample("flux", dist.Normal(flux, data["error"]), obs=data["flux"])


def storms(data):
    level = sample("level", dist.Normal(1, 1))
    spread = sample("spread", dist.LogNormal(-1, 0.5))
    log_rate = sample("log_rate", dist.Normal(level, spread).expand(data["years"].shape))
    sample("storms", dist.Poisson(data["years"] * jnp.exp(log_rate)), obs=data["storms"])


MODELS.update(canopy=canopy, storms=storms)


def sampling(sampler, name, data, batches):
    draw = SAMPLERS[sampler].prepare(name, data)
    # The first call still loads the compiled code.
    draw(1, 1)
    return lambda: draw(0, batches)


def approximating(name, data):
    """4,000 draws from a Laplace approximation."""
    target = Target(name, data)
    laplace, values = jax_start.prepare(name, target), jax.jit(target.values)

    def draw():
        mode, root = laplace(0)
        normals = np.random.default_rng(0).normal(size=(1, 4000, target.size))
        return jax.device_get(values(mode + normals @ root.T))

    draw()
    return draw


def predicting(name, data, draws):
    @jax.jit
    def predict(draws):
        return Predictive(MODELS[name], draws, parallel=True)(jax.random.key(0), data)

    compiled = predict.lower(draws).compile()
    return lambda: jax.device_get(compiled(draws))
