"""The diagnostic groups of a result, and the test for divergence."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle.assimilation.geometry import Floats
from mizzle.assimilation.recording import Recorder, grid_labels
from mizzle.assimilation.system import System
from mizzle.assimilation.verification import COUNTS, INNOVATIONS, LEADS, Leads

DROPPED = {
    "missing": "values that were NaN or a code for missing, or had no error",
    "outside": "observations outside the model's grid, or with no position",
}
_FIELD_SCORES = {"spread": "spread", "rmse": "RMSE of the mean", "crps": "mean CRPS"}

# Innovations are judged over at least this many cycles, and as many more as hold this many values.
_FEWEST_CYCLES, _FEWEST_VALUES = 10, 150
# A filter has diverged where their variance, or a twin's error, is this many times too large.
_INNOVATION_RATIO, _ERROR_RATIO = 3.0, 5.0
# Divergence that ends is reported if it took this share of the cycles after the first fifth.
_LASTING = 0.05


def diagnostic_groups(recorder: Recorder, time: xr.Variable) -> dict[str, xr.Dataset]:
    schedule, system = recorder.schedule, recorder.system
    ranks = np.arange(recorder.members + 1)
    sources = {
        "source": [source.name for source in schedule.sources],
        "source_units": ("source", [source.units for source in schedule.sources]),
    }
    tallies = {
        kind: np.stack([schedule.tally(*source.fates[kind]) for source in schedule.sources], 1)
        for kind in ("usable", *DROPPED)
    }
    tables = recorder.by_source | {kind: tallies[kind][:-1] for kind in DROPPED}
    untimely = sum(tally[-1] for tally in tallies.values())
    meanings = COUNTS | DROPPED | INNOVATIONS
    observations: dict[str, Any] = {
        name: (("time", "source"), tables[name], {"long_name": text})
        for name, text in meanings.items()
    }
    observations["untimely"] = ("source", untimely, {"long_name": "observations in no cycle"})
    about = {"long_name": "observations by their rank among the members, with errors added"}
    observations["rank_histogram"] = (("source", "rank"), recorder.source_ranks, about)

    diagnostics: dict[str, Any] = {
        name: (("time", "variable"), table, {"long_name": f"{stage} {_FIELD_SCORES[kind]}"})
        for name, table in recorder.by_field.items()
        for stage, kind in [name.split("_")]
    }
    series = {
        "inflation": (recorder.inflation, "mean factor on the anomalies"),
        "replaced": (recorder.replaced, "members that blew up, and were replaced"),
        "diverged": (_diverged(recorder), "whether the errors are far beyond the spread"),
    }
    for name, (values, text) in series.items():
        diagnostics[name] = ("time", values, {"long_name": text})
    fields: dict[str, Any] = {
        "variable": list(system.declared),
        "variable_units": ("variable", [field.units for field in system.declared.values()]),
    }
    if recorder.truth:
        about = {"long_name": "true values by their rank among the members of the forecast"}
        diagnostics["rank_histogram"] = (("variable", "rank"), recorder.field_ranks, about)
        fields["rank"] = ranks
    return {
        "diagnostics": xr.Dataset(diagnostics, {"time": time, **fields}),
        "observations": xr.Dataset(observations, {"time": time, "rank": ranks, **sources}),
    }


def lead_group(leads: Leads, observations: xr.Dataset) -> xr.Dataset:
    return xr.Dataset(
        {
            name: (("time", "lead", "source"), scores, {"long_name": text})
            for (name, text), scores in zip(LEADS.items(), leads.scores, strict=True)
        },
        {**observations["used"].coords, "lead": np.arange(1, leads.leads + 1)},
    )


def ensemble_group(system: System, members: Tensor, time: xr.Variable) -> xr.Dataset:
    """The members at one `time`, in the form that `initial` takes."""
    fields = {**system.params_of(members), **system.state_of(members)}
    return xr.Dataset(
        {
            name: (("member", *field.dims), fields[name].cpu().numpy(), field.attrs)
            for name, field in system.declared.items()
            if name in system.carried
        },
        {"time": time, **grid_labels(system)},
    )


def problems_of(groups: dict[str, xr.Dataset], completed: int) -> tuple[bool, list[str]]:
    """Whether the filter diverged, and the reasons not to trust the result."""
    diagnostics, observations = groups["diagnostics"].variables, groups["observations"].variables
    flags, problems = diagnostics["diverged"].to_numpy()[:completed], []
    diverged = bool(flags[-1] or flags[completed // 5 :].mean() > _LASTING)
    if diverged:
        since = diagnostics["time"].to_numpy()[completed // 5 + flags[completed // 5 :].argmax()]
        problems.append(
            f"The filter diverged: in {flags.sum():,} of {completed:,} cycles, such as the one at "
            f"time {since}, its errors were far beyond its spread. Check the observations' errors "
            "and units; or use more members, more inflation, localisation or model_error."
        )
    totals = {kind: observations[kind].data.sum(0) for kind in (*COUNTS, *DROPPED)}
    for index, name in enumerate(observations["source"].to_numpy()):
        counts = {kind: int(total[index]) for kind, total in totals.items()}
        counts["untimely"] = int(observations["untimely"].data[index])
        if not counts["used"] + counts["withheld"] or counts["rejected"] > counts["used"] > 0:
            fates = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
            problems.append(
                f"Few or none of the observations of {name} were used: {fates or 'it has none'}."
            )
    if (replaced := int(diagnostics["replaced"].data.sum())) > completed:
        problems.append(f"Members blew up {replaced:,} times. Shorten the model's time step.")
    return diverged, problems


def _diverged(recorder: Recorder) -> NDArray[np.bool_]:
    tables = recorder.by_source
    offered = np.sum([tables[kind] for kind in COUNTS], 0)
    length = max(_FEWEST_CYCLES, int(_FEWEST_VALUES * len(offered) / max(offered.sum(), 1)))
    flags = np.zeros(len(offered), bool)
    # Inflation can match the spread to the innovations of a lost filter, but not to its residuals.
    for name, counts in (("chi_square", offered), ("residual_chi_square", tables["used"])):
        squares = _trailing(np.nansum(tables[name] * counts, 1), length)
        seen = _trailing(counts.sum(1), length)
        # The last term allows for chance, where there are few values.
        flags |= squares > _INNOVATION_RATIO * seen + 10 * np.sqrt(seen) + 1e-9
    for index, name in enumerate(recorder.system.dynamics.variables):
        if name in recorder.truth:
            error, spread = (
                _trailing(np.nan_to_num(recorder.by_field[f"analysis_{kind}"][:, index]), length)
                for kind in ("rmse", "spread")
            )
            flags |= (error > _ERROR_RATIO * spread) & (np.arange(len(flags)) >= _FEWEST_CYCLES)
    return np.asarray(flags)


def _trailing(values: Floats, length: int) -> Floats:
    """Each value plus those before it, `length` in all."""
    return pd.Series(values).rolling(length, min_periods=1).sum().to_numpy()
