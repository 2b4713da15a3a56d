"""Which version of a simulator this is, so that a stale run is never reused.

Its own code and inputs give it a name. A change to a file that it names makes a new version of that
name. Any other change in its surroundings may or may not matter, so one run is made again to see.
"""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from mizzle.errors import listing
from mizzle.execution.digest import digest
from mizzle.io.storage import replacing
from mizzle.models.outside.digests import file_digest, only_grew, size_and_date
from mizzle.models.outside.outcomes import Values
from mizzle.models.outside.surroundings import (
    BY_PRODUCT,
    RECORD,
    Clues,
    Surroundings,
    listing_digest,
)

# Named files past this many bytes in all are known by their size and date.
_MOST_TO_READ = 2**28

logger = logging.getLogger(__name__)


class _Survey:
    """The surroundings as they are now. Paths in the project are relative, so that it can move."""

    def __init__(self, clues: Clues, runs: Path | None) -> None:
        self._found = Surroundings.search(clues, runs)
        self._project = f"{runs.parent}/" if runs else ""
        self.files = {self._name(path): path for path in self._found.files}
        self.folders = {f"{self._name(path)}/" for path in self._found.listed}
        self.named = {*self.files, *self.folders, *(f"${name}" for name in self._found.variables)}

    def record(self) -> "_Record":
        contents, total = {}, 0
        for name, path in sorted(self.files.items(), key=lambda item: item[1].stat().st_size):
            if not BY_PRODUCT.search(name):
                total += path.stat().st_size
                contents[name] = (file_digest if total <= _MOST_TO_READ else size_and_date)(path)
        return _Record(contents, self.marks({*self.named, *map(self._name, self._found.nearby())}))

    def still_holds(self, name: str, contents: str) -> bool:
        path = self.files[name]
        return contents == size_and_date(path) or contents == file_digest(path)

    def marks(self, names: Iterable[str]) -> dict[str, str]:
        """Of those of these files, folders/ and $variables that exist."""
        marks = {}
        for name in names:
            with contextlib.suppress(OSError, KeyError):
                if name.startswith("$"):
                    # Too short to give a password away.
                    marks[name] = digest(os.environ[name[1:]])[:4]
                elif not _is_our_log(path := Path(self._project, name)):
                    marks[name] = (listing_digest if name.endswith("/") else size_and_date)(path)
        return marks

    def _name(self, path: Path) -> str:
        return str(path).removeprefix(self._project)


def _is_our_log(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(stream)) for stream in (1, 2))
    return False


@dataclass
class _Record:
    """The surroundings in which a version's runs were made."""

    # Of the files that it names, less those that changed while runs were going.
    contents: dict[str, str]
    marks: dict[str, str]
    # The files that runs write.
    logs: list[str] = field(default_factory=list)
    # The dtype and value of each parameter, for two early runs that worked. The later is the one
    # to repeat, since the first of a design is often special, as with no forcing.
    witnesses: list[dict[str, Any]] = field(default_factory=list)
    stale: bool = False

    def edited(self, now: _Survey) -> list[str]:
        both = sorted(self.contents.keys() & now.files.keys())
        return [name for name in both if not now.still_holds(name, self.contents[name])]

    def in_doubt(self, now: _Survey) -> list[str]:
        names = (self.marks.keys() | now.named) - (self.contents.keys() & now.files.keys())
        marks = now.marks(names)
        return sorted(name for name in names if self.marks.get(name) != marks.get(name))


class Versions:
    """Each version's record is in its folder under `runs`, or else in memory."""

    def __init__(self, runs: Path | None) -> None:
        self._runs = runs
        self._records: dict[str, _Record] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Versions, (self._runs,)

    def current(
        self, name: str, clues: Clues, repeats: Callable[[str, Values], bool | None] | None
    ) -> tuple[str, bool]:
        """The version of the simulator `name` that holds now, and whether it is a new one.

        `repeats(version, parameters)` says whether that run still gives what it gave, or None if
        it fails. Without it, only the files that the simulator names are looked at.
        """
        now, causes = _Survey(clues, self._runs), list[str]()
        for number in count():
            version = f"{name}-{number}" if number else name
            if (record := self._load(version)) is None:
                break
            if record.stale or record.edited(now):
                causes = record.edited(now)
                continue
            if not repeats or not (causes := record.in_doubt(now)):
                return version, False
            same: bool | None = True
            if record.witnesses:
                logger.info("One run is made again, since %s changed.", listing(causes, 3))
                witness = record.witnesses[-1].items()
                before = now.marks(name for name in causes if name in now.files)
                same = repeats(version, {n: np.array(value, kind) for n, (kind, value) in witness})
                now = _Survey(clues, self._runs)
                rewritten = {name for name, _ in before.items() - now.marks(before).items()}
                record.logs += rewritten - {*record.logs}
            # A run that fails may do so only today, as for want of a licence.
            if same is not None:
                record.stale, record.marks = not same, now.marks({*record.marks, *causes})
                self._save(version, record)
            if same:
                return version, False
        if causes:
            logger.warning("Earlier runs are not reused, since %s changed.", listing(causes, 3))
        self._save(version, now.record())
        return version, True

    def after_runs(self, version: str, clues: Clues, witness: Values | None) -> None:
        """Take note of the files that the runs themselves write, which make no new version."""
        if (record := self._load(version)) is None:
            return
        now, before = _Survey(clues, self._runs), repr(record)
        for name in record.edited(now):
            if only_grew(now.files[name], record.contents.pop(name)):
                record.logs.append(name)
        record.logs += now.files.keys() - {*record.marks, *record.logs}
        record.marks |= now.marks(record.logs)
        # Without a folder these may not have been looked at before the runs.
        if self._runs is not None:
            folders = {*now.folders, *(name for name in record.marks if name.endswith("/"))}
            record.marks |= now.marks([*filter(BY_PRODUCT.search, now.files), *folders])
        if witness and len(record.witnesses) < 2:
            record.witnesses.append({n: (v.dtype.name, v.tolist()) for n, v in witness.items()})
        if repr(record) != before:
            self._save(version, record)

    def _load(self, version: str) -> _Record | None:
        if self._runs is None:
            return self._records.get(version)
        try:
            return _Record(**json.loads((self._runs / version / RECORD).read_bytes()))
        except (OSError, ValueError, TypeError):
            # Runs whose record is lost cannot be vouched for.
            return _Record({}, {}, stale=True) if any(self._runs.glob(f"{version}/??")) else None

    def _save(self, version: str, record: _Record) -> None:
        if self._runs is None:
            self._records[version] = record
        else:
            with replacing(self._runs / version / RECORD) as temporary:
                temporary.write_text(json.dumps(asdict(record), indent=1))
