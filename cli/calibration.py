"""What `mizzle calibrate` does with a run file."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xarray as xr

import mizzle as mz
from mizzle import dist
from mizzle.cli.runfile import RunFile
from mizzle.cli.user_code import find_function
from mizzle.errors import ConvergenceWarning, DataError, SettingsError, choices
from mizzle.inference.choice import parse_method
from mizzle.io.observations import find_files
from mizzle.io.storage import check_writable
from mizzle.program.run import Model
from mizzle.program.tracing import unwrap_builder


def calibrate(run: RunFile, output: Path, *, progress: bool) -> None:
    """Fit, save and report. All that can be checked is checked before the fit starts."""
    options, settings = run.inference, dict(run.inference.model_extra or {})
    if ".py:" in str(settings.get("guide")):
        settings["guide"] = find_function(settings["guide"])
    method = parse_method(options.method, settings)
    priors = {site: _prior(site, table) for site, table in run.priors.items()}
    function = find_function(run.model.name)
    files = find_files(run.observations.files) if run.observations.files else []
    if check_writable(output) in [file.resolve() for file in files]:
        raise SettingsError(
            f"The output {output} is also an observation file. Choose another name."
        )

    model = _build_model(function, run, files)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fit = mz.infer(
            mz.with_priors(model, priors) if priors else model,
            method,
            seed=options.seed,
            device=options.device,
            dtype=options.dtype,
            progress=progress,
        )
        fit.attrs["run_file"] = run.model_dump_json()
        mz.save(fit, output)
        table = mz.summary(fit)
    print(table.to_string(float_format="{:.5g}".format, max_rows=60, na_rep="-"))
    print(f"Wrote {output} (method {fit.attrs['method']}, seed {fit.attrs['seed']}).", flush=True)
    if fit.attrs["problems"]:
        print(
            f"\nWARNING: this fit should not be trusted.\n{fit.attrs['problems']}", file=sys.stderr
        )


def _build_model(function: Callable[..., Any], run: RunFile, files: list[Path]) -> Model:
    """Bind the options and the data. A function that returns a model stands for that model."""
    table, arguments = run.observations, dict(run.model.options)
    signature = inspect.signature(function)
    takes_observations = "observations" in signature.parameters
    if not files and (takes_observations or table.sites or table.variables):
        raise SettingsError(
            "The model needs observations. Give --obs FILES, or `files` under [observations]."
        )
    observations = mz.open_observations(files, table.variables, table.units) if files else None
    if takes_observations:
        arguments["observations"] = observations
    _check_arguments(signature, arguments, run.model.name)

    model: Model = functools.partial(function, **arguments)
    if takes_observations:
        model = unwrap_builder(model)
    if table.values:
        model = mz.condition(model, table.values)
    if observations is not None and table.sites:
        return mz.condition(
            model, {site: _variable(observations, name) for site, name in table.sites.items()}
        )
    if observations is not None and not takes_observations:
        return mz.condition(model, observations)
    return model


def _check_arguments(signature: inspect.Signature, arguments: dict[str, Any], model: str) -> None:
    parameters = signature.parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in arguments.keys() - parameters.keys():
            known = [option for option in parameters if option != "observations"]
            raise SettingsError(f"Model {model} has no option {name!r}. {choices(name, known)}")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise SettingsError(f"Model {model} is {error}. Give it under [model.options].") from None


def _variable(observations: xr.Dataset, name: str) -> xr.DataArray:
    if name not in observations:
        raise DataError(
            f"The observations have no variable {name!r}. {choices(name, observations)}"
        )
    return observations[name]


def _prior(site: str, table: dict[str, Any]) -> dist.Distribution:
    arguments = dict(table)
    name = str(arguments.pop("distribution", ""))
    known = [entry for entry in dist.__all__ if entry[0].isupper() and entry != "Distribution"]
    if name not in known:
        raise SettingsError(
            f"[priors.{site}] needs a `distribution`, not {name!r}. {choices(name, known)}"
        )
    kind = getattr(dist, name)
    try:
        return kind(**arguments)  # type: ignore[no-any-return]
    except TypeError:
        raise SettingsError(
            f"[priors.{site}] gives {', '.join(arguments) or 'nothing'}, but {name} takes "
            f"{', '.join(inspect.signature(kind).parameters)}."
        ) from None
