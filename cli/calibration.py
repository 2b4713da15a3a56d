"""What `mizzle calibrate` does with a run file."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import xarray as xr
from pydantic import ConfigDict, Field, PositiveInt, StrictInt

import mizzle as mz
from mizzle import dist
from mizzle.cli import emulated
from mizzle.cli.ensembles import PATH_KEYS, EmulatorTable, EnsembleTable, require_unused
from mizzle.cli.observations import ObservationsTable
from mizzle.cli.overview import overview
from mizzle.cli.priors import read_priors
from mizzle.cli.runfile import BaseRunFile, ModelTable
from mizzle.cli.statistics import StatisticsTable
from mizzle.cli.sweep import SweepTable
from mizzle.cli.trajectory import TrajectoryTable
from mizzle.cli.user_code import bind, find_function
from mizzle.dynamics.base import Dynamics
from mizzle.errors import ConvergenceWarning, SettingsError
from mizzle.inference.choice import parse_method
from mizzle.io.names import require_name
from mizzle.program.run import Model
from mizzle.program.tracing import unwrap_builder
from mizzle.settings import Settings

if TYPE_CHECKING:
    from mizzle.emulators.calibration import Calibration


class InferenceTable(Settings):
    """Keys beyond these are the method's own settings, which the method checks."""

    model_config = ConfigDict(title="[inference]", extra="allow")

    method: str = "auto"
    seed: StrictInt | None = None
    device: str = "cpu"
    dtype: str = "float64"
    memory: PositiveInt | None = None
    compile: bool | None = None
    log_likelihood: bool = False
    predictive: bool = True
    predictions: PositiveInt | None = None


class RunFile(BaseRunFile):
    code_keys: ClassVar[tuple[str, ...]] = ("model.name", "inference.guide")
    path_keys: ClassVar[tuple[str, ...]] = (*BaseRunFile.path_keys, *PATH_KEYS, "next_runs.path")

    observations: ObservationsTable = Field(default_factory=ObservationsTable)
    priors: dict[str, dict[str, Any]] = Field(default_factory=dict)
    # These are for a model that is a Dynamics.
    parameters: dict[str, float] = Field(default_factory=dict)
    trajectory: TrajectoryTable = Field(default_factory=TrajectoryTable)
    statistics: StatisticsTable | None = None
    sweep: SweepTable | None = None
    # These take the place of a model, to calibrate through an emulator.
    ensemble: EnsembleTable | None = None
    emulator: EmulatorTable = Field(default_factory=EmulatorTable)
    error: dict[str, Any] = Field(default_factory=dict)
    discrepancy: dict[str, Any] = Field(default_factory=dict)
    next_runs: emulated.NextRunsTable | None = None
    inference: InferenceTable = Field(default_factory=InferenceTable)


_MOST_ROWS = 60
_EMULATED = {"ensemble", "emulator", "error", "discrepancy", "next_runs"}
_OF_ONE_FIT = {"memory", "compile", "log_likelihood", "predictive", "predictions"}


def run(run_file: RunFile, output: Path, **how: Any) -> None:
    """Fit, save and report. All that can be checked is checked before the fit starts."""
    options, settings = run_file.inference, dict(run_file.inference.model_extra or {})
    if ".py:" in str(settings.get("guide")):
        settings["guide"] = find_function(settings["guide"])
    method, priors = parse_method(options.method, settings), read_priors(run_file.priors)
    run_file.observations.check_output(output)
    _check_tables(run_file)

    def fit_by(infer: Callable[..., xr.DataTree]) -> xr.DataTree:
        own = options.model_dump(exclude={"method", "predictions", *settings}, exclude_unset=True)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fit = infer(method, **how, **own)
        fit.attrs["run_file"] = run_file.model_dump_json()
        mz.save(fit, output)
        _report(fit, output)
        return fit

    if run_file.model is None:
        from mizzle.emulators.tasks import beside

        with beside(how.get("checkpoint"), "emulator") as earlier:
            calibration = _through_emulator(run_file, priors, output, how | {"checkpoint": earlier})
            fit = fit_by(calibration.infer)
        if run_file.next_runs:
            run_file.next_runs.write(calibration, fit)
    elif run_file.sweep is not None:
        build = functools.partial(_build_model, run_file, run_file.model, priors)
        fit = fit_by(functools.partial(run_file.sweep.run, build, run_file.observations))
    else:
        model = _build_model(run_file, run_file.model, priors)
        fit = fit_by(functools.partial(mz.infer, model))
        if draws := options.predictions:
            # The fit is saved first, as each of these may be a run of a simulator.
            same = options.model_dump(include={"device", "dtype", "memory"})
            mz.save(mz.predict(model, fit, draws=draws, seed=fit.attrs["seed"], **same), output)
    if problems := fit.attrs["problems"]:
        print(f"\nWARNING: this fit should not be trusted.\n{problems}", file=sys.stderr)


