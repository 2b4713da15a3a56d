"""The tables that say where an ensemble is and how to emulate it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict, StrictInt, field_validator

from mizzle.cli.observations import ObservationsTable
from mizzle.errors import SettingsError
from mizzle.io.paths import check_writable, find_files
from mizzle.settings import Settings

if TYPE_CHECKING:
    from mizzle.emulators.options import Options

PATH_KEYS = ("ensemble.files", "ensemble.design", "emulator.file")


class EnsembleTable(ObservationsTable):
    """The arguments of `open_ensemble`."""

    model_config = ConfigDict(title="[ensemble]")

    design: str | None = None
    parameters: list[str] | None = None
    label: str | None = None

    @field_validator("parameters", mode="before")
    @classmethod
    def _one_or_more(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def paths(self) -> list[Path]:
        return find_files([*self.files, *filter(None, [self.design])]) if self.files else []

    def read(self) -> tuple[Any, Any]:
        from mizzle.emulators.files import open_ensemble

        if not self.files:
            raise SettingsError("[ensemble] needs `files`: the outputs of the runs.")
        if self.sites or self.values:
            raise SettingsError("`sites` and `values` belong under [observations], not [ensemble].")
        own: dict[str, Any] = {"parameters": self.parameters, "label": self.label}
        return open_ensemble(self.files, self.design, **own, **self.arguments)


class EmulatorTable(Settings):
    """The arguments of `GaussianProcess`, or the file of one that is already fitted."""

    model_config = ConfigDict(title="[emulator]")

    file: str | None = None
    kernel: str = "matern52"
    mean: str = "constant"
    noise: float | dict[str, float] | None = None
    warp: bool = True
    rank: StrictInt | None = None
    inducing: StrictInt = 2000
    device: str = "cpu"

    def options(self) -> "Options":
        from mizzle.emulators.options import Options

        if self.file and (others := self.model_fields_set - {"file", "device"}):
            raise SettingsError(
                f"A saved emulator is already fitted, so {others.pop()} cannot change."
            )
        return Options(**self.model_dump(exclude={"file"}))


def require_unused(output: Path, inputs: list[Path]) -> None:
    if check_writable(output) in [file.expanduser().resolve() for file in inputs]:
        raise SettingsError(f"The output {output} is also an input. Choose another name.")
