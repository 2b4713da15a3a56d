"""Making the runs of a design, in a form that a checkpoint can hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

import mizzle
from mizzle.dynamics.base import Dynamics
from mizzle.emulators.tasks import Tasks, beside
from mizzle.errors import ModelError
from mizzle.execution.digest import digest
from mizzle.execution.driver import drive
from mizzle.execution.progress import Status
from mizzle.execution.random import Key
from mizzle.execution.simulators import RUN, Design, Simulator, as_table, label_runs

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class Simulation:
    """A `Dynamics` as a simulator, for `calibrate_emulate_sample` or for a design of your own.

    - `times`: when each run is recorded, as for `mz.simulate`.
    - `variables`: the fields to keep. By default all.
    - `params`: values for parameters that a design leaves out, in place of their defaults.
    - `options`: further arguments of `mz.simulate`, such as `initial`, `spin_up` and `seed`.
    """

    dynamics: Dynamics
    times: ArrayLike
    variables: Sequence[str] | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)

    def run(self, design: Design, *, client: "Client | None" = None) -> xr.Dataset:
        """One run for each row of `design`, along `run`, on the workers of any dask `client`.

        The parameters are coordinates, with their units. A run that blew up is NaN.
        """
        table, declared = as_table(design).copy(), self.dynamics.parameters
        stated = design.attrs.get("units") if isinstance(design, pd.DataFrame) else None
        for name in declared.keys() & table.keys():
            table[name].attrs.setdefault("units", (stated or {}).get(name, declared[name].units))
        runs = mizzle.simulate(
            self.dynamics,
            self.times,
            params={**self.params, **{str(name): column for name, column in table.items()}},
            variables=self.variables,
            client=client,
            **self.options,
        )
        failed = runs["failed"].astype(bool) if "failed" in runs else xr.DataArray(False)
        failed = failed.any([dim for dim in failed.dims if dim != RUN]).broadcast_like(runs[RUN])
        runs = runs.drop_vars("failed", errors="ignore").where(~failed).transpose(RUN, ...)
        return label_runs(runs, table, ["it blew up" if bad else "" for bad in failed.to_numpy()])


def require_simulator(simulator: object) -> Simulator:
    if not isinstance(simulator, Simulator):
        raise ModelError(
            f"{simulator!r} is not a simulator: it has no run(design). Wrap a function in "
            "mizzle.models.FunctionSimulator, and dynamics in mizzle.emulators.Simulation."
        )
    return simulator


@dataclass(frozen=True)
class _Made:
    count: int
    made: int = 0
    # Each is a Dataset's `to_dict`, made `_plain`.
    parts: tuple[Any, ...] = ()

    @property
    def done(self) -> bool:
        return self.made == self.count

    @property
    def status(self) -> Status:
        return Status("simulating", self.made / self.count, f"run {self.made} of {self.count}")


def make_runs(
    simulator: Simulator, design: pd.DataFrame, tasks: Tasks, key: Key, batch: int | None = None
) -> xr.Dataset:
    """The runs of `design`, `batch` at a time. After a resume, only those that are left are made.

    A `Simulation` with no seed takes one from `key`, and can also resume within a batch.
    """
    client = tasks.workers.client
    # A user's simulator need take a client only if there is one.
    how = {} if client is None else {"client": client}

    def step(state: _Made, key: Key) -> _Made:
        rows, chosen = design.iloc[state.made :].iloc[:batch], simulator
        with beside(tasks.journal.checkpoint, digest(rows.to_numpy())[:8]) as checkpoint:
            if isinstance(chosen, Simulation):
                options = {"seed": key.number % 2**31, "checkpoint": checkpoint, **chosen.options}
                chosen = replace(chosen, options=options)
            runs = chosen.run(rows, **how)
        if not isinstance(runs, xr.Dataset) or runs.sizes.get(RUN) != len(rows):
            raise ModelError(
                f"{type(simulator).__name__}.run must return a Dataset with a dimension {RUN!r}, "
                f"as long as the design ({len(rows)}). A run that failed is NaN."
            )
        part = _plain(runs.to_dict(data="array"))
        return _Made(state.count, state.made + len(rows), (*state.parts, part))

    parts = drive(step, _Made(len(design)), key, tasks.progress).parts
    return joined([xr.Dataset.from_dict(_restored(part)) for part in parts])


def joined(parts: Sequence[xr.Dataset]) -> xr.Dataset:
    """Runs end to end, numbered from zero."""
    runs = xr.concat(parts, RUN, "minimal", "minimal", "override", join="outer")
    return runs.assign_coords({RUN: np.arange(runs.sizes[RUN])})


class _Array(NamedTuple):
    """An array of text, dates or durations, since a checkpoint's own arrays hold numbers."""

    entries: list[Any]
    shape: tuple[int, ...]
    dtype: str
    calendar: str | None = None


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    if value is None or isinstance(value, str | int | float):
        return value
    if (array := np.asarray(value)).dtype.kind in "biufc":
        return array if array.ndim else array.item()
    if array.dtype.kind in "mM":
        return _Array(array.astype(np.int64).ravel().tolist(), array.shape, array.dtype.str)
    if calendar := array.size and getattr(array.flat[0], "calendar", None):
        return _Array([date.to_tuple()[:7] for date in array.flat], array.shape, "O", calendar)
    return _Array([str(entry) for entry in array.flat], array.shape, "U")


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _restored(entry) for name, entry in value.items()}
    if not isinstance(value, _Array):
        return value
    entries = value.entries
    if value.calendar:
        import cftime

        # Made from a number, a date has the subclass of its calendar, which xarray needs.
        kind = type(cftime.num2date(0, "days since 2000-01-01", value.calendar))
        entries = [kind(*parts) for parts in entries]
    return np.array(entries, value.dtype).reshape(value.shape)
