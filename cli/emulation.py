"""What `mizzle emulate` does with a run file."""

import functools
import inspect
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import ConfigDict, Field, StrictInt

import mizzle as mz
from mizzle.cli import ensembles
from mizzle.cli.ensembles import EmulatorTable, EnsembleTable, require_unused
from mizzle.cli.observations import ObservationsTable
from mizzle.cli.priors import read_priors
from mizzle.cli.runfile import BaseRunFile, ModelTable
from mizzle.cli.simulation import SimulationTable
from mizzle.cli.statistics import StatisticsTable
from mizzle.cli.user_code import bind, find_function
from mizzle.dynamics.base import Dynamics
from mizzle.emulators.designs import (
    Simulation,
    latin_hypercube,
    require_simulator,
    run_design,
    sobol_design,
)
from mizzle.emulators.fitting import fit_emulator
from mizzle.emulators.storage import to_tree
from mizzle.emulators.validation import validate
from mizzle.errors import SettingsError
from mizzle.execution.simulators import Simulator
from mizzle.settings import Settings


class DesignTable(Settings):
    model_config = ConfigDict(title="[design]")

    runs: StrictInt = 100
    method: Literal["latin_hypercube", "sobol"] = "latin_hypercube"
    # Fixed, so that the same command finds the runs that it has already made.
    seed: StrictInt = 0


class ValidationTable(Settings):
    model_config = ConfigDict(title="[validation]")

    folds: StrictInt | None = Field(default=None, ge=2)
    plot: str | None = None


class RunFile(BaseRunFile):
    path_keys: ClassVar[tuple[str, ...]] = (
        *BaseRunFile.path_keys,
        *ensembles.PATH_KEYS,
        "validation.plot",
    )
    seed_key: ClassVar[str] = "design.seed"
    method_key: ClassVar[str] = "design.method"
    output_suffix: ClassVar[str] = "emulator"

    emulator: EmulatorTable = Field(default_factory=EmulatorTable)
    validation: ValidationTable = Field(default_factory=ValidationTable)
    # Either runs that were already made,
    ensemble: EnsembleTable | None = None
    # or a simulator to run on a design.
    model: ModelTable | None = None
    design: DesignTable = Field(default_factory=DesignTable)
    priors: dict[str, dict[str, Any]] = Field(default_factory=dict)
    parameters: dict[str, float] = Field(default_factory=dict)
    simulation: SimulationTable | None = None
    statistics: StatisticsTable | None = None
    observations: ObservationsTable = Field(default_factory=ObservationsTable)

    @property
    def device(self) -> str:
        return self.emulator.device


def run(run_file: RunFile, output: Path, **how: Any) -> None:
    options, checks = run_file.emulator.options(), run_file.validation
    if (run_file.ensemble is None) == (run_file.model is None) or run_file.emulator.file:
        raise SettingsError(
            "Give either [ensemble], for runs that you have, or [model], to make some. "
            "`file` under [emulator] is for mizzle calibrate."
        )
    run_file.observations.check_output(output)
    if checks.plot:
        require_unused(Path(checks.plot), [output])
        if Path(checks.plot).suffix not in (".png", ".pdf", ".svg"):
            raise SettingsError(f"The plot must be a .png, .pdf or .svg, not {checks.plot}.")
    if run_file.ensemble is not None:
        files = run_file.observations.files or run_file.ensemble.files
        ensemble = run_file.ensemble.model_copy(update={"files": files})
        require_unused(output, ensemble.paths)
        design, runs = ensemble.read()
    else:
        design, runs = _make_runs(
            run_file, output.with_name(f"{output.stem}_runs.nc"), how.get("client")
        )
    emulator = fit_emulator(design, runs, options, **how)
    tree = to_tree(emulator)
    tree.attrs["run_file"] = run_file.model_dump_json()
    mz.save(tree, output)
    if emulator.regression is not None:
        validation = validate(emulator, folds=checks.folds)
        way = f"in {checks.folds} folds" if checks.folds else "one at a time"
        print(f"Runs left out {way}; coverage is of 95% intervals.\n{validation}")
        if checks.plot:
            Path(checks.plot).parent.mkdir(parents=True, exist_ok=True)
            mz.plots.validation(validation).savefig(checks.plot, dpi=150)
    print(
        f"Wrote {output} ({len(emulator.values)} runs of {len(emulator.inputs.names)} parameters)."
    )


def _make_runs(run_file: RunFile, path: Path, client: Any) -> tuple[Any, Any]:
    """They are saved before the fit, since they may have taken days."""
    run_file.observations.check_output(path)
    simulator, priors, units = _simulator(run_file)
    settings = run_file.design
    make = sobol_design if settings.method == "sobol" else latin_hypercube
    design = make(priors, settings.runs, seed=settings.seed)
    design.attrs["units"] = {name: units[name] for name in design if name in units}
    runs = run_design(simulator, design.assign(**run_file.parameters), client)
    mz.save(runs.assign_attrs(run_file=run_file.model_dump_json()), path)
    print(f"Wrote {path}.", flush=True)
    return design, runs


def _simulator(run_file: RunFile) -> tuple[Simulator, dict[str, Any], dict[str, str]]:
    """Also the priors, and any units that the parameters declare."""
    table, priors = run_file.model, read_priors(run_file.priors)
    assert table is not None
    for name in priors.keys() & run_file.parameters.keys():
        raise SettingsError(f"{name!r} has both a prior and a value under [parameters].")
    function = find_function(table.name)
    takes = inspect.signature(function).parameters
    if inspect.isfunction(function) and priors.keys() & takes.keys():
        return (
            mz.models.FunctionSimulator(functools.partial(function, **table.arguments)),
            priors,
            {},
        )
    observations = run_file.observations.open() if run_file.observations.files else None
    built = bind(function, table, observations=observations)()
    if not isinstance(built, Dynamics):
        return require_simulator(built), priors, {}
    units = {name: parameter.units for name, parameter in built.parameters.items()}
    declared = {n: p.prior for n, p in built.parameters.items() if n not in run_file.parameters}
    if run_file.statistics is not None:
        model = run_file.statistics.model(built, run_file.observations.open(), run_file.parameters)
        return model, {**model.priors, **priors}, units
    if (settings := run_file.simulation) is None:
        raise SettingsError(
            f"{table.name} steps in time, so it needs [simulation] or [statistics]."
        )
    others = settings.model_dump(exclude={"start", "duration", "every", "variables"})
    others["seed"] = run_file.design.seed if settings.seed is None else settings.seed
    times = settings.start + np.arange(0, settings.duration * (1 + 1e-9), settings.every)
    return (
        Simulation(built, times, settings.variables, options=others),
        {**declared, **priors},
        units,
    )
