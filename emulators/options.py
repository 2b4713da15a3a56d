"""The choices that define an emulator."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, field_validator

from mizzle.emulators.kernels import NAMED, Kernel
from mizzle.errors import SettingsError, choices
from mizzle.settings import Settings

MIN_RUNS = 5


class Options(Settings):
    """`GaussianProcess` says what each means."""

    model_config = ConfigDict(title="The emulator")

    kernel: Kernel = NAMED["matern52"]
    mean: Literal["constant", "linear", "zero"] = "constant"
    noise: Any = None
    warp: bool = True
    optimize: bool = True
    rank: int | None = Field(default=None, ge=1)
    weights: Any = None
    inducing: int = Field(default=2000, ge=MIN_RUNS, le=10_000)
    device: Any = "cpu"

    @field_validator("kernel", mode="plain")
    @classmethod
    def _by_name(cls, kernel: Any) -> Kernel:
        if isinstance(kernel, Kernel):
            return kernel
        if not isinstance(kernel, str) or kernel not in NAMED:
            raise SettingsError(
                f"kernel must be one of mizzle.emulators' kernels, or a name, not {kernel!r}. "
                f"{choices(str(kernel), NAMED)}"
            )
        return NAMED[kernel]
