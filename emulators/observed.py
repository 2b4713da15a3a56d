"""Pairing observations and their errors with an emulator's outputs."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from mizzle.emulators.alignment import in_units_of, on_another_grid, spread_over
from mizzle.emulators.comparison import Comparison
from mizzle.emulators.emulator import Emulator
from mizzle.emulators.ensemble import OUTPUT
from mizzle.emulators.outputs import Output, stacked
from mizzle.emulators.tables import frame_of
from mizzle.emulators.uncertainty import Spread, as_error, resolve
from mizzle.errors import DataError, SettingsError, choices, listing
from mizzle.io.units import is_difference

logger = logging.getLogger(__name__)


def is_number(output: Output) -> bool:
    return output.frame.ndim == 0 and output.separate


def _by_name(emulator: Emulator, data: Any) -> Mapping[Any, Any] | None:
    """`data` by the outputs' names, or None if it is not labelled that way."""
    names = [output.name for output in emulator.outputs]
    if isinstance(data, pd.DataFrame) and len(data) == 1:
        data = data.iloc[0]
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
    for name, given in _observations_by_name(emulator, data).items():
        output = emulator.output(name)
        if isinstance(given, xr.DataArray) and on_another_grid(given, output.frame):
            from mizzle.operators import to_observations

            known = output.label(output.offset, frame_of({})).notnull()
            automatic[name] = to_observations(output.frame, given, mask=known)
            logger.warning("%s is averaged or interpolated to the observations' coordinates.", name)
    return emulator.observed_by(automatic)


def read_observations(emulator: Emulator, data: Any) -> dict[Output, Tensor]:
    """The observed value of each cell, or NaN, for each output that has some."""
    outputs, named, observed = emulator.outputs, _observations_by_name(emulator, data), {}
    for output in (output for output in outputs if output.name in named):
        what, given = f"The observed {output.name}", named[output.name]
        relative = isinstance(given, xr.DataArray) and is_difference(given.name, given.attrs)
        given = in_units_of(given, output.frame, what, difference=relative)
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


def grouped(
    emulator: Emulator, observed: Mapping[Output, Tensor], *errors: Any
) -> dict[Output, Tensor]:
    """The same, with single numbers as one vector, unless one has a learned error of its own."""
    named = [_by_name(emulator, given) or {} for given in errors]
    numbers = [
        output
        for output in observed
        if is_number(output)
        and not any(as_error(entries.get(output.name), output).factor for entries in named)
    ]
    others = {output: values for output, values in observed.items() if output not in numbers}
    if len(numbers) < 2:
        return dict(observed)
    return {stacked(numbers): torch.cat([observed[output] for output in numbers]), **others}


def comparisons(
    emulator: Emulator, observed: Mapping[Output, Tensor | None], error: Any, discrepancy: Any
) -> tuple[Comparison, ...]:
    parts = []
    for output, values in observed.items():
        spreads = [
            spread
            for kind, given in (("error", error), ("discrepancy", discrepancy))
            if (spread := _spread(emulator, output, values, given, kind)) is not None
        ]
        if sum(spread.factor is not None for spread in spreads) > 1:
            raise SettingsError(
                f"Only one of the error and the discrepancy of {output.name} can be learned."
            )
        parts.append(Comparison(output, tuple(spreads)))
    return tuple(parts)


def _spread(
    emulator: Emulator, output: Output, values: Tensor | None, given: Any, kind: str
) -> Spread | None:
    named = _by_name(emulator, given)
    if named is None:
        return None if given is None else resolve(given, output, values, kind)
    if not named and len(given):
        raise DataError(f"The {kind} names no output, but {listing(given)}.")
    if output in emulator.outputs:
        return resolve(named[output.name], output, values, kind) if output.name in named else None
    scales = []
    for place, name in enumerate(output.frame[OUTPUT].to_numpy()):
        own = None if values is None else values[place : place + 1]
        scales.append(resolve(named.get(name), emulator.output(name), own, kind).scale)
    return Spread(torch.cat(scales))
