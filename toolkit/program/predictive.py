"""The few prior draws and predictions that a fit keeps, so that its report can show them.

They cost a small share of the fit, and a costly model is never run for them.
"""

import itertools
import logging

import torch
import xarray as xr

from mizzle.execution.batching import Rows
from mizzle.execution.random import Key
from mizzle.program.density import Density
from mizzle.program.layout import repeated
from mizzle.program.prediction import draw_sites, reused
from mizzle.program.results import to_dataset
from mizzle.program.tracing import Program

_PRIOR_DRAWS, _PREDICTIONS, _FEWEST = 1000, 256, 20
# For each group.
_MOST_VALUES = 2**20
_EVALUATIONS_A_DRAW = 20
# A site with more entries than this is left out of the prior.
_LARGEST_SITE = 4096

logger = logging.getLogger(__name__)


def predictive_groups(
    program: Program,
    density: Density,
    posterior: Rows,
    shape: tuple[int, int],
    params: Rows,
    key: Key,
) -> dict[str, xr.Dataset]:
    """`prior` and `posterior_predictive`, where they can be had. `params` is one row of values."""
    latent = {name: posterior[name] for name in program.names("latent")}
    affordable = int(density.tally[0]) // _EVALUATIONS_A_DRAW
    affordable = _PRIOR_DRAWS if density.executor.cheap else affordable
    groups: dict[str, xr.Dataset] = {}
    try:
        if program.context.costly:
            proper = itertools.takewhile(lambda n: not _is_flat(program, n), density.first_draws)
            groups["prior"] = _one_chain(program, {n: density.first_draws[n] for n in proper})
        else:
            prior = _prior(program, latent, params, affordable, key.child("prior"))
            groups["prior"] = _one_chain(program, prior)
            predictions = _predictions(program, latent, shape, params, affordable, key)
            groups["posterior_predictive"] = predictions
    except Exception as error:
        # A prior draw can reach values that no posterior draw does. That must not lose the fit.
        logger.info("The fit keeps no predictions: %s", error)
    return {name: group for name, group in groups.items() if group}


def _one_chain(program: Program, rows: Rows) -> xr.Dataset:
    return to_dataset(program, rows, (1, max(map(len, rows.values()), default=0)))


def _is_flat(program: Program, name: str) -> bool:
    distribution = program.sites[name].distribution
    return distribution is not None and not distribution.proper


def _count(program: Program, names: list[str], most: int) -> int:
    entries = sum(program.sites[name].value.numel() for name in names)
    count = min(most, _MOST_VALUES // max(entries, 1))
    return count if names and count >= _FEWEST else 0


def _prior(program: Program, latent: Rows, params: Rows, affordable: int, key: Key) -> Rows:
    names = [
        name
        for name, site in program.sites.items()
        if site.value.numel() <= {"latent": _LARGEST_SITE, "deterministic": 1}.get(site.kind, -1)
        and not _is_flat(program, name)
    ]
    if not (count := _count(program, names, min(_PRIOR_DRAWS, affordable))):
        return {}
    flat = {name: values[:1] for name, values in latent.items() if _is_flat(program, name)}
    rows = draw_sites(program, names, repeated({**flat, **params}, count), count, key)
    if not flat:
        return rows
    # Whatever changes with a flat site has no prior either.
    moved = {name: 1.01 * value + 0.01 for name, value in flat.items()}
    others = draw_sites(program, names, repeated({**moved, **params}, count), count, key)
    return {n: v for n, v in rows.items() if torch.equal(v.nan_to_num(), others[n].nan_to_num())}


def _predictions(
    program: Program, latent: Rows, shape: tuple[int, int], params: Rows, affordable: int, key: Key
) -> xr.Dataset:
    observed = program.context.observed
    names = [name for name in program.names("observed") if not observed[name].computed]
    if not (count := _count(program, names, min(_PREDICTIONS, affordable))):
        return xr.Dataset()
    labels, rows = reused(shape, count)
    given = {name: values[rows] for name, values in latent.items()} | repeated(params, len(rows))
    values = draw_sites(program, names, given, len(rows), key)
    return to_dataset(program, values, tuple(map(len, labels.values()))).assign_coords(labels)
