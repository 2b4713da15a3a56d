"""The commands and their options. Each imports what it needs only when it runs."""

import contextlib
import gc
import importlib
import logging
import sys
from collections.abc import Iterator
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


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


Assignments = Annotated[
    list[str] | None,
    _option("KEY=VALUE", "Change a key of the run file, as in inference.chains=128.", "--set"),
]
Traceback = Annotated[bool, typer.Option("--traceback", help="Show where an error came from.")]


def _add_command(name: str, module: str, summary: str) -> None:
    """A command that hands a run file to `mizzle.cli.<module>`."""

    @app.command(name, help=summary, context_settings={"allow_extra_args": True})
    def command(
        context: typer.Context,
        run: Annotated[
            str,
            typer.Argument(metavar="RUN", help="A TOML run file, or the name of a shipped one."),
        ],
        obs: Annotated[
            list[str] | None,
            _option("FILES", "Observations, as netCDF or CSV: files, or a pattern."),
        ] = None,
        out: Annotated[str | None, _option("FILE", "The result, as netCDF.")] = None,
        method: Annotated[
            str | None, _option("NAME", "The method of inference or analysis.")
        ] = None,
        seed: Annotated[int | None, _option("N", "The same seed gives the same result.")] = None,
        assignments: Assignments = None,
        quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress.")] = False,
        traceback: Traceback = False,
    ) -> None:
        with _explaining_errors(traceback):
            # The shell expands an unquoted pattern, which leaves all but the first file as extras.
            if context.args and not obs:
                raise SettingsError(
                    f"Unexpected argument {context.args[0]}. Put --obs before the files."
                )
            work = _import(module)
            from mizzle.cli.runfile import read_run_file

            schema = work.RunFile
            options = {
                "observations.files": obs and [*obs, *context.args],
                "output.path": out,
                schema.method_key: method,
                schema.seed_key: seed,
            }
            given = {key: value for key, value in options.items() if value not in (None, [])}
            run_file = read_run_file(run, _changes(assignments) | given, schema)
            output = Path(run_file.output.path or f"{Path(run).stem}_{schema.output_suffix}.nc")
            _run(work, run_file, output, progress=not quiet)


@app.command()
def init(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="A shipped run file, or your model as file.py:name."),
    ] = None,
    out: Annotated[str | None, _option("FILE", "The run file. By default NAME.toml.")] = None,
    traceback: Traceback = False,
) -> None:
    """Write a run file to start from, or list those that ship."""
    with _explaining_errors(traceback):
        starting = _import("starting")
        starting.start(name, out) if name else starting.list_shipped()


_add_command("calibrate", "calibration", "Fit a model to observations, and save the posterior.")
_add_command("simulate", "simulation", "Run a model forward, and save its fields.")
_add_command("emulate", "emulation", "Fit an emulator to a simulator's runs, and save it.")
_add_command("assimilate", "assimilation", "Cycle a model through observations.")


@app.command()
def inspect(
    files: Annotated[list[str], typer.Argument(metavar="FILES", help="netCDF or CSV files.")],
    assignments: Assignments = None,
    traceback: Traceback = False,
) -> None:
    """Show what is understood of some observations. That is axes, units, times and masks."""
    with _explaining_errors(traceback):
        _import("inspection").run(files, _changes(assignments))


@app.command()
def report(
    result: Annotated[str, typer.Argument(metavar="RESULT", help="A netCDF file of mizzle's.")],
    out: Annotated[str | None, _option("FILE", "The page. By default RESULT.html.")] = None,
    traceback: Traceback = False,
) -> None:
    """Write one page on a result, and on whether to trust it."""
    with _explaining_errors(traceback):
        page = out or f"{result.removesuffix('.nc')}.html"
        _, verdict = _import("report.page").write_report(result, page).verdict
        print(f"Wrote {page}. {verdict}.")


def _run(work: ModuleType, run_file: Any, output: Path, *, progress: bool) -> None:
    from mizzle.execution.checkpoints import Checkpoint, stopping_on_sigterm
    from mizzle.execution.snapshots import require_snapshot

    path = Path(run_file.checkpoint.path or output.with_name(f"{output.stem}.checkpoint.nc"))
    if path.resolve() == output.resolve():
        raise SettingsError(f"{output} cannot be both the output and the checkpoint.")
    if path.expanduser().exists():
        require_snapshot(path)  # It is removed at the end, even by a run that makes no use of it.
    options = repr(getattr(getattr(run_file, "model", None), "options", None))
    checkpoint = Checkpoint(path=path, every=run_file.checkpoint.every, keep=False, label=options)
    with stopping_on_sigterm(), run_file.cluster.open(run_file.device) as client:
        work.run(run_file, output, progress=progress, client=client, checkpoint=checkpoint)
    path.expanduser().unlink(missing_ok=True)


def _changes(assignments: list[str] | None) -> dict[str, Any]:
    from mizzle.cli.runfile import parse_assignment

    return dict(map(parse_assignment, assignments or ()))


def _import(module: str) -> ModuleType:
    # Sparing the libraries' objects from every collection, the last included, saves 0.4 s a run.
    gc.disable()
    try:
        return importlib.import_module(f"mizzle.cli.{module}")
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def _explaining_errors(traceback: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if traceback:
            raise
        print(f"Error: {_explain(error)}", file=sys.stderr)
        raise typer.Exit(1) from None


def _explain(error: Exception) -> str:
    if isinstance(error, MizzleError):
        return str(error)
    from mizzle.execution.guard import users_line

    place = "" if isinstance(error, SyntaxError) else f" at {users_line(error)}"
    return f"{type(error).__name__}{place}: {error}"


def main() -> None:
    logging.basicConfig(format="Note: %(message)s")
    app()
