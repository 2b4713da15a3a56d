"""What the user says of each set of observations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

import xarray as xr
from torch import Tensor

from mizzle.dynamics.base import Dynamics, State
from mizzle.errors import DataError, SettingsError, choices, listing
from mizzle.io.roles import role_of

Error: TypeAlias = float | xr.DataArray


@dataclass(frozen=True)
class Observed:
    """`data` with independent errors, whose deviation is `error` in the same units.

    The data measure the model's `variable` or diagnostic, by default the one of their own name, at
    their coordinates. Or they measure `operator(state)`, a function of one state that returns
    either a field on the grid, which is then interpolated, or the data's own values at one time.
    `dims` names the axes of what it returns, where its shape leaves that open.

    `withhold` keeps some of the data out of the analysis, to check it: a share of the places,
    chosen at random, or a mask.
    """

    data: xr.DataArray
    error: Error
    _: KW_ONLY
    variable: str | None = None
    operator: Callable[[State], Tensor] | None = None
    dims: Sequence[str] | None = None
    withhold: float | xr.DataArray = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.data, xr.DataArray):
            raise DataError(f"Observed takes a DataArray, not a {type(self.data).__name__}.")
        if self.variable is not None and self.operator is not None:
            raise SettingsError("Observed takes a `variable` or an `operator`, but not both.")
        if not isinstance(self.withhold, xr.DataArray) and not 0 <= self.withhold <= 1:
            raise SettingsError(f"withhold is a share from 0 to 1, not {self.withhold!r}.")

    @property
    def name(self) -> str:
        return str(self.data.name or self.variable or "observed")


Observations: TypeAlias = xr.Dataset | xr.DataArray | Observed | Sequence[Observed]
Errors: TypeAlias = Error | Mapping[str, Error] | None


def described(observations: Observations, error: Errors, dynamics: Dynamics) -> list[Observed]:
    """Each of `observations`. A Dataset's variables are those that the model has by name."""
    if isinstance(observations, xr.DataArray):
        only = next(iter(dynamics.variables)) if len(dynamics.variables) == 1 else "observed"
        observations = observations.to_dataset(name=observations.name or only)
    if isinstance(observations, xr.Dataset):
        return _of_dataset(observations, error, dynamics)
    given = [observations] if isinstance(observations, Observed) else observations
    if not isinstance(given, Sequence) or not all(isinstance(o, Observed) for o in given):
        raise DataError(
            "The observations must be a Dataset, a DataArray, an Observed or a list of Observed, "
            f"not a {type(observations).__name__}."
        )
    if error is not None:
        raise SettingsError("Each Observed has its own error, so leave `error` out.")
    if not given:
        raise DataError("There are no observations.")
    return list(given)


def _of_dataset(data: xr.Dataset, error: Errors, dynamics: Dynamics) -> list[Observed]:
    names = [name for name in dynamics.fields if name in data.data_vars]
    if not names:
        raise DataError(
            f"None of the observed variables ({listing(data.data_vars)}) is a field of "
            f"{type(dynamics).__name__} ({listing(dynamics.fields)}). Rename those that are, or "
            "say what they measure with Observed."
        )
    return with_errors(data, names, error)


def with_errors(data: xr.Dataset, names: Sequence[str], error: Errors) -> list[Observed]:
    """The variables `names`, each with its `error`, or else the variable `<name>_error`."""
    # In a Dataset that was opened plainly, times and positions are often data variables.
    placing = [n for n, v in data.data_vars.items() if n not in names and role_of(n, v.attrs)]
    data = data.set_coords(placing)
    given: dict[str, Error] = {n: data[f"{n}_error"] for n in names if f"{n}_error" in data}
    if isinstance(error, Mapping):
        for name in error.keys() - set(names):
            raise SettingsError(
                f"{name!r} has an error but is not observed. {choices(name, names)}"
            )
        given |= error
    elif error is not None:
        units = {data[name].attrs.get("units") for name in names}
        if len(units) > 1:
            raise SettingsError(
                f"{listing(names)} differ in their units, so each needs its own error, by name."
            )
        given = dict.fromkeys(names, error)
    for name in names:
        if name not in given:
            raise SettingsError(
                f"The observations of {name!r} need an error: a deviation in their units, as in "
                f"error={{{name!r}: 1.0}}, or a variable called {name}_error."
            )
    return [Observed(data[name], given[name]) for name in names]
