"""Three near-Gaussian problems for Pyro, written by hand for a batch of particles."""

import pyro
import pyro.distributions as dist
import torch


def arma11(data):
    y = data["y"]
    mu = pyro.sample("mu", dist.Normal(0.0, 10.0))
    phi = pyro.sample("phi", dist.Normal(0.0, 2.0))
    theta = pyro.sample("theta", dist.Normal(0.0, 2.0))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    errors = [y[0] - mu * (1 + phi)]
    for surprise in (y[1:] - mu[..., None] - phi[..., None] * y[:-1]).unbind(-1):
        errors.append(surprise - theta * errors[-1])
    pyro.factor("errors", dist.Normal(0.0, sigma).log_prob(torch.stack(errors)).sum(0))


def gp_regression(data):
    x = data["x"]
    rho = pyro.sample("rho", dist.Gamma(25.0, 4.0))[..., None, None]
    alpha = pyro.sample("alpha", dist.HalfNormal(2.0))[..., None, None]
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))[..., None, None]
    covariance = alpha**2 * torch.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
    covariance = covariance + sigma * torch.eye(data["N"])
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(data["N"]), covariance), obs=data["y"])


def gauss_mix(data):
    ordered = dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,))
    mu = pyro.sample("mu", ordered)
    pyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum(-1))
    sigma = pyro.sample("sigma", dist.HalfNormal(torch.full((2,), 2.0)).to_event(1))
    theta = pyro.sample("theta", dist.Beta(5.0, 5.0))[..., None]
    low, high = (
        dist.Normal(mu[..., i, None], sigma[..., i, None]).log_prob(data["y"]) for i in range(2)
    )
    pyro.factor("y", torch.logaddexp(theta.log() + low, (-theta).log1p() + high).sum(-1))


MODELS = {
    "arma-arma11": arma11,
    "gp_pois_regr-gp_regr": gp_regression,
    "low_dim_gauss_mix": gauss_mix,
}
