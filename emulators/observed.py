"""Pairing observations and their errors with an emulator's outputs."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from mizzle.emulators.alignment import in_units_like, on_another_grid, spread_over
from mizzle.emulators.comparison import Comparison
from mizzle.emulators.emulator import Emulator
from mizzle.emulators.ensemble import OUTPUT
from mizzle.emulators.left_out import widened
from mizzle.emulators.outputs import Output, stacked
from mizzle.emulators.tables import frame_of
from mizzle.emulators.uncertainty import Error, Spread, as_error, resolve
from mizzle.errors import DataError, SettingsError, choices, listing
from mizzle.io.units import is_difference

logger = logging.getLogger(__name__)


def is_number(output: Output) -> bool:
    return output.frame.ndim == 0 and output.separate


def _by_name(emulator: Emulator, data: Any) -> Mapping[Any, Any] | None:
    """`data` by the outputs' names, or None if it is not labelled that way."""
    names = [output.name for output in emulator.outputs]
    if isinstance(data, pd.DataFrame) and len(data) == 1:
        units = data.attrs.get("units") or {}
        row = data = data.iloc[0]
        if units:
            data = {
                name: xr.DataArray(value, attrs={"units": units[name]} if name in units else {})
                for name, value in row.items()
            }
    if isinstance(data, xr.DataArray) and data.ndim == 1 and is_number(emulator.outputs[0]):
        data = data.to_series()
    if isinstance(data, pd.Series) and any(str(label) in names for label in data.index):
        data = data.to_dict()
    if isinstance(data, xr.Dataset):
        return {str(name): array for name, array in data.items() if str(name) in names}
    if not isinstance(data, Mapping):
        return None
    frame = emulator.outputs[0].frame
    labels = frame.indexes.get(frame.dims[0], ()) if len(names) == frame.ndim == 1 else ()
    if names[0] not in data and any(key in labels for key in data):
        for key in (key for key in data if key not in labels):
            raise DataError(f"{names[0]} has no entry {key!r}. {choices(str(key), labels)}")
        return {names[0]: pd.Series(data)}
    return {emulator.output(name).name: value for name, value in data.items()}


def _observations_by_name(emulator: Emulator, data: Any) -> Mapping[Any, Any]:
    outputs, named = emulator.outputs, _by_name(emulator, data)
    if named is None and len(outputs) == 1:
        named = {outputs[0].name: data}
    elif named is None and isinstance(data, xr.DataArray) and data.name is not None:
        named = {emulator.output(str(data.name)).name: data}
    elif named is None and all(map(is_number, outputs)) and np.shape(data) == (len(outputs),):
        if isinstance(data, pd.Series) and not isinstance(data.index, pd.RangeIndex):
            emulator.output(data.index[0])
        named = dict(zip((output.name for output in outputs), data, strict=True))
    return named or {}


def facing(emulator: Emulator, data: Any, operators: Mapping[str, Any] | None) -> Emulator:
    """The emulator as the observations see it: through `operators`, or else those that fit."""
    emulator, automatic = emulator.observed_by(operators or {}), {}
    named = _observations_by_name(emulator, data)
    if isinstance(data, xr.Dataset) and 0 < len(named) < min(len(data), len(emulator.outputs)):
        logger.warning("Of the observations, only these have an output's name: %s.", listing(named))
    for name, given in named.items():
        output = emulator.output(name)
        if isinstance(given, xr.DataArray) and on_another_grid(given, output.frame):
            from mizzle.operators import to_observations

            known = output.label(output.offset, frame_of({})).notnull()
            automatic[name] = to_observations(output.frame, given, mask=known)
            logger.warning("%s is averaged or interpolated to the observations' coordinates.", name)
    return emulator.observed_by(automatic)


def _read_observations(emulator: Emulator, data: Any) -> dict[Output, Tensor]:
    """The observed value of each cell, or NaN, for each output that has some."""
    outputs, named, observed = emulator.outputs, _observations_by_name(emulator, data), {}
    for output in (output for output in outputs if output.name in named):
        what, given = f"The observed {output.name}", named[output.name]
        given = in_units_like(given, output.frame, what, difference=is_difference(output.name, {}))
        values = output.offset.new_tensor(spread_over(given, output.frame, what, repeat=False))
        if values.isinf().any():
            raise DataError(f"{what} holds infinite values. Use NaN for what is missing.")
        if output.name in emulator.skipped:
            logger.warning("%s is left out: that output %s.", what, emulator.skipped[output.name])
        elif not values.isnan().all():
            observed[output] = values.flatten()
    if not observed:
        raise DataError(
            "None of the observations is of an output that the emulator predicts. Give them by "
            f"name: {listing(o.name for o in outputs if o.name not in emulator.skipped)}."
        )
    return observed


