"""Models as a user would write them. Python and the run files both take them from here."""

import math

import torch

import mizzle as mz
from mizzle import dist


def canopy(observations, error):
    """A forest's flux of CO2, which saturates with light."""
    efficiency = mz.sample("efficiency", dist.LogNormal(math.log(0.04), 0.5))
    capacity = mz.sample("capacity", dist.LogNormal(math.log(22), 0.4))
    respiration = mz.sample("respiration", dist.Normal(3, 1.5))
    gain = efficiency * mz.data(observations["light"])
    flux = respiration - gain * capacity / (gain + capacity)
    mz.sample("flux", dist.Normal(flux, error), obs=observations["flux"], dims="reading")


def storms(observations):
    """Counts at stations, whose rates are drawn from one population."""
    level = mz.sample("level", dist.Normal(1, 1))
    spread = mz.sample("spread", dist.LogNormal(-1, 0.5))
    stations = {"station": observations.sizes["station"]}
    log_rate = mz.sample("log_rate", dist.Normal(level, spread), dims=stations)
    expected = mz.data(observations["years"]) * log_rate.exp()
    mz.sample("storms", dist.Poisson(expected), obs=observations["storms"], dims="station")


def regimes(observations):
    """Pressure anomalies on days that are each blocked or not."""
    share = mz.sample("share", dist.Beta(2, 2))
    rise = mz.sample("rise", dist.Normal(2.5, 1))
    days = {"reading": observations.sizes["reading"]}
    blocked = mz.sample("blocked", dist.Bernoulli(share), dims=days)
    mz.sample(
        "anomaly", dist.Normal(rise * blocked, 1), obs=observations["anomaly"], dims="reading"
    )


def drift(observations):
    """An instrument's offset, under errors that are correlated in time."""
    offset = mz.sample("offset", dist.Normal(0, 3))
    scale = mz.sample("scale", dist.LogNormal(0, 0.5))
    errors = dist.CorrelatedNormal(offset, scale, 3.0, observations["hour"])
    mz.sample("bias", errors, obs=observations["bias"], dims="hour")


def shared_errors(observations):
    offset = mz.sample("offset", dist.Normal(0, 3))
    mean = offset * torch.ones(observations.sizes["row"])
    errors = dist.MultivariateNormal(mean, observations["covariance"].to_numpy())
    mz.sample("bias", errors, obs=observations["bias"], dims="row")


def gauge():
    level = mz.sample("level", dist.Normal(0, 10))
    mz.sample("height", dist.Normal(level, 1), dims="reading")


class Recharge(mz.ODE):
    """El Nino as an oscillation of the sea's temperature and the thermocline's depth."""

    dt, time_units = 0.5, "1"
    variables = {
        "warmth": mz.Variable("temperature anomaly", "K", initial=1.5),
        "depth": mz.Variable("thermocline anomaly", "1"),
    }
    parameters = {
        "damping": mz.Parameter("damping", "1", 0.03, dist.LogNormal(-3.5, 0.5), (0, 1)),
        "frequency": mz.Parameter("frequency", "1", 0.13, dist.LogNormal(-2, 0.1), (0, 1)),
    }

    def tendency(self, state, params, time):
        warmth, depth, turning = state["warmth"], state["depth"], params["frequency"]
        warming = turning * depth - params["damping"] * torch.tanh(warmth) * warmth**2
        return {"warmth": warming, "depth": -turning * warmth}
