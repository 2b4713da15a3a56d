"""The commands and their options. Each imports what it needs only when it runs."""

import contextlib
import gc
import importlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

import mizzle
from mizzle.errors import MizzleError, SettingsError

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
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
    """An option with no `text` is not listed."""
    return typer.Option(*names, metavar=metavar, help=text, hidden=not text)


Traceback = Annotated[bool, typer.Option("--traceback", help="Show where an error came from.")]


def _add_command(
    name: str, module: str, summary: str, *, files: str, methods: str, example: str
) -> None:
    """A command that hands a run file to `mizzle.cli.<module>`. The keywords are for its help."""

    @app.command(name, help=summary, context_settings={"allow_extra_args": True})
    def command(
        context: typer.Context,
        run: Annotated[
            str,
            typer.Argument(metavar="RUN", help="A TOML run file, or one that `mizzle init` lists."),
        ],
        obs: Annotated[
            list[str] | None, _option("FILES", f"{files}: netCDF or CSV files, or a pattern.")
        ] = None,
        out: Annotated[str | None, _option("FILE", "The result, as netCDF.")] = None,
        method: Annotated[str | None, _option("NAME", methods)] = None,
        seed: Annotated[int | None, _option("N", "The same seed gives the same result.")] = None,
        assignments: Annotated[
            list[str] | None,
            _option("KEY=VALUE", f"Change a key of the run file, as in {example}.", "--set"),
        ] = None,
        quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress.")] = False,
        traceback: Traceback = False,
    ) -> None:
        with _explaining_errors(traceback):
            # The shell expands an unquoted pattern, which leaves all but the first file as extras.
            if context.args and not obs:
                raise SettingsError(
                    f"Unexpected argument {context.args[0]}. Put --obs before files, and --set "
                    "before each KEY=VALUE."
                )
            if method and not methods:
                raise SettingsError(f"mizzle {name} has no --method.")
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
            _run(work, run_file, run_file.output_path(run), progress=not quiet)


@app.command()
def init(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="A shipped run file, or your model as file.py:name."),
    ] = None,
    out: Annotated[str | None, _option("FILE", "The run file. By default NAME.toml.")] = None,
    command: Annotated[
        str | None,
        _option("COMMAND", "For your model: calibrate, simulate, emulate or assimilate.", "--for"),
    ] = None,
    traceback: Traceback = False,
) -> None:
    """Write a run file to start from, or list those that ship."""
    with _explaining_errors(traceback):
        starting = _import("starting")
        starting.start(name, out, command) if name else starting.list_shipped()


_add_command(
    "calibrate",
    "calibration",
    "Fit a model to observations, and save the posterior.",
    files="Observations",
    methods="The method of inference, such as auto, smc, hmc or svi.",
    example="inference.ess=4000",
)
_add_command(
    "simulate",
    "simulation",
    "Run a model forward, and save its fields.",
    files="The state to start from",
    methods="",
    example="simulation.members=20",
)
_add_command(
    "emulate",
    "emulation",
    "Fit an emulator to a simulator's runs, and save it.",
    files="The outputs of the runs",
    methods="The design: latin_hypercube or sobol.",
    example="design.runs=200",
)
_add_command(
    "assimilate",
    "assimilation",
    "Cycle a model through observations.",
    files="Observations",
    methods="The method of analysis, such as letkf or etkf.",
    example="assimilation.members=40",
)


@app.command()
def inspect(
    files: Annotated[list[str], typer.Argument(metavar="FILES", help="netCDF or CSV files.")],
    assignments: Annotated[
        list[str] | None,
        _option("KEY=VALUE", "A key of [observations], as in units.x=km.", "--set"),
    ] = None,
    traceback: Traceback = False,
) -> None:
    """Show the axes, units, times and masks found in observations."""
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
        verdict = _import("report.page").write_report(result, page)
        print(f"Wrote {page}. {verdict}.")


def _run(work: ModuleType, run_file: Any, output: Path, *, progress: bool) -> None:
    from mizzle.execution.checkpoints import Checkpoint
    from mizzle.execution.signals import stopping_on_sigterm
    from mizzle.execution.snapshots import require_snapshot

    default = output.with_name(f"{output.stem}.checkpoint.nc")
    path = Path(run_file.checkpoint.path or default).expanduser()
    if path.resolve() == output.resolve():
        raise SettingsError(f"{output} cannot be both the output and the checkpoint.")
    if path.exists():
        require_snapshot(path)  # It is removed at the end, even by a run that makes no use of it.
    options = repr(run_file.model and run_file.model.options)
    checkpoint = Checkpoint(path=path, every=run_file.checkpoint.every, keep=False, label=options)
    with stopping_on_sigterm(), run_file.cluster.open(run_file.device) as client:
        work.run(run_file, output, progress=progress, client=client, checkpoint=checkpoint)
    path.unlink(missing_ok=True)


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


class _Once(logging.Filter):
    """Passes each note once, though every item of a sweep may give it."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        return is_new


def _format_warning(message: Warning | str, category: type[Warning], *place: Any) -> str:
    """A warning of mizzle's is about the run, and any other about the line that it came from."""
    is_ours = category.__module__.startswith("mizzle.")
    return f"Warning: {message}" + f" ({place[0]}, line {place[1]})" * (not is_ours) + "\n"


def main() -> None:
    logging.basicConfig(format="Note: %(message)s")
    logging.root.handlers[0].addFilter(_Once())
    warnings.formatwarning = _format_warning  # type: ignore[assignment]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A station's name must not end a run in a locale that lacks its letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    app()
