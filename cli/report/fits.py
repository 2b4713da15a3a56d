"""Reports on a fit, a sweep, and draws from a prior."""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mizzle import plots
from mizzle.cli.overview import overview
from mizzle.cli.report.contents import MOST_ROWS, Report, as_text, first_of
from mizzle.cli.report.predictions import add_predictions
from mizzle.inference.diagnostics import MAX_PARETO_K, MAX_R_HAT, MIN_ESS
from mizzle.plots import layout
from mizzle.plots.corner import MOST_SIDES
from mizzle.plots.posterior import kind_of, quantities

_ENOUGH = f"Over {MIN_ESS}, or the number asked for."
_CHECKS = {
    "r_hat": ("R-hat", f"Whether the chains agree. It must be under {MAX_R_HAT}."),
    "ess_bulk": ("Bulk ESS", f"What the draws are worth, as independent ones. {_ENOUGH}"),
    "ess_tail": ("Tail ESS", f"The same for the ends of intervals. Over {MIN_ESS}."),
    "ess": ("ESS", f"What the draws are worth, as independent ones. {_ENOUGH}"),
    "divergences": ("Divergences", "Paths that broke down, where the posterior bends sharply."),
    "pareto_k": ("Pareto k", f"How much the approximation misses. At most {MAX_PARETO_K}."),
    "misfit": ("Misfit", "The best fit's error, over the errors stated. About 1 or less."),
    "log_evidence": ("Log evidence", "For comparing models of the same observations."),
    "failed_evaluations": ("Failed runs", "Runs of the model that were rejected for failing."),
}
_JUDGED = ("R-hat", "Bulk ESS", "ESS", "Pareto k", "Misfit")
_APPROXIMATIONS = ("svi", "laplace", "eks")
_LIMITS = (
    "The checks judge the computation, and not the model. None can see a peak that the method "
    "never came near."
)
_NO_PRIOR = "The file holds no draws from the prior."
_POINT_ESTIMATE = "It is a point estimate, and says nothing of its own uncertainty."
# Past this share of failed runs, where the model fails may be what shapes the posterior.
_FAILED_SHARE = 0.05


def of_fit(fit: xr.DataTree) -> Report:
    method = fit.attrs.get("method", "an unknown method")
    if "converged" in fit.attrs:
        report = Report(f"A fit by {method}", "This fit passed its checks", _LIMITS)
    else:
        report = Report("A posterior", None, "The file does not say how its draws were checked.")
    if method in _APPROXIMATIONS:
        report.basis += " This method approximates, so confirm what matters with smc or hmc."
    failed, runs = (int(fit.attrs.get(f"{kind}evaluations", 0)) for kind in ("failed_", ""))
    if failed > _FAILED_SHARE * runs:
        report.cautions.append(
            f"The model failed in {failed:,} of {runs:,} runs. The posterior takes the parameters "
            "at which it fails to be impossible."
        )
    is_spread = not fit.attrs.get("point_estimate")
    if not is_spread:
        report.cautions.append(_POINT_ESTIMATE)
    observed = fit["observed_data"].data_vars.values() if "observed_data" in fit.children else ()
    if observed and not any(array.notnull().any() for array in observed):
        report.cautions.append("Every observation is missing, so none has shaped the posterior.")
    _checks(report, fit.attrs)
    _describe(report, "Posterior", fit["posterior"].to_dataset(), fit.attrs)
    if "probabilities" in fit.children:
        _probabilities(report, fit["probabilities"].to_dataset().load())
    if "parameters" in fit.children:
        learned = fit["parameters"].to_dataset().expand_dims(["chain", "draw"])
        _describe(report, "Learned params", learned, {"point_estimate": 1})

    if is_spread and fit["posterior"].data_vars:
        _draw_posterior(report, fit)
    if "optimisation" in fit.children and "loss" in fit["optimisation"]:
        report.picture("Loss", plots.loss(fit), "It should have levelled off.")
    add_predictions(report, fit)
    report.arrays("Arrays", fit["posterior"].to_dataset())
    return report


