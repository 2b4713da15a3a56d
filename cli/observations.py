"""The [observations] table of a run file."""

from pathlib import Path
from typing import Any

import xarray as xr
from pydantic import ConfigDict, Field, field_validator

from mizzle.errors import SettingsError
from mizzle.io.observations import find_files, open_observations
from mizzle.io.storage import check_writable
from mizzle.settings import Settings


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

    def check_output(self, output: Path) -> None:
        """Refuse an output that cannot be written, or that would replace one of the files."""
        files = find_files(self.files) if self.files else []
        if check_writable(output) in [file.resolve() for file in files]:
            raise SettingsError(
                f"The output {output} is also an observation file. Choose another name."
            )

    def open(self) -> xr.Dataset:
        if not self.files:
            raise SettingsError(
                "The model needs observations. Give --obs FILES, or `files` under [observations]."
            )
        return open_observations(find_files(self.files), self.variables, self.units)
