"""Prior and posterior prediction."""

import logging

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle.errors import ModelError, SettingsError, listing
from mizzle.execution.batching import Rows
from mizzle.execution.random import Key
from mizzle.execution.tensors import Placement, as_tensor
from mizzle.io.storage import provenance
from mizzle.io.units import convert
from mizzle.program.results import check_names, observed_data, require_fit, to_dataset
from mizzle.program.run import Context, Model, Run
from mizzle.program.tracing import Program

logger = logging.getLogger(__name__)


def predict(
    model: Model,
    fit: xr.DataTree | None = None,
    *,
    draws: int | None = None,
    seed: int | None = None,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float64",
    memory: int | None = None,
) -> xr.DataTree:
    """Draw what `model` predicts. Observed sites are drawn afresh.

    Without `fit`, the groups `prior` and `prior_predictive` hold `draws` draws (1,000 by default)
    of the unobserved and the observed sites. With one, the result is `fit` plus the group
    `posterior_predictive`: each site that the posterior does not fix, for each of its draws or
    for at most `draws` of them. A point estimate is used `draws` times. `model` may differ from
    the fitted one, to predict at new inputs. `seed`, `device`, `dtype` and `memory` are as for
    `mz.infer`.
    """
    if isinstance(model, xr.DataTree):
        raise ModelError("The model comes first and the fit second: mz.predict(model, fit).")
    if fit is not None:
        require_fit(fit, "predict")
    if draws is not None and (not isinstance(draws, int | np.integer) or draws < 1):
        raise SettingsError(f"draws must be a positive whole number, not {draws!r}.")
    key, placement = Key.from_seed(seed), Placement.parse(dtype, device)
    program = Program.inspect(model, Context(placement), key, memory)
    check_names(program)
    if fit is None:
        return _from_prior(program, draws or 1000, key)

    posterior = fit["posterior"].to_dataset()
    if draws is not None and fit.attrs.get("point_estimate"):
        posterior = posterior.isel(draw=np.zeros(draws, int)).assign_coords(draw=np.arange(draws))
    elif draws is not None:
        posterior = posterior.isel(
            thinned(posterior.sizes["chain"], posterior.sizes["draw"], draws)
        )
    shape = (posterior.sizes["chain"], posterior.sizes["draw"])
    given = {
        name: _posterior_rows(program, posterior[name], ["chain", "draw"]).flatten(0, 1)
        for name in program.names("latent")
        if name in posterior
    }
    for name in program.names("param"):
        if "parameters" in fit.children and name in fit["parameters"]:
            value = _posterior_rows(program, fit["parameters"].dataset[name], [])
            given[name] = value.expand(shape[0] * shape[1], *value.shape)
    if not given:
        raise ModelError(
            f"None of the posterior's variables ({listing(posterior)}) is an unobserved site of "
            f"this model ({listing(program.names('latent'))})."
        )
    if fresh := [name for name in program.names("latent") if name not in given]:
        logger.warning(
            "The fit lacks these sites, so they follow their priors: %s.", listing(fresh)
        )
    names = [n for n in program.names("latent", "observed", "deterministic") if n not in given]
    values = _draw(program, names, given, shape[0] * shape[1], key)
    result = fit.copy()
    result["posterior_predictive"] = (
        to_dataset(program, values, shape)
        .assign_coords(chain=posterior["chain"], draw=posterior["draw"])
        .assign_attrs(seed=key.seed)
    )
    return result


def thinned(chains: int, length: int, most: int) -> dict[str, NDArray[np.intp]]:
    """The places along `chain` and `draw` of at most so many draws, evenly through each chain."""
    chains = min(chains, most)
    each = min(length, most // chains)
    return {"chain": np.arange(chains), "draw": np.arange(each) * length // each}


def reused(shape: tuple[int, int], most: int) -> tuple[dict[str, NDArray[np.intp]], list[int]]:
    """The labels of the draws that a fit predicts from, and their rows in its posterior.

    The labels are the posterior's own, since xarray pairs draws by them. A lone draw is repeated.
    """
    if shape == (1, 1):
        return thinned(1, most, most), [0] * most
    labels = thinned(*shape, most)
    return labels, (shape[1] * labels["chain"][:, None] + labels["draw"]).ravel().tolist()


def _from_prior(program: Program, draws: int, key: Key) -> xr.DataTree:
    values = _draw(program, program.names("latent", "observed", "deterministic"), {}, draws, key)
    observed = program.names("observed")
    unobserved = {name: value for name, value in values.items() if name not in observed}
    groups = {
        "/": xr.Dataset(attrs={"seed": key.seed, **provenance()}),
        "prior": to_dataset(program, unobserved, (1, draws)),
    }
    if observed:
        groups["prior_predictive"] = to_dataset(
            program, {n: values[n] for n in observed}, (1, draws)
        )
        groups["observed_data"] = observed_data(program)
    return xr.DataTree.from_dict(groups)


def draw_sites(program: Program, names: list[str], given: Rows, count: int, key: Key) -> Rows:
    """The sites `names`, in the model's order, from runs that draw all but the `given` ones."""
    generator = key.child("predict").generator(program.context.placement.device)

    def run_row(row: Rows) -> Run:
        return program.run(
            values=row, generator=generator, redraw_observed=True, stop_after=names[-1]
        )

    return program.collect(names, run_row, given, count)


def _draw(program: Program, names: list[str], given: Rows, count: int, key: Key) -> Rows:
    for name in names:
        distribution = program.sites[name].distribution
        if distribution is not None and not distribution.proper:
            raise ModelError(f"Site {name!r} has a flat prior, which cannot be drawn from.")
    program.warn_if_slow()
    values = draw_sites(program, names, given, count, key)
    for name, value in values.items():
        # An entry that is NaN in every draw is a gap in the inputs, not a failed run.
        bad = ~value.reshape(count, -1).isfinite()
        failed = int((bad if bad.all() else bad[:, ~bad.all(0)]).any(1).sum())
        if failed and name not in program.optional:
            logger.warning("%r is not finite in %d of %d predicted draws.", name, failed, count)
    return values


def _posterior_rows(program: Program, array: xr.DataArray, leading: list[str]) -> Tensor:
    """A fitted variable in the order, labels and units of this model's site."""
    site, owner = program.sites[str(array.name)], f"The fit's {array.name!r}"
    dims = [str(dim) for dim in array.dims if dim not in leading]
    if site.dims is not None and set(site.dims) == set(dims):
        values = program.context.axes.align(array, site.dims, owner, leading=leading)
    else:
        values = array.transpose(*leading, *dims).to_numpy()
    if site.units and "units" in array.attrs:
        values = convert(values, array.attrs["units"], site.units, owner)
    return as_tensor(values, program.context.placement)