def of_sweep(result: xr.DataTree) -> Report:
    items = result["sweep"].to_dataset().drop_vars("seed", errors="ignore")
    swept, status = result.attrs.get("swept"), items["status"].to_numpy().ravel()
    is_fit = "posterior" in result.children
    passed = "Every item with data " + ("passed its checks" if is_fit else "ran to its end")
    basis = _LIMITS if is_fit else "What the items returned was not checked."
    report = Report(f"A sweep of {status.size:,} items over {swept}", passed, basis)
    report.table("Outcomes", pd.Series(status, name="status").value_counts().to_frame("items"))

    rank = np.select([status == "done", status == "no data"], [1, 2], 0)
    places = np.unravel_index(np.argsort(rank, kind="stable")[:MOST_ROWS], items["status"].shape)
    dims = list(map(str, items["status"].dims))
    picks = {dim: xr.Variable("_item", place) for dim, place in zip(dims, places, strict=True)}
    first = layout.numbered(items, dims).load().isel(picks).to_dataframe().set_index(dims)
    columns = ["status", *(n for n in items if n not in ("status", "converged", "method"))]
    report.table("Items", first[columns], "Those that went wrong come first.", status.size)
    if is_fit:
        report.cautions += [_POINT_ESTIMATE] * bool(result.attrs.get("point_estimate"))
        _describe(report, "Posterior", result["posterior"].to_dataset(), result.attrs)
    report.arrays("Across the items", result["posterior" if is_fit else "/"].to_dataset())
    return report


def of_prior(result: xr.DataTree) -> Report:
    basis = "These draws have not learned from any observation. They show what the priors imply."
    report = Report("Draws from the prior", None, basis)
    _describe(report, "Prior", result["prior"].to_dataset(), {})
    if result["prior"].data_vars:
        report.picture("Marginals", plots.marginals(result), _some_of(result))
    add_predictions(report, result)
    report.arrays("Arrays", result["prior"].to_dataset())
    return report


def _describe(report: Report, title: str, draws: xr.Dataset, attrs: dict[Any, Any]) -> None:
    report.table(title, *overview(draws, attrs, MOST_ROWS))


def _checks(report: Report, attrs: dict[Any, Any]) -> None:
    rows = {
        name: (round(attrs[key], 0 if key.startswith("ess") else 3 + (key == "r_hat")), meaning)
        for key, (name, meaning) in _CHECKS.items()
        if key in attrs
    }
    judged = [f"{name} {as_text(rows[name][0])}" for name in _JUDGED if name in rows]
    if judged and not attrs.get("problems"):
        report.basis = f"{', '.join(judged)}. {report.basis}"
    frame = pd.DataFrame(rows.values(), list(rows), ["value", "meaning"]).rename_axis("check")
    report.table("Checks", frame, "Where each variable has its own, this is the worst.")


def _probabilities(report: Report, chances: xr.Dataset) -> None:
    rows = {}
    for name, array in chances.items():
        for place in itertools.islice(np.ndindex(array.shape), MOST_ROWS):
            *labels, value = (array.get_index(d)[i] for d, i in zip(array.dims, place, strict=True))
            entry = f"[{as_text(tuple(labels))}]" if labels else ""
            rows[f"{name}{entry} = {value}"] = float(array.variable[place])
    whole = sum(array.size for array in chances.values())
    frame = pd.DataFrame({"probability": rows})
    report.table("Probabilities", frame, "These are summed, and not counted from draws.", whole)


def _some_of(result: xr.DataTree, most: int = layout.MOST_PANELS) -> str:
    variables = result[kind_of(result)].dataset.data_vars.variables
    count = sum(math.prod(variable.shape[2:]) for variable in variables.values())
    return first_of(count, len(quantities(result, None, most)), "quantities")


def _draw_posterior(report: Report, fit: xr.DataTree) -> None:
    more, has_prior = _some_of(fit), "prior" in fit.children
    caption = "Where the two match, the data taught little." if has_prior else _NO_PRIOR
    report.picture(
        "Prior and posterior" if has_prior else "Marginals", plots.marginals(fit), caption + more
    )
    if len(quantities(fit, None, 2)) > 1:
        caption = "A narrow ridge means that the data fix only a combination of the two."
        caption += _some_of(fit, MOST_SIDES)
        report.picture("Pairs", plots.pairs(fit), caption, whole=True)
    if "r_hat" in fit.attrs:
        caption = f"Chains that have mixed lie on top of one another.{more}"
        report.picture("Traces", plots.traces(fit), caption)
