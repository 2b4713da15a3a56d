"""Reports on a fit, a sweep, and draws from a prior."""

import contextlib
import math

import numpy as np
import pandas as pd
import xarray as xr

from mizzle import plots
from mizzle.cli.report.contents import MOST_ROWS, Report, as_text, first_of
from mizzle.errors import DataError
from mizzle.inference.diagnostics import MAX_PARETO_K, MAX_R_HAT, MIN_ESS
from mizzle.inference.tables import summary
from mizzle.plots import layout
from mizzle.plots.posterior import quantities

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
    "Checks judge the computation, not whether the model describes the data, and none can see a "
    "peak that the method never came near."
)
_NO_PRIOR = "The file holds no draws from the prior. mz.predict makes those."
# Past this share of failed runs, where the model fails may be what shapes the posterior.
_FAILED_SHARE = 0.05
_MOST_OF_AN_ARRAY = 24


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
    checks = [(n, fit.attrs[key], text) for key, (n, text) in _CHECKS.items() if key in fit.attrs]
    if not fit.attrs.get("problems") and (judged := [c for c in checks if c[0] in _JUDGED]):
        figures = ", ".join(
            f"{name} {as_text(round(value, 3 * (value < 10)))}" for name, value, _ in judged
        )
        report.basis = f"{figures}. {report.basis}"
    frame = pd.DataFrame(checks, columns=["check", "value", "meaning"]).set_index("check")
    report.table("Checks", frame, "Those of single variables are given for the worst.")
    _describe_posterior(report, fit)
    if "parameters" in fit.children:
        learned = fit["parameters"].to_dataset().expand_dims(["chain", "draw"])
        groups = {"/": xr.Dataset(attrs={"point_estimate": 1}), "posterior": learned}
        _describe_posterior(report, xr.DataTree.from_dict(groups), "Learned params")

    is_spread = not fit.attrs.get("point_estimate")
    if is_spread and fit["posterior"].data_vars:
        _draw_posterior(report, fit)
    if "optimisation" in fit.children and "loss" in fit["optimisation"]:
        report.picture("Loss", plots.loss(fit), "It should have levelled off.")
    _draw_predictions(report, fit)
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
        _describe_posterior(report, result, diagnostics=False)
    report.arrays("Across the items", result["posterior" if is_fit else "/"].to_dataset())
    return report


def of_prior(result: xr.DataTree) -> Report:
    basis = "These draws have not learned from any observation. They show what the priors imply."
    report = Report("Draws from the prior", None, basis)
    as_fit = xr.DataTree.from_dict({"posterior": result["prior"].to_dataset()})
    _describe_posterior(report, as_fit, "Prior")
    _draw_predictions(report, result)
    report.arrays("Arrays", result["prior"].to_dataset())
    return report


def _describe_posterior(
    report: Report, fit: xr.DataTree, title: str = "Posterior", *, diagnostics: bool = True
) -> None:
    """Scalars come first, and only the rows that will be shown are read."""
    posterior = fit["posterior"].to_dataset()
    draws = posterior.sizes["chain"] * posterior.sizes["draw"]
    sizes = {name: v.size // draws for name, v in posterior.data_vars.variables.items() if v.size}
    most = MOST_ROWS if sum(sizes.values()) <= MOST_ROWS or len(sizes) == 1 else _MOST_OF_AN_ARRAY
    attrs = {name: fit.attrs[name] for name in ("point_estimate", "r_hat") if name in fit.attrs}
    parts, room = [], MOST_ROWS
    for name in sorted(sizes, key=lambda name: sizes[name] > 1):
        array, left = posterior[name], min(room, most)
        if not left:
            break
        for dim in reversed(layout.own_dims(array)):
            array = array.head({dim: left})
            left //= array.sizes[dim]
            if array[dim].dtype.kind == "f":
                array = array.assign_coords({dim: [f"{x:.7g}" for x in array[dim].to_numpy()]})
        groups = {"/": xr.Dataset(attrs=attrs), "posterior": array.to_dataset()}
        parts.append(summary(xr.DataTree.from_dict(groups)))
        room -= len(parts[-1])
    if parts:
        frame = pd.concat(parts)
        counts = frame.filter(regex="^ess").round()
        frame = frame.assign(**counts) if diagnostics else frame.drop(columns=counts.columns)
        report.table(title, frame, rows=sum(sizes.values()))
    if attrs.get("point_estimate") and title == "Posterior":
        report.cautions.append("It is a point estimate, and says nothing of its own uncertainty.")


def _draw_posterior(report: Report, fit: xr.DataTree) -> None:
    shapes = [
        variable.shape[2:] for variable in fit["posterior"].dataset.data_vars.variables.values()
    ]
    count = shapes.count(()) or sum(map(math.prod, shapes))
    shown = len(quantities(fit, None))
    more, has_prior = first_of(count, shown, "quantities"), "prior" in fit.children
    caption = "Where the two match, the data taught little." if has_prior else _NO_PRIOR
    report.picture(
        "Prior and posterior" if has_prior else "Marginals", plots.marginals(fit), caption + more
    )
    if shown > 1:
        caption = "A narrow ridge means that the data fix only a combination of the two."
        report.picture("Pairs", plots.pairs(fit), caption)
    if "r_hat" in fit.attrs:
        caption = f"Chains that have mixed lie on top of one another.{more}"
        report.picture("Traces", plots.traces(fit), caption)


def _draw_predictions(report: Report, result: xr.DataTree) -> None:
    # Many results hold no predictions of what was observed.
    with contextlib.suppress(DataError):
        caption = "About nine observations in ten should lie within their intervals."
        report.picture("Predictions and observations", plots.predictions(result), caption)
