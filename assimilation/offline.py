"""One analysis of members that an outside model wrote."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from mizzle.assimilation.choice import parse_method
from mizzle.assimilation.instruments import Instrument
from mizzle.assimilation.interface import assimilate
from mizzle.assimilation.member_files import at_one_time, destinations, read_members, write_members
from mizzle.assimilation.method import EnsembleKalman, Method
from mizzle.assimilation.observed import Errors, Observations, Observed, described
from mizzle.assimilation.sources import SMALLEST_CODE
from mizzle.assimilation.system import System
from mizzle.assimilation.timing import Clock, required_time, time_of
from mizzle.dynamics.base import Dynamics, State, Variable
from mizzle.dynamics.grid import Grid
from mizzle.errors import DataError, SettingsError, choices, listing
from mizzle.execution.tensors import as_tensor
from mizzle.io.paths import PathLike, find_files
from mizzle.io.sentinels import find_sentinels

# Rain may be a thousand times heavier in one member than in most.
_BLOWN = 1e4

logger = logging.getLogger(__name__)


def analyse(
    members: xr.Dataset | PathLike | Iterable[PathLike],
    observations: Observations,
    method: str | Method = "letkf",
    *,
    error: Errors = None,
    variables: Sequence[str] | None = None,
    bounds: Mapping[str, Sequence[Any]] | None = None,
    periodic: str | Sequence[str] = (),
    window: float = 0.0,
    folder: PathLike | None = None,
    **options: Any,
) -> xr.DataTree:
    """One analysis of an outside model's `members`: files, or a Dataset along "member".

    - `observations`, `method`, `error`: as for `assimilate`, which also takes any other `options`.
      There is no inflation unless the method sets one.
    - `variables`: those to analyse. By default all the fields that differ between members. Points
      that are NaN in any member stay as they are.
    - `bounds`: `(low, high)` by variable, with None for no limit.
    - `periodic`: the axes that wrap round.
    - `window`: observations count within this many seconds of the members' time, or with no time.
    - `folder`: each file is copied there, with its analysis in place of its values.

    The result is as from `assimilate`, without the time axis.
    """
    variables = [variables] if isinstance(variables, str) else variables
    files = [] if isinstance(members, xr.Dataset) else find_files(members)
    if folder is not None and not files:
        raise SettingsError("`folder` takes copies of member files, but a Dataset was given.")
    if not 0 <= window < math.inf:
        raise SettingsError(f"window is a length of time, so it cannot be {window!r}.")
    targets = [] if folder is None else destinations(files, folder)
    whole = at_one_time(
        members if isinstance(members, xr.Dataset) else read_members(files, variables)
    )
    if lacking := [name for name in variables or () if name not in whole]:
        raise DataError(f"The members lack {listing(lacking)}. They have {listing(whole)}.")
    names = list(variables or (str(name) for name, field in whole.items() if _varies(field)))
    if not names:
        raise DataError("No field differs between the members. Name the `variables`.")
    prior = whole[names].transpose("member", ...).drop_attrs(deep=False)
    labels = files if len(files) > 1 else [f"member {label}" for label in prior["member"].data]
    valid = _shared_points(prior, labels)
    if variables is None:
        logger.warning("Analysing %s, which differ between the members.", listing(names))
    for name in set(bounds or ()) - set(names):
        raise SettingsError(f"{name!r} has bounds, but is not analysed. {choices(name, names)}")
    bounds = {
        name: (-math.inf if low is None else low, math.inf if high is None else high)
        for name, (low, high) in (bounds or {}).items()
    }

    dynamics = Members(prior, bounds, periodic)
    observed, now = _timed(described(observations, error, dynamics), time_of(prior))
    stated = str(now.attrs.get("units") or "1").partition(" since ")[0]
    dynamics.time_units = stated if now.dtype.kind in "fiu" else "s"
    clock = Clock(now, dynamics.time_units)
    first, last = xr.DataArray(clock.labels(clock.numbers(now) + np.array([-window, window])))
    filled = prior.reset_coords(drop=True)
    if not all(mask.all() for mask in valid.values()):
        observed = [_away_from_gaps(own, dynamics, valid) for own in observed]
        filled = filled.where(valid.reset_coords(drop=True), 0.0)
    for name, limits in bounds.items():
        filled[name] = filled[name].clip(*limits)
    chosen = parse_method(method, {})
    if isinstance(chosen, EnsembleKalman) and "inflation" not in chosen.model_fields_set:
        options.setdefault("inflation", None)
    result = assimilate(
        dynamics, observed, chosen, initial=filled, start=first, times=last, **options
    )

    if replaced := int(result["diagnostics"]["replaced"].sum()):
        raise DataError(f"{replaced} of the members dwarf the others. Leave out runs that blew up.")
    groups = {
        name: node.to_dataset().isel(time=0, missing_dims="ignore")
        for name, node in result.children.items()
    }
    groups = {name: group.assign_coords(time=now.variable) for name, group in groups.items()}
    for name in names:
        for stage in ("forecast", "analysis"):
            for own in {name, f"{name}_spread", f"{name}_members"} & set(groups[stage]):
                groups[stage][own] = groups[stage][own].where(valid[name].variable)
        analysed = groups["ensemble"][name]
        groups["ensemble"][name] = analysed.where(valid[name].variable, prior[name].variable)
    write_members(groups["ensemble"], files if targets else [], targets)
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=result.attrs), **groups})


class Members(Dynamics):
    """The members' variables, as a model in which nothing happens."""

    takes_batches = True

    def __init__(
        self, members: xr.Dataset, bounds: Mapping[str, Sequence[float]], periodic: Sequence[str]
    ) -> None:
        self.grid = Grid.of(members, [str(d) for d in members.dims if d != "member"], periodic)
        self.variables = {
            str(name): Variable(
                str(field.attrs.get("long_name", name)),
                str(field.attrs.get("units") or "1"),
                tuple(map(str, field.dims[1:])),
                bounds=(low, high),
            )
            for name, field in members.items()
            for low, high in [bounds.get(str(name), (-math.inf, math.inf))]
        }

    def step(self, state: State, params: State, time: float, dt: float) -> State:
        return state


