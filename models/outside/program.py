"""A program as a simulator: parameters go in through its input files, and outputs are read back."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import xarray as xr

from mizzle.errors import DataError, SettingsError, choices, listing
from mizzle.execution.digest import digest
from mizzle.io.storage import PathLike
from mizzle.models.outside.base import OutsideSimulator
from mizzle.models.outside.batches import Launch, Paths
from mizzle.models.outside.digests import file_digest, size_and_date
from mizzle.models.outside.outcomes import Failure, Outcome, Output, Values
from mizzle.models.outside.processes import Ending, ProcessGroups
from mizzle.models.outside.reading import read_output
from mizzle.models.outside.surroundings import Clues, module_file, words_in
from mizzle.models.outside.templates import PLACEHOLDER, Template, name_in_run, read_templates

_LOGS = ("stdout.log", "stderr.log")


class ProgramSimulator(OutsideSimulator):
    """Runs `command` in a new folder for each set of parameters, and reads `output` from it.

    `command` is a program, or a list of a program and its arguments; no shell reads it. Each
    `template` is copied into the folder with the parameters written in: at each {{name}}, or as
    the value of a Fortran namelist's variable. `inputs` are copied as they are, and `stdin` names
    one of these files as the program's standard input. `output` is netCDF or CSV, of which
    `variables` are kept, and a CSV's column `index` labels its rows. Or `read` takes the output's
    path, and returns an array, a dict or a Dataset.

    A run fails if it exits with an error, passes `time_limit` seconds or leaves no usable output.
    `workers` runs go at once. Runs are kept in `folder`, and `retry_failed` makes the failed ones
    again. They are reused until the program, a template, an input, a file that the program opens
    or one in `watch` changes.
    """

    def __init__(
        self,
        command: Paths,
        template: Paths,
        output: str,
        *,
        folder: PathLike = "runs",
        inputs: Paths = (),
        stdin: str | None = None,
        variables: Sequence[str] | None = None,
        index: str | None = None,
        read: Callable[[Path], Any] | None = None,
        time_limit: float | None = None,
        workers: int = 1,
        watch: Paths = (),
        retry_failed: bool = False,
    ) -> None:
        super().__init__(folder, time_limit, workers, watch, retry_failed)
        self.template = self._existing(template, "template")
        self.inputs = self._existing(inputs, "inputs")
        self.output, self.stdin, self.index, self.read = os.fspath(output), stdin, index, read
        self.variables = [variables] if isinstance(variables, str) else variables
        self._templates: list[Template] = []
        self._project = f"{Path(folder).expanduser().resolve().parent}/"

        placed = [*map(name_in_run, self.template), *(path.name for path in self.inputs)]
        if not self.template or not all(path.is_file() for path in self.template):
            raise SettingsError("`template` must name one file or several.")
        if len({*placed, *_LOGS}) < len(placed) + len(_LOGS):
            raise SettingsError(
                f"Two of a run's files have one name: {listing([*placed, *_LOGS])}."
            )
        if stdin is not None and stdin not in placed:
            raise SettingsError(f"`stdin` is no file of a run. {choices(stdin, placed)}")
        if Path(self.output).is_absolute() or ".." in Path(self.output).parts:
            raise SettingsError(
                f"`output` is {self.output}, which all runs would share. Have the program write "
                "into its working folder, and give the file's name there."
            )
        self._in_run = {*placed, *Path(self.output).parts[:1], *_LOGS}
        self.command = _anchored(command, self._in_run)

    def _prepare(self, example: Values) -> tuple[str, Clues]:
        own = [Path(self.command[0]), *self.template, *self.inputs]
        # Only names and contents count, so that a project can move and keep its runs.
        words = [word.replace(self._project, "") for word in self.command]
        try:
            self._templates = read_templates(self.template, example)
            for template in self._templates:
                template.filled(example)
            words += [self.stdin or "", self.output, *(p.name + file_digest(p) for p in own)]
        except OSError as error:
            raise DataError(f"Cannot read the simulator's files: {error}") from error
        named = words_in("\n".join(self.command[1:]))
        if "-m" in self.command[:-1]:
            module = self.command[self.command.index("-m") + 1]
            named |= {*module.split("."), "__main__.py", f"{module.rpartition('.')[2]}.py"}
            own += filter(None, [module_file(module.partition(".")[0])])
        return digest(words), Clues(named, {*own, own[0].resolve()}, self._in_run)

    @contextlib.contextmanager
    def _launcher(self, groups: ProcessGroups) -> Iterator[Launch]:
        yield partial(self._launch, groups)

    def _launch(
        self, groups: ProcessGroups, values: Values, folder: Path | None
    ) -> tuple[Ending, None]:
        assert folder is not None
        copies = self._furnish(folder, values)
        with (
            (folder / self.stdin if self.stdin else Path(os.devnull)).open("rb") as stdin,
            (folder / _LOGS[0]).open("wb") as stdout,
            (folder / _LOGS[1]).open("wb") as stderr,
        ):
            try:
                process = subprocess.Popen(
                    self.command,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    cwd=folder,
                    env={**os.environ, "PWD": str(folder)},
                    start_new_session=True,
                )
            except OSError as error:
                raise SettingsError(f"Cannot start {self.command[0]}: {error.strerror}.") from None
        try:
            groups.add(process.pid)
            with groups.time_limit(process.pid, self.time_limit) as late:
                status = process.wait()
        finally:
            groups.kill(process.pid)
            process.wait()
        # Thousands of copies of the same inputs would fill the disk.
        for copy, state in copies.items():
            if copy.is_file() and size_and_date(copy) == state:
                copy.unlink()
        return Ending.late(self.time_limit) if late.is_set() else Ending.of(status), None

    def _furnish(self, folder: Path, values: Values) -> dict[Path, str]:
        """Fill a run's folder. Inputs are copies, not links, since a program may write to them."""
        for path in self.inputs:
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, folder / path.name)
        output = folder / self.output
        output.parent.mkdir(parents=True, exist_ok=True)
        if output.is_file():
            output.unlink()  # An old one among the inputs would pass for this run's.
        copies = {p: size_and_date(p) for p in folder.rglob("*") if self.inputs and p.is_file()}
        for template in self._templates:
            (folder / template.name).write_bytes(template.filled(values))
        return copies

    def _read(self, folder: Path) -> Outcome:
        path = folder / self.output
        if not path.exists():
            return Failure(f"wrote no {self.output}")
        try:
            return Output.of((self.read or self._open)(path))
        except Exception as error:
            # The reader's advice is about options that only observations have.
            cause = str(error).split(". ")[0] if isinstance(error, DataError) else repr(error)
            return Failure(f"wrote an output that cannot be read: {cause}")

    def _open(self, path: Path) -> xr.Dataset:
        return read_output(path, self.variables, self.index)


def _anchored(command: Paths, in_run: set[str]) -> list[str]:
    """`command` with absolute paths, so that it means the same from inside a run's folder."""
    words = [command] if isinstance(command, str | os.PathLike) else command
    first, *arguments = [str(word) for word in words] or [""]
    if any(map(PLACEHOLDER.search, (first, *arguments))):
        raise SettingsError("Parameters go into the template, never into the command.")
    here = Path(first).expanduser().absolute()
    program = str(here) if here.is_file() else shutil.which(first)
    if program is None:
        hint = " Give a command with arguments as a list." if " " in first else ""
        raise SettingsError(f"There is no program {first!r}.{hint}")
    if not os.access(program, os.X_OK):
        raise SettingsError(
            f"{program} is not executable. Use chmod +x, or put its interpreter before it."
        )

    def anchored(word: str) -> str:
        option, equals, value = word.partition("=")
        if equals and not os.path.isfile(word):  # noqa: PTH113
            return f"{option}={anchored(value)}"
        ours = os.path.isfile(word) and Path(word).parts[0] not in in_run  # noqa: PTH113
        return str(Path(word).absolute()) if ours else word

    return [str(Path(program).absolute()), *map(anchored, arguments)]
