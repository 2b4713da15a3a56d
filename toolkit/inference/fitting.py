"""`mz.infer`: from a model to a labelled posterior."""

import json
import logging
import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle.errors import ConvergenceWarning, listing
from mizzle.execution.checkpoints import CheckpointLike, Companion, Journal, SpotCheck
from mizzle.execution.compiler import Compiler
from mizzle.execution.digest import digest
from mizzle.execution.progress import Progress
from mizzle.execution.random import Key
from mizzle.execution.tensors import Placement
from mizzle.execution.workers import Workers
from mizzle.inference.choice import parse_method, require_suitable
from mizzle.inference.engine import Method, Outcome
from mizzle.io.storage import provenance
from mizzle.program.density import Density
from mizzle.program.predictive import predictive_groups
from mizzle.program.results import check_names, observed_data, pointwise_log_likelihood, to_dataset
from mizzle.program.run import Context, Model
from mizzle.program.tracing import Program

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger(__name__)


def infer(
    model: Model,
    method: str | Method = "auto",
    *,
    seed: int | None = None,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float64",
    client: "Client | None" = None,
    checkpoint: CheckpointLike = None,
    memory: int | None = None,
    compile: bool | None = None,
    log_likelihood: bool = False,
    predictive: bool = True,
    progress: bool = True,
    **settings: Any,
) -> xr.DataTree:
    """The posterior of `model`'s unobserved sites, in ArviZ's layout.

    `method` is a name, such as "hmc", or a settings object, such as `mz.NUTS(chains=8)`. Other
    keyword arguments are `settings` of that method. A fit that should not be trusted gives a
    `ConvergenceWarning`, and keeps why in `fit.attrs["problems"]`.

    The same `seed` gives the same draws; without one, a random seed is used and recorded. The
    model runs on `device`, such as "cuda", in `dtype`, "float64" or "float32". A dask `client`
    runs the draws, and `checkpoint` names a file from which the same call resumes. `memory` is the
    budget, in bytes, for one block of draws. A long run compiles the model once that will pay;
    `compile` forces or forbids it. `progress` is shown on standard error.

    With `log_likelihood`, the group of that name scores each observation. With `predictive`, the
    groups `prior` and `posterior_predictive` keep a few draws for plots and the report, where they
    cost little. `mz.predict` makes them in full.
    """
    chosen, placement = parse_method(method, settings), Placement.parse(dtype, device)
    journal = Journal(checkpoint, seed)
    key, shown = journal.key, Progress(progress, journal)
    program = Program.inspect(model, Context(placement, workers=Workers(client)), key, memory)
    check_names(program)
    # Here too, since laying out the coordinates can cost a simulator runs.
    require_suitable(chosen, program)
    compiler = None if compile is False else Compiler(at_once=bool(compile))
    density = Density(program, key, compiler)
    program.warn_if_slow(density.executor)
    require_suitable(chosen, program, density.rounded)
    _remark_on(program, chosen)

    identify = partial(_identity, density, chosen, compile)
    check = (
        None
        if program.context.costly
        else SpotCheck(lambda: density.latest, partial(_terms, density))
    )
    with torch.no_grad(), placement.active():
        with journal.recording(identify, *_counts(density), check=check):
            outcome = chosen.run(density, key.child(chosen.name), shown)
        draw = {name: values[len(values) // 2] for name, values in outcome.values.items()}
        outcome.problems += [p for review in program.context.reviews.values() for p in review(draw)]
        if predictive:
            outcome.groups |= predictive_groups(
                program, density, outcome.values, outcome.shape, outcome.params, key
            )
    chosen = outcome.method or chosen
    evaluations, failures = density.tally.tolist()
    report = ", ".join(f"{name} {value:.6g}" for name, value in _rounded(outcome).items())
    shown.say(f"{chosen.name} finished: {report}.")
    if failures:
        shown.say(f"The model failed in {failures:,} of {evaluations:,} runs, which were rejected.")

    attrs = {
        "method": chosen.name,
        "point_estimate": int(chosen.point_estimate),
        "converged": int(not outcome.problems),
        "problems": "\n".join(outcome.problems),
        **outcome.diagnostics,
        "evaluations": evaluations,
        "failed_evaluations": failures,
        "compile_seconds": compiler.seconds if compiler else 0.0,
        "seed": key.seed,
        "settings": settings_as_json(chosen),
        "dtype": str(placement.dtype).removeprefix("torch."),
        "device": str(placement.device),
        **provenance(),
    }
    fit = _assemble(program, outcome, attrs)
    if log_likelihood:
        fit["log_likelihood"] = pointwise_log_likelihood(
            program, outcome.values, outcome.shape, outcome.params
        )
    warn_of_problems(fit)
    return fit


def settings_as_json(method: Method) -> str:
    return json.dumps(dict(method), default=lambda guide: getattr(guide, "__name__", "function"))


def _identity(density: Density, method: Method, compile: bool | None) -> dict[str, Any]:
    """The density at a few points stands for the model's code, priors and inputs."""
    program = density.program
    sites = [(name, tuple(site.value.shape)) for name, site in program.sites.items()]
    options = [
        method.name,
        settings_as_json(method),
        str(density.placement),
        program.memory,
        compile,
    ]
    return {
        "settings": digest(options),
        "data": digest(observed_data(program)),
        "sites": digest(sites),
        "priors, inputs or equations": _terms(density, density.draw_prior(4, Key(0))),
    }


def _terms(density: Density, points: Tensor) -> NDArray[Any]:
    return torch.stack(density.uncounted().log_terms(points)).cpu().numpy()


def _counts(density: Density) -> list[Companion]:
    calls = density.compiler.calls if density.compiler else {}
    return [
        Companion(density.tally.clone, density.tally.copy_),
        Companion(calls.copy, calls.update),
    ]


def warn_of_problems(fit: xr.DataTree) -> None:
    if fit.attrs.get("problems"):
        message = f"This fit should not be trusted.\n{fit.attrs['problems']}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)


def _remark_on(program: Program, method: Method) -> None:
    observed = program.context.observed
    empty = [n for n, data in observed.items() if not data.computed and data.value.isnan().all()]
    if empty:
        logger.warning("Every observation is missing at these sites: %s.", listing(empty))
    if not program.names("observed", "factor"):
        logger.warning("Nothing is observed, so the posterior is the prior. See mz.condition.")
    if program.names("param") and method.name not in ("auto", "svi"):
        logger.warning(
            "Only svi learns params. These keep their initial values: %s.",
            listing(program.names("param")),
        )


def _rounded(outcome: Outcome) -> dict[str, float]:
    return {
        name: round(value) if name.startswith("ess") else round(value, 3)
        for name, value in outcome.diagnostics.items()
    }


def _assemble(program: Program, outcome: Outcome, attrs: dict[str, Any]) -> xr.DataTree:
    posterior = to_dataset(program, outcome.values, outcome.shape)
    stats = {
        name: (("chain", "draw"), value.reshape(outcome.shape).cpu().numpy())
        for name, value in outcome.sample_stats.items()
    }
    groups = {
        "/": xr.Dataset(attrs=attrs),
        "posterior": posterior,
        "sample_stats": xr.Dataset(stats, {dim: posterior[dim] for dim in ("chain", "draw")}),
        "observed_data": observed_data(program),
        **outcome.groups,
    }
    return xr.DataTree.from_dict(groups)
