"""The models of benchmarks/cases/user_code.py, for the samplers that run on JAX."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample
from peers import blackjax_chees, blackjax_smc, numpyro_nuts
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