def _shared_points(members: xr.Dataset, labels: Sequence[object]) -> xr.Dataset:
    """Where every member has a value. One that blew up is refused, by its label."""
    valid = xr.Dataset()
    for name, field in members.items():
        values = field.to_numpy().reshape(len(field), -1)
        known = np.isfinite(values) & ~np.isin(values, find_sentinels(values, SMALLEST_CODE))
        counts, peaks = known.sum(1), np.where(known, np.abs(values), 0).max(1)
        dwarfing = (peaks > _BLOWN * np.median(peaks)) & (np.median(peaks) > 0)
        if len(failed := np.flatnonzero((2 * counts < counts.max()) | dwarfing)):
            raise DataError(
                f"{name!r} is mostly missing, or far larger than in the others, in "
                f"{listing(labels[int(i)] for i in failed)}. Leave out runs that blew up."
            )
        valid[name] = (field.dims[1:], known.all(0).reshape(field.shape[1:]))
    return valid


def _varies(field: xr.DataArray) -> bool:
    # A lone number, such as a wall time or a member's parameter, is analysed only by name.
    if "member" not in field.dims or field.ndim < 2 or field.dtype.kind != "f":
        return False
    return bool((field.max("member") > field.min("member")).any())


def _timed(
    observed: list[Observed], now: xr.DataArray | None
) -> tuple[list[Observed], xr.DataArray]:
    """The observations, all with a time; and the time of the analysis."""
    times = [time_of(own.data) for own in observed]
    if now is None:
        stated = [time for time in times if time is not None]
        if len({value for time in stated for value in np.unique(time)}) > 1:
            raise DataError("The observations have several times and the members none. Select one.")
        now = stated[0][(0,) * stated[0].ndim] if stated else xr.DataArray(0.0)
    return [
        replace(own, data=own.data.assign_coords(time=now.variable)) if time is None else own
        for own, time in zip(observed, times, strict=True)
    ], now


def _away_from_gaps(observed: Observed, dynamics: Dynamics, valid: xr.Dataset) -> Observed:
    """`observed`, missing wherever it would draw on a point that the members do not have."""
    time = required_time(observed.data, observed.name)
    instrument, layout = Instrument.of(observed, time, System(dynamics, {}, {}))
    gaps = {name: as_tensor(np.where(valid[name], 1.0, np.nan))[None] for name in instrument.names}
    readings = instrument.at(np.arange(layout.shape[1]))(gaps).cpu().numpy()
    sound = np.isfinite(readings[0]) | ~instrument.inside
    mask = xr.Variable(tuple(layout.columns), sound.reshape(tuple(layout.columns.values())))
    return replace(observed, data=observed.data.where(mask).assign_attrs(observed.data.attrs))
