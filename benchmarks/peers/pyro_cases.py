"""The canopy model of benchmarks/cases/user_code.py, for Pyro's SVI."""

import math
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from peers import pyro_svi


def canopy(light, flux, error):
    efficiency = pyro.sample("efficiency", dist.LogNormal(math.log(0.04), 0.5))[..., None]
    capacity = pyro.sample("capacity", dist.LogNormal(math.log(22), 0.4))[..., None]
    respiration = pyro.sample("respiration", dist.Normal(3.0, 1.5))[..., None]
    gain = efficiency * light
    expected = respiration - gain * capacity / (gain + capacity)
    pyro.factor("flux", dist.Normal(expected, error).log_prob(flux).sum(-1))


def fitting(data):
    """The seconds and draws at each snapshot of fits of several lengths."""
    torch.set_default_dtype(torch.float64)
    pyro.enable_validation(False)
    pyro.set_rng_seed(0)
    pyro_svi.SETTINGS["canopy"] = (32, 0.2, 0.001)
    model = partial(canopy, **{name: torch.as_tensor(value) for name, value in data.items()})
    list(pyro_svi.fit("canopy", model, 10))
    return lambda: [
        (seconds, {name: values.numpy() for name, values in draws.items()})
        for steps in (100, 200, 400)
        for seconds, draws in pyro_svi.fit("canopy", model, steps)
    ]
