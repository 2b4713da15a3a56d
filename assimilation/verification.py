"""Scores of many cycles at once. Ensembles are (cycle, member, entry)."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from mizzle.assimilation.cycling import Record
from mizzle.assimilation.forecasting import Forecaster, predict
from mizzle.assimilation.noise import standard_normals
from mizzle.kalman import moments
from mizzle.scores import crps_ensemble, rank_of_truth

_CHUNK = 2**18
# A gross error counts as this many variances, so that a few of them do not pass for divergence.
_LARGEST_SURPRISE = 25.0

COUNTS = {
    "used": "observations that the analysis used",
    "rejected": "observations that failed the background check",
    "withheld": "observations that were kept out, to check the analysis",
}
INNOVATIONS = {
    "innovation_mean": "mean of observation minus forecast",
    "innovation_rms": "root mean square of observation minus forecast",
    "expected_rms": "what the spread and the observations' errors say that it should be",
    "residual_rms": "root mean square of observation minus analysis",
    "error_estimate": "the observations' error that innovations and residuals imply (Desroziers)",
    "crps": "CRPS of the forecast plus the observations' errors",
    "withheld_forecast_rms": "root mean square of withheld observation minus forecast",
    "withheld_analysis_rms": "root mean square of withheld observation minus analysis",
    "chi_square": "mean squared innovation over its expected variance, rejected ones included",
    "residual_chi_square": "mean squared residual over the variance of the error and the analysis",
}
LEADS = {
    "forecast_rms": "root mean square of observation minus the forecast from `lead` cycles before",
    "persistence_rms": "the same for the analysis of `lead` cycles before, unchanged",
    "forecast_spread": "spread of that forecast at the observations",
}


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


def in_chunks(function: Callable[..., Sequence[Tensor]], *arrays: Tensor) -> list[Tensor]:
    """`function` on a few entries at a time, which keeps its temporaries small."""
    size = max(1, _CHUNK // math.prod(arrays[0].shape[:-1]))
    parts = [function(*chunk) for chunk in zip(*(a.split(size, -1) for a in arrays), strict=True)]
    return [torch.cat(part, -1) for part in zip(*parts, strict=True)]


def histogram(ranks: Tensor, members: int) -> "np.typing.NDArray[np.int64]":
    return ranks.flatten().bincount(minlength=members + 1).cpu().numpy()


def innovation_scores(
    records: Sequence[Record], change: Tensor, left: Tensor, generator: torch.Generator
) -> tuple[list[dict[str, Tensor]], list[Tensor]]:
    """For each source: `COUNTS` and `INNOVATIONS` in each cycle, and the observations' ranks.

    The `records` share a network. `change` is what the analysis did to the mean prediction,
    and `left` is the variance that it left.
    """
    values = stacked([record.batch.values for record in records])
    precision = stacked([record.batch.precision for record in records])
    offered = precision > 0
    none, errors = torch.zeros_like(offered[0]), torch.where(offered, 1 / precision, 0.0)
    rejected = stacked([none if r.rejected is None else r.rejected for r in records])
    withheld = stacked([none if r.batch.withheld is None else r.batch.withheld for r in records])
    withheld = withheld & offered & ~rejected
    used = offered & ~rejected & ~withheld

    def against(predicted: Tensor, values: Tensor, errors: Tensor) -> tuple[Tensor, ...]:
        noise = standard_normals(tuple(predicted.shape), generator)
        noisy = torch.addcmul(predicted, noise, errors[:, None])
        scores = crps_ensemble(noisy, values, 1), rank_of_truth(noisy, values, 1)
        return *moments(predicted, 1), *scores

    predicted = stacked([record.predicted for record in records])
    mean, variance, crps, ranks = in_chunks(against, predicted, values, errors)
    innovation, expected = values - mean, variance + errors.square()
    residual, squared = innovation - change, innovation.square()
    surprise = (squared / expected).clamp(max=_LARGEST_SURPRISE)
    # For an observation from earlier in the cycle, the change is only a guess.
    allowed = errors.square() + left + (change.square() if records[0].batch.stops else 0.0)
    misfit = (residual.square() / allowed).clamp(max=_LARGEST_SURPRISE)

    def of_source(span: slice) -> dict[str, Tensor]:
        def over(mask: Tensor, entries: Tensor) -> Tensor:
            return masked_mean(entries[:, span], mask[:, span])

        return {
            "used": used[:, span].sum(1),
            "rejected": rejected[:, span].sum(1),
            "withheld": withheld[:, span].sum(1),
            "innovation_mean": over(used, innovation),
            "innovation_rms": over(used, squared).sqrt(),
            "expected_rms": over(used, expected).sqrt(),
            "residual_rms": over(used, residual.square()).sqrt(),
            "error_estimate": over(used, residual * innovation).clamp(min=0).sqrt(),
            "crps": over(used, crps),
            "withheld_forecast_rms": over(withheld, squared).sqrt(),
            "withheld_analysis_rms": over(withheld, residual.square()).sqrt(),
            "chi_square": over(offered, surprise),
            "residual_chi_square": over(used, misfit),
        }

    spans = records[0].batch.network.segments
    return [of_source(s) for s in spans], [ranks[:, s][used[:, s]] for s in spans]


def masked_mean(entries: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, entries, 0.0).sum(-1) / mask.sum(-1)


class Leads:
    """Forecasts from each analysis, scored when the observations that they predict have passed."""

    def __init__(self, forecaster: Forecaster, leads: int) -> None:
        self.forecaster, self.leads = forecaster, leads
        schedule = forecaster.schedule
        self.scores = np.full((len(LEADS), len(schedule), leads, len(schedule.sources)), np.nan)
        self.waiting: dict[tuple[int, int], Tensor] = {}

    def saved(self) -> tuple["np.typing.NDArray[np.float64]", dict[tuple[int, int], Tensor]]:
        return self.scores, dict(self.waiting)

    def add(self, cycle: int, record: Record) -> None:
        batch, schedule = record.batch, self.forecaster.schedule
        sound = batch.precision > 0
        sound = sound if record.rejected is None else sound & ~record.rejected
        for lead in range(min(self.leads, cycle)):
            predictions = self.waiting.pop((cycle, lead))
            squares = torch.cat([(predictions[:2] - batch.values).square(), predictions[2:]])
            for source, span in enumerate(batch.network.segments):
                score = masked_mean(squares[:, span], sound[span]).sqrt()
                self.scores[:, cycle, lead, source] = score.cpu().numpy()

        later = range(cycle + 1, min(cycle + 1 + self.leads, len(schedule)))
        for lead, (_, predicted) in enumerate(self.forecaster.through(record.launch, later)):
            network, now = schedule.batch(later[lead]).network, schedule.edges[cycle + 1]
            persisted = predict(self.forecaster.system, record.analysis, now, network).mean(0)
            predicted = predicted.nan_to_num(math.nan, math.nan, math.nan)
            mean = predicted.nanmean(0)
            variance = (predicted - mean).square().nanmean(0) / (1 - 1 / len(predicted))
            self.waiting[later[lead], lead] = torch.stack([mean, persisted, variance])
