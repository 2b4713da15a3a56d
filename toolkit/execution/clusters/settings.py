"""What a user may say about a cluster."""

import datetime
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from mizzle.errors import MizzleError, SettingsError, listing
from mizzle.settings import Settings

MAX_JOBS = 1000
Count = Annotated[int, Field(ge=1, le=4096, strict=True)]

_STARTED = {"kind", "workers", "memory", "logs"}
_QUEUED = {"jobs", "cores", "walltime", "queue", "account", "interface", "setup", "directives"}
_JOINED = {"address", "scheduler_file", "tls_ca_file", "tls_cert", "tls_key", "timeout"}
_SIZE = re.compile(r"(?=[0.]*[1-9])(\d+(?:\.\d+)?) *([MGT])(?:i?B)?", re.IGNORECASE)
_DURATION = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")


class ClusterError(MizzleError, RuntimeError):
    """A cluster that could not be started or reached, or that has no workers left."""


class ClusterSettings(Settings):
    """Workers on this machine, workers in batch jobs, or a scheduler that already runs."""

    model_config = ConfigDict(title="The cluster")

    kind: Literal["local", "slurm", "pbs"] = "local"
    # These two are for this machine, or for each job.
    workers: Count | None = None
    memory: str | None = None
    logs: Path | None = None

    jobs: Annotated[int, Field(ge=1, le=MAX_JOBS, strict=True)] = 1
    cores: Count | None = None
    walltime: str = "01:00:00"
    queue: str | None = None
    account: str | None = None
    interface: str | None = None
    setup: tuple[str, ...] = ()
    directives: tuple[str, ...] = ()

    address: str | None = None
    scheduler_file: Path | None = None
    tls_ca_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 30.0

    @property
    def joins(self) -> bool:
        return self.address is not None or self.scheduler_file is not None

    @property
    def memory_bytes(self) -> int | None:
        """G, GB and GiB all mean 2**30 bytes, as they do to SLURM and PBS."""
        size = _SIZE.fullmatch(self.memory or "")
        return int(float(size[1]) * 1024 ** ("MGT".index(size[2].upper()) + 2)) if size else None

    @field_validator("kind", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator("memory", mode="before")
    @classmethod
    def _has_units(cls, value: Any) -> Any:
        if value is not None and not _SIZE.fullmatch(str(value)):
            raise SettingsError(f"memory needs a size with units, as in '16GB', not {value!r}.")
        return value

    @field_validator("walltime", mode="before")
    @classmethod
    def _in_hours(cls, value: Any) -> str:
        # Unquoted, TOML reads 02:00:00 as a time of day. Shorter forms differ from queue to queue.
        parts = _DURATION.fullmatch(str(value) if isinstance(value, str | datetime.time) else "")
        # No time at all would mean no limit.
        if not parts or not any(int(part or 0) for part in parts.groups()):
            raise SettingsError(
                f"walltime is hours:minutes:seconds, as in '02:30:00', not {value!r}."
            )
        return f"{24 * int(parts[1] or 0) + int(parts[2]):02}:{parts[3]}:{parts[4]}"

    @field_validator("queue", "account", mode="before")
    @classmethod
    def _is_one_word(cls, value: Any, info: ValidationInfo) -> str | None:
        if value is not None and not re.fullmatch(r"[\w@][\w.,:@/+-]*", str(value)):
            raise SettingsError(
                f"{info.field_name} must be one word of letters, digits and _.,:@/+-, "
                f"not {value!r}."
            )
        return None if value is None else str(value)

    @field_validator("setup", "directives", mode="before")
    @classmethod
    def _as_lines(cls, value: Any) -> Any:
        return value.splitlines() if isinstance(value, str) else value

    @field_validator("directives")
    @classmethod
    def _are_options(cls, lines: tuple[str, ...]) -> tuple[str, ...]:
        for line in lines:
            if not (line.startswith("-") and line.isprintable()):
                raise SettingsError(
                    f"Each directive is one line of options, as in '--qos=long', not {line!r}."
                )
        return lines

    @field_validator("logs", "scheduler_file", "tls_ca_file", "tls_cert", "tls_key")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.joins:
            known, what = _JOINED, "a scheduler that already runs"
        elif self.kind == "local":
            known, what = _STARTED, "workers on this machine"
        else:
            known, what = _STARTED | _QUEUED, f"{self.kind.upper()} jobs"
        given = {name for name in self.model_fields_set if getattr(self, name) is not None}
        if unused := sorted(given - known):
            hint = " For batch jobs, set kind to 'slurm' or 'pbs'." * (known is _STARTED)
            raise SettingsError(
                f"The cluster's {unused[0]!r} does not apply to {what}, whose settings are: "
                f"{listing(sorted(known))}.{hint * (unused[0] in _QUEUED)}"
            )
        if self.address is not None and self.scheduler_file is not None:
            raise SettingsError("Give the cluster's address or its scheduler_file, not both.")
        if any(n.startswith("tls") for n in given) and not (self.tls_ca_file and self.tls_cert):
            raise SettingsError("TLS needs both tls_ca_file and tls_cert.")
        if self.kind != "local" and self.memory is None:
            raise SettingsError("Batch jobs need the memory for each, as in memory = '16GB'.")
        if self.workers and self.cores and self.workers > self.cores:
            raise SettingsError(f"{self.workers} workers do not fit a job of {self.cores} cores.")
        return self
