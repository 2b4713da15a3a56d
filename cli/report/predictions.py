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
from mizzle.plots import layout
from mizzle.plots.predictive import MOST_SITES, matched, predicted_sites, split

_MOST_ROWS, _MOST_OBSERVED, _FEWEST_DRAWS = 40, 5000, 20
# Intervals miss if they hold under this share, and so few that chance would seldom give it.
# The share leaves room for errors that are correlated, which miss together.
_LEAST_SHARE, _SELDOM = 0.6, 1e-3


def add_predictions(report: Report, result: xr.DataTree) -> None:
    try:
        kind, sites = predicted_sites(result)
    except DataError:
        report.basis += " The file holds no predictions to set beside the observations."
        return
    rows = {}
    parts = (part for site in sites.values() for part in split(*site))
    for draws, seen in itertools.islice(parts, _MOST_ROWS):
        # A forecast need not be for the places that were observed.
        with contextlib.suppress(DataError):
            truth, low, middle, high = matched(draws, seen, _MOST_OBSERVED)
            count = np.prod([draws.sizes[dim] for dim in layout.sample_dims(draws)])
            if not len(truth) or count < _FEWEST_DRAWS:
                continue
            inside = int(((low <= truth) & (truth <= high)).sum())
            rows[seen.name] = {
                "compared": len(truth),
                "in 90% interval": f"{inside / len(truth):.0%}",
                "mean error": float(f"{np.mean(middle - truth):.3g}"),
                "rms error": float(f"{np.sqrt(np.mean((middle - truth) ** 2)):.3g}"),
                "units": str(seen.attrs.get("units", "")),
            }
            if inside < _LEAST_SHARE * len(truth) and bdtr(inside, len(truth), 0.9) < _SELDOM:
                report.cautions += [
                    f"The model does not describe the observations of {seen.name}: its 90% intervals "
                    f"hold {inside:,} of the {len(truth):,} that were compared. Its errors are "
                    "larger than it allows, so the posterior is probably too narrow."
                ] * (kind == "posterior")
    caption = "Errors are of the median, less the observation."
    caption += " These are the observations that were fitted." * (kind == "posterior")
    report.table("Predictions", pd.DataFrame.from_dict(rows, "index"), caption, len(sites))
    with contextlib.suppress(DataError):
        caption = "About nine observations in ten should lie within their intervals."
        caption += first_of(len(sites), MOST_SITES, "sites")
        report.picture("Predictions and observations", plots.predictions(result), caption)