def _report(fit: xr.DataTree, output: Path) -> None:
    table, left_out = overview(fit["posterior"].to_dataset(), fit.attrs, _MOST_ROWS)
    print(f"{table.to_string()}\n{left_out}".rstrip())
    print(f"Wrote {output} (method {fit.attrs['method']}, seed {fit.attrs['seed']}).", flush=True)


def _check_tables(run_file: RunFile) -> None:
    """Refuse those that do not go together, which would otherwise be ignored."""
    given, keys = run_file.model_fields_set, run_file.inference.model_fields_set
    if run_file.model is None:
        if not given & {"ensemble", "emulator"}:
            raise SettingsError(
                "The run file needs the setting 'model', or an [ensemble] or [emulator]."
            )
        for name in sorted(given & {"sweep", "statistics", "trajectory"}):
            raise SettingsError(f"[{name}] needs a [model], and does not work through an emulator.")
        if "predictions" in keys:
            raise SettingsError("A fit through an emulator makes its own predictions.")
    elif extra := sorted(given & _EMULATED):
        raise SettingsError(f"[{extra[0]}] is for calibration through an emulator, not a [model].")
    elif {"statistics", "trajectory"} <= given:
        raise SettingsError("Give [statistics] or [trajectory], not both.")
    elif run_file.sweep and (extra := sorted(keys & _OF_ONE_FIT)):
        raise SettingsError(f"A [sweep] cannot take inference.{extra[0]}.")


def _through_emulator(
    run_file: RunFile, priors: dict[str, dist.Distribution], output: Path, how: dict[str, Any]
) -> "Calibration":
    inputs = emulated.input_files(run_file.ensemble, run_file.emulator)
    require_unused(output, inputs)
    if run_file.next_runs:
        run_file.observations.check_output(Path(run_file.next_runs.path))
        require_unused(Path(run_file.next_runs.path), [*inputs, output])
    return emulated.build(
        run_file.ensemble,
        run_file.emulator,
        run_file.observations,
        {**priors, **run_file.parameters},
        {"error": run_file.error, "discrepancy": run_file.discrepancy},
        how,
    )


def _build_model(
    run_file: RunFile,
    named: ModelTable,
    priors: dict[str, dist.Distribution],
    observations: xr.Dataset | None = None,
) -> Model:
    """Bind the options and the data. A function that returns a model stands for that model."""
    table, function = run_file.observations, find_function(named.name)
    takes = inspect.signature(function).parameters
    needs_files = "observations" in takes or table.sites or table.variables
    if observations is None and (table.files or needs_files):
        observations = table.open()
    model: Model = bind(function, named, observations=observations, priors=priors)
    built = unwrap_builder(model)
    if isinstance(built, Dynamics):
        if table.values:
            raise SettingsError(
                f"{named.name} steps in time, so its observations are files. To fix a parameter, "
                "put it under [parameters] and not [observations.values]."
            )
        data = table.open() if observations is None else observations
        renamed = {site: _variable(data, name) for site, name in table.sites.items()}
        fitted_to = run_file.statistics or run_file.trajectory
        model = fitted_to.model(built, data.assign(renamed), run_file.parameters)
    elif extra := sorted(run_file.model_fields_set & {"parameters", "trajectory", "statistics"}):
        raise SettingsError(
            f"[{extra[0]}] is for a model that steps in time, which {named.name} is not. Fix a "
            "site under [observations.values], or change it under [priors]."
        )
    else:
        model = mz.condition(built, table.values) if table.values else built
        if observations is not None and table.sites:
            sites = {site: _variable(observations, name) for site, name in table.sites.items()}
            model = mz.condition(model, sites)
        elif observations is not None and "observations" not in takes:
            model = mz.condition(model, observations)
    return mz.with_priors(model, priors) if priors and "priors" not in takes else model


def _variable(observations: xr.Dataset, name: str) -> xr.DataArray:
    return observations[require_name(name, observations, "variable", "the observations")]
