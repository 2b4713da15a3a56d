"""The part of a report that sets a model's predictions beside the observations."""

import contextlib
import itertools

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import bdtr

from mizzle import plots
from mizzle.cli.report.contents import Report, first_of
from mizzle.errors import DataError
from mizzle.plots.predictive import MOST_SITES, matched, predicted_sites, split

_MOST_ROWS, _MOST_OBSERVED, _FEWEST_DRAWS = 40, 5000, 20
# Intervals miss if they hold under this share, and so few that chance would seldom give it.
# The share leaves room for errors that are correlated, which miss together.
_LEAST_SHARE, _SELDOM = 0.6, 1e-3
# They also miss if most errors are over this many of their widths, however few there are.
_FAR = 2


def add_predictions(report: Report, result: xr.DataTree) -> None:
    try:
        kind, sites = predicted_sites(result)
    except DataError:
        report.basis += " The file holds no predictions to set beside the observations."
        return
    rows = {}
    parts = (part for site in sites.values() for part in split(*site))
    for draws, seen in itertools.islice(parts, _MOST_ROWS):
        try:
            truth, low, middle, high = matched(draws, seen, _MOST_OBSERVED)
        except DataError:
            continue  # A forecast need not be for the places that were observed.
        if not len(truth) or draws.sizes["chain"] * draws.sizes["draw"] < _FEWEST_DRAWS:
            continue
        inside, errors = int(((low <= truth) & (truth <= high)).sum()), middle - truth
        rows[seen.name] = {
            "compared": len(truth),
            "in 90% interval": f"{inside / len(truth):.0%}",
            "mean error": f"{errors.mean():.3g}",
            "rms error": f"{np.sqrt(np.square(errors).mean()):.3g}",
            "units": str(seen.attrs.get("units", "")),
        }
        are_few = inside < _LEAST_SHARE * len(truth) and bdtr(inside, len(truth), 0.9) < _SELDOM
        are_far = np.mean((low < high) & (abs(errors) > _FAR * (high - low))) > 0.5
        if kind == "posterior" and (are_few or are_far):
            report.cautions.append(
                f"The model does not describe the observations of {seen.name}: its 90% intervals "
                f"hold {inside:,} of the {len(truth):,} that were compared. Check its errors, its "
                "priors and the units, for the posterior is probably too narrow."
            )
    caption = "Errors are of the median, less the observation."
    caption += " These are the observations that were fitted." * (kind == "posterior")
    report.table("Predictions", pd.DataFrame.from_dict(rows, "index"), caption, len(sites))
    with contextlib.suppress(DataError):
        caption = "About nine observations in ten should lie within their intervals."
        caption += first_of(len(sites), MOST_SITES, "sites")
        report.picture("Predictions and observations", plots.predictions(result), caption)
