"""The commands and their options. Each imports what it needs only when it runs."""

import gc
import logging
import sys
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

import mizzle
from mizzle.errors import MizzleError, SettingsError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"mizzle {mizzle.__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Inference on physics models of climate and weather."""


@app.command(context_settings={"allow_extra_args": True})
def calibrate(
    context: typer.Context,
    run: Annotated[
        str,
        typer.Argument(
            metavar="RUN",
            help="A TOML run file, or the name of a shipped one: cloud_advection or one_cloud.",
        ),
    ],
    obs: Annotated[
        list[str] | None,
        typer.Option(metavar="FILES", help="netCDF observations: files, or a pattern."),
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="The result. By default RUN_fit.nc.")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="auto, hmc, nuts, smc, svi, or any other of mz.infer's."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The same seed gives the same result.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change a key of the run file, as in inference.chains=128.",
        ),
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress.")] = False,
    traceback: Annotated[
        bool, typer.Option("--traceback", help="Show where an error came from.")
    ] = False,
) -> None:
    """Fit a model to observations, print the posterior and save it as netCDF."""
    try:
        from mizzle.cli.runfile import parse_assignment, read_run_file

        # The shell expands an unquoted pattern, which leaves all but the first file as extras.
        if context.args and not obs:
            raise SettingsError(
                f"Unexpected argument {context.args[0]}. Put --obs before the files."
            )
        changes: dict[str, Any] = dict(map(parse_assignment, assignments or ()))
        options = {
            "observations.files": obs and [*obs, *context.args],
            "output.path": out,
            "inference.method": method,
            "inference.seed": seed,
        }
        changes |= {key: value for key, value in options.items() if value not in (None, [])}
        settings = read_run_file(run, changes)

        calibration = _import_calibration()

        output = Path(settings.output.path or f"{Path(run).stem}_fit.nc")
        calibration.calibrate(settings, output, progress=not quiet)
    except Exception as error:
        if traceback:
            raise
        print(f"Error: {_explain(error)}", file=sys.stderr)
        raise typer.Exit(1) from None


def _import_calibration() -> ModuleType:
    # Sparing the libraries' objects from every collection, the last included, saves 0.4 s a run.
    gc.disable()
    from mizzle.cli import calibration

    gc.freeze()
    gc.enable()
    return calibration


def _explain(error: Exception) -> str:
    if isinstance(error, MizzleError):
        return str(error)
    from mizzle.execution.guard import users_line

    place = "" if isinstance(error, SyntaxError) else f" at {users_line(error)}"
    return f"{type(error).__name__}{place}: {error}"


def main() -> None:
    logging.basicConfig(format="Note: %(message)s")
    app()
