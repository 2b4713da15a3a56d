"""Run files: their schema, where they are found, and changes from the command line."""

import glob
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field, StrictInt, field_validator

from mizzle.errors import SettingsError, choices
from mizzle.settings import Settings


class ModelTable(Settings):
    model_config = ConfigDict(title="[model]")

    name: str
    options: dict[str, Any] = Field(default_factory=dict)


class ObservationsTable(Settings):
    model_config = ConfigDict(title="[observations]")

    files: list[str] = Field(default_factory=list)
    variables: list[str] | None = None
    units: dict[str, str] = Field(default_factory=dict)
    sites: dict[str, str] = Field(default_factory=dict)
    values: dict[str, Any] = Field(default_factory=dict)

    @field_validator("files", "variables", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class InferenceTable(Settings):
    """Keys beyond these are the method's own settings, which the method checks."""

    model_config = ConfigDict(title="[inference]", extra="allow")

    method: str = "auto"
    seed: StrictInt | None = None
    device: str = "cpu"
    dtype: str = "float64"


class OutputTable(Settings):
    model_config = ConfigDict(title="[output]")

    path: str | None = None


class RunFile(Settings):
    model_config = ConfigDict(title="The run file")

    model: ModelTable
    observations: ObservationsTable = Field(default_factory=ObservationsTable)
    priors: dict[str, dict[str, Any]] = Field(default_factory=dict)
    inference: InferenceTable = Field(default_factory=InferenceTable)
    output: OutputTable = Field(default_factory=OutputTable)


def read_run_file(run: str, changes: dict[str, Any]) -> RunFile:
    """The TOML file `run`, or the shipped one of that name, with `changes` to its dotted keys.

    Paths in a file are relative to that file, and paths in `changes` to the working folder.
    """
    path, shipped = Path(run).expanduser(), shipped_run_files()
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
        _anchor_paths(tables, path.parent)
    for key, value in changes.items():
        *parents, last = key.split(".")
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise SettingsError(f"Cannot set {key}: {parent} is not a table.")
        table[last] = value
    return RunFile(**tables)


def shipped_run_files() -> dict[str, Any]:
    entries = sorted(resources.files("mizzle.configs").iterdir(), key=lambda entry: entry.name)
    return {e.name.removesuffix(".toml"): e for e in entries if e.name.endswith(".toml")}


def _anchor_paths(tables: dict[str, Any], folder: Path) -> None:
    def anchored(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [anchored(item, key) for item in value]
        if not isinstance(value, str) or (key in ("name", "guide") and ".py:" not in value):
            return value
        path = Path(value).expanduser()
        is_pattern = key == "files" and not (folder / path).exists() and glob.escape(value) != value
        return str(Path(glob.escape(str(folder))) / path if is_pattern else folder / path)

    for name, key in (
        ("model", "name"),
        ("observations", "files"),
        ("inference", "guide"),
        ("output", "path"),
    ):
        if isinstance(tables.get(name), dict) and key in tables[name]:
            tables[name][key] = anchored(tables[name][key], key)


def parse_assignment(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is TOML or else plain text."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise SettingsError(f"--set takes KEY=VALUE, as in inference.method=hmc, not {text!r}.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()
