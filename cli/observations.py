"""The [observations] table of a run file."""

import dataclasses
from pathlib import Path
from typing import Any

import xarray as xr
from pydantic import ConfigDict, Field, PositiveInt, field_validator

from mizzle.errors import SettingsError
from mizzle.io.observations import open_observations
from mizzle.io.options import Options
from mizzle.io.paths import check_writable, find_files
from mizzle.settings import Settings


class ObservationsTable(Settings):
    model_config = ConfigDict(title="[observations]")

    files: list[str] = Field(default_factory=list)
    sites: dict[str, str] = Field(default_factory=dict)
    values: dict[str, Any] = Field(default_factory=dict)
    # The rest are the arguments of `open_observations`.
    variables: list[str] | None = None
    units: dict[str, str] = Field(default_factory=dict)
    select: dict[str, Any] | None = None
    time: str | None = None
    calendar: str | None = None
    coordinates: list[str] | None = None
    group: str | None = None
    missing: Any = None
    valid_range: dict[str, list[float]] | None = None
    good_flags: dict[str, Any] | None = None
    ignore: list[str] | None = None
    decimal: str | None = None
    date_format: str | None = None
    encoding: str | None = None
    lazy: bool = False
    memory: PositiveInt | None = None

    @field_validator("files", "variables", "coordinates", "ignore", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for `open_observations`."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Options)}

    def check_output(self, output: Path) -> None:
        """Refuse an output that cannot be written, or that would replace one of the files."""
        files = find_files(self.files) if self.files else []
        if check_writable(output) in [file.resolve() for file in files]:
            raise SettingsError(
                f"The output {output} is also an observation file. Choose another name."
            )

    def open(self, *, lazy: bool = False) -> xr.Dataset:
        if not self.files:
            raise SettingsError(
                "The model needs observations. Give --obs FILES, or `files` under [observations]."
            )
        arguments: dict[str, Any] = self.arguments | {"lazy": lazy or self.lazy}
        return open_observations(self.files, **arguments)
