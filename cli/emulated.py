"""`mizzle calibrate` through an emulator: one that is saved, or fitted to an ensemble first."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr
from pydantic import ConfigDict, Field, StrictInt

from mizzle import dist
from mizzle.cli.ensembles import EmulatorTable, EnsembleTable
from mizzle.cli.observations import ObservationsTable
from mizzle.cli.priors import read_distribution
from mizzle.errors import SettingsError
from mizzle.io.names import find_name, require_name
from mizzle.io.storage import replacing
from mizzle.settings import Settings

if TYPE_CHECKING:
    from mizzle.emulators.calibration import Calibration


class ErrorTable(Settings):
    """The arguments of `Error`. A `scale` that is text names a variable of the observations."""

    model_config = ConfigDict(title="An [error] or [discrepancy]")

    scale: float | str | None = None
    relative: float = 0.0
    length: float | dict[str, float] | None = None
    factor: dict[str, Any] | None = None


class NextRunsTable(Settings):
    model_config = ConfigDict(title="[next_runs]")

    runs: StrictInt = Field(ge=1)
    path: str = "next_runs.csv"

    def write(self, model: "Calibration", fit: xr.DataTree) -> None:
        design = model.next_runs(fit, self.runs)
        with replacing(self.path) as temporary:
            design.to_csv(temporary, index=False)
        print(f"Wrote {self.path} (the {self.runs} runs to make next).")


def input_files(ensemble: EnsembleTable | None, emulator: EmulatorTable) -> list[Path]:
    return [Path(emulator.file)] if emulator.file else ensemble.paths if ensemble else []


def build(
    ensemble: EnsembleTable | None,
    settings: EmulatorTable,
    table: ObservationsTable,
    priors: dict[str, dist.Distribution | float],
    errors: dict[str, dict[str, Any]],
    how: dict[str, Any],
) -> "Calibration":
    """`errors` has the tables [error] and [discrepancy], and `how` is for the emulator's fit."""
    from mizzle.emulators.calibration import Calibration
    from mizzle.emulators.fitting import fit_emulator
    from mizzle.emulators.storage import load_emulator

    options = settings.options()
    if (ensemble is None) == (settings.file is None):
        raise SettingsError(
            "Give either [ensemble], or a saved emulator as `file` under [emulator]."
        )
    data = table.open() if table.files or not table.values else xr.Dataset()
    stated = {kind: _errors(kind, entries, data) for kind, entries in errors.items()}
    if ensemble is not None:
        emulator = fit_emulator(*ensemble.read(), options, **how)
    else:
        emulator = load_emulator(str(settings.file), settings.device)
    found = {output.name: find_name(output.name, data) for output in emulator.outputs}
    names = table.sites or {output: name for output, name in found.items() if name}
    observations = {output: _variable(data, name) for output, name in names.items()}
    return Calibration(emulator, observations | table.values, priors, **stated)


def _variable(data: xr.Dataset, name: str) -> xr.DataArray:
    return data[require_name(name, data, "variable", "the observations")]


def _errors(kind: str, entries: dict[str, Any], data: xr.Dataset) -> Any:
    """One error for every output, or one for each that the table names."""
    from mizzle.emulators.uncertainty import Error

    def one(title: str, entry: Any) -> Error:
        table = ErrorTable(**entry) if isinstance(entry, dict) else ErrorTable(scale=entry)
        if table.scale is None and not table.relative and not table.factor:
            raise SettingsError(f"[{title}] needs a `scale`, a `relative` or a `factor`.")
        scale = _variable(data, table.scale) if isinstance(table.scale, str) else table.scale
        factor = table.factor and read_distribution(f"{title}.factor", table.factor)
        return Error(scale, table.relative, table.length, factor=factor or None)

    if entries.keys() & ErrorTable.model_fields.keys():
        return one(kind, entries)
    return {name: one(f"{kind}.{name}", entry) for name, entry in entries.items()} or None
