"""Run files: their schema, where they are found, and changes from the command line."""

import glob
import tomllib
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, ClassVar, TypeVar, get_args

from pydantic import ConfigDict, Field, model_serializer

from mizzle.cli.cluster import ClusterTable
from mizzle.errors import SettingsError, choices
from mizzle.settings import Settings

# A table that shows which command a run file is for. The first that the file has decides.
_COMMANDS = {
    **dict.fromkeys(["inference", "error", "discrepancy", "trajectory", "sweep"], "calibrate"),
    **dict.fromkeys(["design", "validation", "ensemble"], "emulate"),
    **dict.fromkeys(["assimilation", "twin", "members"], "assimilate"),
    "simulation": "simulate",
}
# An output with such a name is a slip, and might replace the user's own work.
_NOT_NETCDF = {".csv", ".tsv", ".txt", ".toml", ".py", ".nml", ".json", ".html", ".png", ".pdf"}


class ModelTable(Settings):
    model_config = ConfigDict(title="[model]")

    name: str
    options: dict[str, Any] = Field(default_factory=dict)
    # Options that are paths, which are relative to the run file.
    paths: dict[str, str | list[str]] = Field(default_factory=dict)

    @property
    def arguments(self) -> dict[str, Any]:
        return {**self.options, **self.paths}


class OutputTable(Settings):
    model_config = ConfigDict(title="[output]")

    path: str | None = None


class CheckpointTable(Settings):
    model_config = ConfigDict(title="[checkpoint]")

    # By default, beside the output.
    path: str | None = None
    every: float = Field(default=60.0, ge=0)


class BaseRunFile(Settings):
    """Each command adds its own tables."""

    model_config = ConfigDict(title="The run file")

    # The dotted keys that hold paths, or tables of them. Under `code_keys`, only 'file.py:name' is.
    path_keys: ClassVar[tuple[str, ...]] = ("model.paths", "observations.files", "output.path")
    code_keys: ClassVar[tuple[str, ...]] = ("model.name",)
    # The keys that --seed and --method set.
    seed_key: ClassVar[str] = "inference.seed"
    method_key: ClassVar[str] = "inference.method"
    # Without a path, the output is RUN_<suffix>.nc.
    output_suffix: ClassVar[str] = "fit"

    # Neither is recorded in a result. A cluster's set-up lines may hold secrets.
    cluster: ClusterTable = Field(default_factory=ClusterTable, exclude=True)
    checkpoint: CheckpointTable = Field(default_factory=CheckpointTable, exclude=True)
    output: OutputTable = Field(default_factory=OutputTable)
    model: ModelTable | None = None

    @model_serializer(mode="wrap")
    def _tables_in_use(self, serialize: Any) -> dict[str, Any]:
        """A result must not record the defaults of an emulator, say, that had no part in it."""
        used = {*self.model_fields_set, self.seed_key.partition(".")[0]}
        return {name: table for name, table in serialize(self).items() if name in used}

    def output_path(self, run: str) -> Path:
        """Where the result of the run file called `run` goes."""
        from mizzle.cli.ensembles import require_unused  # Too slow for `mizzle init` to import.

        path = Path(self.output.path or f"{Path(run).stem}_{self.output_suffix}.nc").expanduser()
        if path.is_dir() or (self.output.path or "").endswith("/"):
            raise SettingsError(f"The output {path} is a folder. Name a file in it.")
        if path.suffix.lower() in _NOT_NETCDF:
            raise SettingsError(f"The result is netCDF, so give it a name in .nc, not {path}.")
        for given in (self.model.paths if self.model else {}).values():
            require_unused(path, list(map(Path, [given] if isinstance(given, str) else given)))
        return path

    @property
    def device(self) -> str:
        """It stands in the table that holds the seed."""
        return str(getattr(getattr(self, self.seed_key.partition(".")[0]), "device", "cpu"))


Schema = TypeVar("Schema", bound=BaseRunFile)


def read_run_file(run: str, changes: dict[str, Any], schema: type[Schema]) -> Schema:
    """The TOML file `run`, or the shipped one of that name, with `changes` to its dotted keys.

    Paths in a file are relative to that file, and paths in `changes` to the working folder.
    """
    path, shipped = Path(run).expanduser(), shipped_run_files()
    if not path.is_file() and Path(f"{path}.toml").is_file():
        path = Path(f"{path}.toml")  # The user's own copy comes before a shipped one.
    if run.endswith(".py") or (".py:" in run and not path.is_file()):
        raise SettingsError(f"{run} is code, not a run file. `mizzle init {run}` writes one.")
    if not path.is_file() and run.removesuffix(".toml") not in shipped:
        raise SettingsError(
            f"There is no run file {run}, and none ships by that name. {choices(run, shipped)}"
        )
    source = path if path.is_file() else shipped[run.removesuffix(".toml")]
    try:
        tables = tomllib.loads(source.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read {run} as TOML in UTF-8: {error}") from None
    if path.is_file():
        _anchor_paths(tables, path.parent, schema)
    for name, command in _COMMANDS.items():
        if name in tables and name not in schema.model_fields:
            raise SettingsError(f"{run} has the table [{name}], which is for `mizzle {command}`.")
    for key, value in changes.items():
        *parents, last = key.split(".")
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise SettingsError(f"Cannot set {key}: {parent} is not a table.")
        table[last] = value
    for key in tables.keys() - schema.model_fields.keys():
        _refuse_if_misplaced(key, schema)
    return schema(**tables)


def _refuse_if_misplaced(key: str, schema: type[BaseRunFile]) -> None:
    """Such as a `seed` that stands above every table. The command's main table comes first."""
    for name in (schema.seed_key.partition(".")[0], *schema.model_fields):
        kind = schema.model_fields[name].annotation
        if any(key in getattr(own, "model_fields", ()) for own in (kind, *get_args(kind))):
            raise SettingsError(f"{key} belongs under [{name}]. With --set, it is {name}.{key}.")


def shipped_run_files() -> dict[str, Traversable]:
    entries = sorted(resources.files("mizzle.configs").iterdir(), key=lambda entry: entry.name)
    return {e.name.removesuffix(".toml"): e for e in entries if e.name.endswith(".toml")}


def _anchor_paths(tables: dict[str, Any], folder: Path, schema: type[BaseRunFile]) -> None:
    def anchored(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [anchored(item, key) for item in value]
        if isinstance(value, dict):
            return {name: anchored(item, key) for name, item in value.items()}
        if not isinstance(value, str) or (key in schema.code_keys and ".py:" not in value):
            return value
        path = Path(value).expanduser()
        is_pattern = key.endswith(".files") and glob.escape(value) != value
        if is_pattern and not (folder / path).exists():
            return str(Path(glob.escape(str(folder))) / path)
        return str(folder / path)

    for key in {*schema.path_keys, *schema.code_keys, *ClusterTable.path_keys, "checkpoint.path"}:
        *parents, last = key.split(".")
        table: Any = tables
        for parent in parents:
            table = table.get(parent) if isinstance(table, dict) else None
        if isinstance(table, dict) and last in table:
            table[last] = anchored(table[last], key)


def parse_assignment(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is TOML or else plain text."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise SettingsError(f"--set takes KEY=VALUE, as in inference.method=hmc, not {text!r}.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()