def compare(
    emulator: Emulator, data: Any, error: Any, discrepancy: Any
) -> dict[Comparison, Tensor]:
    """Each observed output with its errors, and its observed values."""
    named, observed = _observations_by_name(emulator, data), _read_observations(emulator, data)
    errors = [given for given in (error, discrepancy) if given is not None]
    by_name = [_by_name(emulator, given) for given in errors]
    if by_name and None not in by_name:
        stated = {name for entries in by_name for name in entries or ()}
        if exact := [output.name for output in observed if output.name not in stated]:
            logger.warning(
                "With no error or discrepancy, these count as exact: %s.", listing(exact)
            )
    # An error that states no units is in those of the observations.
    slopes = {}
    for output in observed:
        one = xr.DataArray(1.0, attrs=getattr(named[output.name], "attrs", {}))
        one = one if isinstance(one.attrs.get("units"), str) else one.drop_attrs()
        slopes[output.name] = float(in_units_like(one, output.frame, output.name, difference=True))

    # Single numbers make one vector, unless one has a learned error of its own.
    numbers = [
        output
        for output in observed
        if is_number(output)
        and not any(as_error((own or {}).get(output.name), output).factor for own in by_name)
    ]
    if len(numbers) > 1:
        order = [output.name for output in numbers]
        if order != [name for name in named if name in order] and any(map(_is_positional, errors)):
            raise DataError(
                f"The observations are not in the emulator's order ({listing(order, 5)}), so an "
                "unlabelled error could mean either. Give it by name, or as a DataFrame."
            )
        values = torch.cat([observed.pop(output) for output in numbers])
        observed = {stacked(numbers): values, **observed}
    parts = comparisons(emulator, observed, error, discrepancy, slopes)
    return dict(zip(parts, observed.values(), strict=True))


def _is_positional(given: Any) -> bool:
    entries = [given.scale, given.covariance] if isinstance(given, Error) else [given]
    return any(
        isinstance(x, np.ndarray | list | tuple | Tensor) and len(np.shape(x)) for x in entries
    )


def comparisons(
    emulator: Emulator,
    observed: Mapping[Output, Tensor | None],
    error: Any,
    discrepancy: Any,
    slopes: Mapping[str, float],
) -> tuple[Comparison, ...]:
    """`slopes` take errors without units to the outputs' units. By default they are 1."""
    parts = []
    for output, values in observed.items():
        spreads = [
            spread
            for kind, given in (("error", error), ("discrepancy", discrepancy))
            if (spread := _spread(emulator, output, values, given, kind, slopes)) is not None
        ]
        if sum(spread.factor is not None for spread in spreads) > 1:
            raise SettingsError(
                f"Only one of the error and the discrepancy of {output.name} can be learned."
            )
        output, widening = widened(emulator, output)
        parts.append(Comparison(output, tuple(spreads), widening))
    return tuple(parts)


def _spread(
    emulator: Emulator,
    output: Output,
    values: Tensor | None,
    given: Any,
    kind: str,
    slopes: Mapping[str, float],
) -> Spread | None:
    named, is_stack = _by_name(emulator, given), output not in emulator.outputs
    names = list(output.frame[OUTPUT].to_numpy()) if is_stack else [output.name]
    slope = output.offset.new_tensor([slopes.get(name, 1.0) for name in names])
    if named is None:
        return None if given is None else resolve(given, output, values, kind, slope)
    if not named and len(given):
        raise DataError(f"The {kind} names no output, but {listing(given)}.")
    if not is_stack:
        own = named.get(output.name)
        return None if own is None else resolve(own, output, values, kind, slope)
    scales = []
    for place, name in enumerate(names):
        value = None if values is None else values[place : place + 1]
        own = resolve(named.get(name), emulator.output(name), value, kind, slope[place])
        scales.append(own.scale)
    return Spread(torch.cat(scales))
