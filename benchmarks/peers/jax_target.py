"""A NumPyro model as functions of one unbounded vector."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import biject_to
from peers.numpyro_models import MODELS

numpyro.enable_validation(False)


def _is_latent(site):
    return site["type"] == "sample" and not site["is_observed"]


class Target:
    def __init__(self, name, data):
        self.model = partial(MODELS[name], data)
        self.shapes = {}
        # Jitted, so that Python runs through the model once for each, however often it is called.
        self.draw_prior = jax.jit(self._draw_prior)
        self.evaluate = jax.jit(self._evaluate)
        self.size = self.draw_prior.eval_shape(jax.ShapeDtypeStruct((2,), np.uint32)).size

    def log_density(self, position):
        log_prior, log_likelihood, _ = self.evaluate(position)
        return log_prior + log_likelihood

    def values(self, positions):
        """The latent and deterministic sites, for positions with axes chain and draw first."""
        return jax.vmap(jax.vmap(lambda position: self.evaluate(position)[2]))(positions)

    def _draw_prior(self, key):
        sites = handlers.trace(handlers.seed(self.model, key)).get_trace()
        free = {
            name: biject_to(site["fn"].support).inv(site["value"])
            for name, site in sites.items()
            if _is_latent(site)
        }
        self.shapes = {name: value.shape for name, value in free.items()}
        return jnp.concatenate([value.ravel() for value in free.values()])

    def _evaluate(self, position):
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes.values()])
        parts = dict(zip(self.shapes, jnp.split(position, ends[:-1]), strict=True))
        log_jacobians = []

        def constrain(site):
            if not _is_latent(site):
                return None
            free = parts[site["name"]].reshape(self.shapes[site["name"]])
            transform = biject_to(site["fn"].support)
            value = transform(free)
            log_jacobians.append(transform.log_abs_det_jacobian(free, value).sum())
            return value

        sites = handlers.trace(handlers.substitute(self.model, substitute_fn=constrain)).get_trace()
        log_prior, log_likelihood, values = sum(log_jacobians), 0.0, {}
        for name, site in sites.items():
            if site.get("is_observed"):
                log_likelihood += site["fn"].log_prob(site["value"]).sum()
                continue
            values[name] = site["value"]
            if _is_latent(site):
                log_prior += site["fn"].log_prob(site["value"]).sum()
        return log_prior, jnp.where(jnp.isnan(log_likelihood), -jnp.inf, log_likelihood), values
