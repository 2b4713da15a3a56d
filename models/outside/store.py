"""Finished runs on disk: a folder each, under the version of the simulator that made them."""

import contextlib
import json
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from mizzle.errors import DataError
from mizzle.models.outside.outcomes import Failure, Values
from mizzle.models.outside.processes import Ending

RECORD = "mizzle-run.json"


@dataclass(frozen=True)
class Store:
    """A run works in a folder of its own, which takes its final name only once it has ended.

    So a run that was cut short never passes for a finished one, and processes can share a store.
    """

    root: Path

    def folder(self, key: str) -> Path:
        # Some file systems slow down or give up at tens of thousands of entries.
        return self.root / key[:2] / key[2:]

    def ending(self, key: str) -> Ending | None:
        try:
            return Ending(**json.loads((self.folder(key) / RECORD).read_bytes())["ending"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    @contextlib.contextmanager
    def workspace(self) -> Iterator[Path]:
        folder = self.root / f"running-{secrets.token_hex(6)}"
        try:
            folder.mkdir(parents=True)
            yield folder
        except OSError as error:
            raise DataError(f"Cannot keep a run in {self.root}: {error}") from error
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def scratch(self) -> Iterator["Store"]:
        """Another store beside this one, whose runs are not kept."""
        other = Store(self.root.with_name(f"checking-{secrets.token_hex(6)}"))
        try:
            yield other
        finally:
            shutil.rmtree(other.root, ignore_errors=True)

    def keep(self, work: Path, key: str, values: Values, ending: Ending, seconds: float) -> None:
        record = {
            "parameters": {name: value.tolist() for name, value in values.items()},
            "seconds": round(seconds, 3),
            "ending": asdict(ending),
        }
        (work / RECORD).write_text(json.dumps(record, indent=1))
        target = self.folder(key)
        target.parent.mkdir(exist_ok=True)
        earlier = self.ending(key)
        if earlier is None or not earlier.gave_output:
            self.discard(key)
        try:
            work.rename(target)
        except OSError:
            # Another process has just finished the same run.
            if self.ending(key) is None:
                raise

    def discard(self, key: str) -> None:
        shutil.rmtree(self.folder(key), ignore_errors=True)

    def note(self, failure: Failure) -> None:
        with (self.root / "failures.log").open("a", encoding="utf-8") as log:
            log.write(f"{failure}\n")

    @property
    def has_worked(self) -> bool:
        return (self.root / "has-worked").exists()

    def mark_as_working(self) -> None:
        if not self.has_worked:
            (self.root / "has-worked").touch()
