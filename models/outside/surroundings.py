"""Finding what a simulator may open by itself.

Code that opens a file nearly always holds its name, or that of its folder or of an environment
variable. So every word of the code is tried as one, and the scripts and settings that this finds
are read in their turn. A name that is worked out at run time lies in one of the same folders.
"""

import contextlib
import functools
import importlib.util
import os
import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from mizzle.execution.digest import digest
from mizzle.models.outside.digests import LARGEST_TO_READ, kept_until_changed

RECORD = "surroundings.json"
LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_SYSTEM = re.compile(r"(/usr)?/(s?bin|lib(64)?|libexec|share|include|etc|System)/")
_PYTHON = (*LIBRARIES, f"{Path(sys.executable).parent}/")
_NO_FILES = ("/dev/", "/proc/", "/sys/")
_MOST_NEARBY, _LARGEST_TEXT = 2000, 2**20
_CODE = re.compile(r"\.(py|sh|r|jl|m|so|dylib)", re.IGNORECASE)
_SETTINGS = re.compile(r"\.(nml|inp?|txt|json|ya?ml|toml|ini|cfg|xml)", re.IGNORECASE)
# What a study writes as it goes, and a simulator hardly ever reads.
BY_PRODUCT = re.compile(r"(\.(log|err|png|jpg|pdf|svg|html|md|ipynb)|(nohup|slurm-.*)\.out)$")
# These name half the machine, and nothing of the simulator's.
_LAUNCHER = re.compile(r"python[\d.]*|Rscript|julia|mpirun|mpiexec.*|orterun|srun")
_COMMENT = re.compile(r'^[ \t]*[#!].*| # .*|(?:\A|:\n)\s*"""(?s:.*?)"""', re.MULTILINE)
_IMPORT = re.compile(r"^[ \t]*(?:from|import)\b(?:[^\n(]*\([^)]*\)|.*)", re.MULTILINE)


@dataclass
class Clues:
    """Where the search starts: words of the code, and files and folders that it surely uses."""

    words: set[str] = field(default_factory=set)
    paths: set[Path] = field(default_factory=set)
    # Names that stand for a run's own files.
    ignored: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Surroundings:
    # What the simulator names. `variables` are of the environment.
    files: set[Path]
    folders: set[Path]
    variables: set[str]
    # The folders that it names for their own sake, and so may read whole.
    listed: set[Path]
    # The folder for runs, in which nothing counts.
    runs: Path | None

    @classmethod
    def search(cls, clues: Clues, runs: Path | None) -> "Surroundings":
        words, found = set(clues.words), set(clues.paths)
        files: set[Path] = set()
        folders: dict[Path, set[str]] = {}
        seen: set[Path] = set()
        while found:
            seen |= found
            for path in found:
                if is_file := _is_readable(path):
                    files.add(path)
                    if _LAUNCHER.fullmatch(path.name):
                        continue
                    words |= _words_of(path) if path in clues.paths or _may_name(path) else set()
                folder = path.parent if is_file else path
                if not (folder in folders or _is_installed(folder)):
                    folders[folder] = _listing(folder)
            for name in words & os.environ.keys() - {"PATH"}:
                words |= words_in(os.environ[name].replace(os.pathsep, "\n"))
            meant = {Path(os.path.normpath(p)) for p in _meant(words - clues.ignored, folders)}
            found = {path for path in meant - seen if _counts(path, runs) and not _is_shared(path)}
        files |= set(_on_search_paths(words))
        own = {*clues.paths, *(path.parent for path in clues.paths), runs and runs.parent}
        # A home folder holds much that is private, and changes all the time.
        around = {f for f in folders if not _is_shared(f) and (f != Path.home() or f in own)}
        return cls(files, around, words & os.environ.keys(), (around & seen) - own, runs)

    def nearby(self) -> Iterator[Path]:
        """The files in those folders and under them that may be inputs, up to a limit."""
        script = os.path.abspath(getattr(sys.modules["__main__"], "__file__", ""))  # noqa: PTH100
        each = (islice(self._under(folder), _MOST_NEARBY) for folder in sorted(self.folders))
        for entry in islice(chain.from_iterable(each), 10 * _MOST_NEARBY):
            if entry.is_file() and entry.path != script and _may_be_input(entry.name):
                yield Path(entry)

    def _under(self, top: Path) -> Iterator[os.DirEntry[str]]:
        """The nearest first."""
        folders = [top]
        for folder in folders:
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    yield entry
                    if entry.is_dir() and _may_be_input(entry.name):
                        path = Path(entry)
                        known = path in self.folders or os.path.exists(path / RECORD)  # noqa: PTH110
                        if not known and _counts(path, self.runs):
                            folders.append(path)


def _may_be_input(name: str) -> bool:
    return not (name.startswith((".", "__pycache__")) or BY_PRODUCT.search(name))


@kept_until_changed
def listing_digest(folder: Path) -> str:
    return digest("/".join(sorted(filter(_may_be_input, _listing(folder)))))


def words_in(text: str) -> set[str]:
    """What may be a name, and each stretch that starts as a path does."""
    roots = "|".join(map(re.escape, _top_folders()))
    paths = re.findall(rf"""(?=((?:/(?:{roots})|~|\.\.)/[^\0\n"']{{1,400}}))""", text)
    quoted = re.findall(r"""["'/]([\w.+-]+(?: [\w.+-]+)+)(?=["'/])""", text)
    home = ["~/"] if re.search(r"(?<![/\w])home\b", text) else []  # As in Path.home().
    return {*re.findall(r"\w[\w.+-]+", text), *paths, *quoted, *home}


def module_file(name: str) -> Path | None:
    """The file of a top-level Python module, if it is the user's own."""
    if name in sys.stdlib_module_names or name in ("mizzle", "__main__"):
        return None
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and not spec.origin.startswith(LIBRARIES):
            return Path(spec.origin)
    return None


@kept_until_changed
def _words_of(path: Path) -> set[str]:
    if path.stat().st_size > (LARGEST_TO_READ if _is_code(path) else _LARGEST_TEXT):
        return set()
    contents = path.read_bytes()
    if b"\0" in contents:
        own = _is_code(path) and not _is_installed(path)
        strings = re.findall(rb"[ -~\x80-\xff]{4,}", contents) if own else []
        return words_in(os.fsdecode(b"\n".join(strings)))
    text = _COMMENT.sub("", os.fsdecode(contents))
    modules = set(re.findall(r"\w+", " ".join(_IMPORT.findall(text))))
    elsewhere = filter(None, map(module_file, modules))
    return words_in(text) | {f"{name}.py" for name in modules} | set(map(str, elsewhere))


def _meant(words: set[str], folders: dict[Path, set[str]]) -> Iterator[Path]:
    for folder, names in folders.items():
        yield from (folder / name for name in names & words)
        if "__init__.py" in names and folder.name in words:
            yield folder / "__init__.py"
    for word in words:
        if word.startswith(("/", "~/")):
            yield _as_far_as_exists(Path(word).expanduser())
        elif word.startswith("../"):
            ends = (_as_far_as_exists(folder / word) for folder in folders)
            yield from (path for path in ends if path.name != "..")


def _as_far_as_exists(path: Path) -> Path:
    """The end of a path may be filled in at run time, and Fortran's strings run on without one."""
    folder = Path("/")
    for part in path.parts:
        if not os.path.isdir(folder / part):  # noqa: PTH112
            starts = (folder / part[:length] for length in range(len(part), 0, -1))
            return next(filter(os.path.exists, starts), folder)
        folder /= part
    return folder


def _on_search_paths(words: set[str]) -> Iterator[Path]:
    """The user's own programs and shared libraries that are called by name alone."""
    listed = (os.environ.get(name, "") for name in ("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"))
    for folder in map(Path, os.pathsep.join(listed).split(os.pathsep)):
        if folder.is_absolute() and not _is_installed(folder):
            yield from filter(_is_readable, (folder / name for name in _listing(folder) & words))


def _is_readable(path: Path) -> bool:
    return os.access(path, os.R_OK) and path.is_file()


_names_in = kept_until_changed(lambda folder: set(os.listdir(folder)))  # noqa: PTH208


def _listing(folder: Path) -> set[str]:
    try:
        return _names_in(folder)
    except OSError:
        return set()


@functools.cache
def _top_folders() -> set[str]:
    return _listing(Path("/"))


def _is_code(path: Path) -> bool:
    return bool(_CODE.fullmatch(path.suffix)) or os.access(path, os.X_OK)


def _may_name(path: Path) -> bool:
    return _is_code(path) or bool(_SETTINGS.fullmatch(path.suffix))


def _is_installed(path: Path) -> bool:
    return bool(_SYSTEM.match(f"{path}/")) or f"{path}/".startswith(_PYTHON)


def _is_shared(folder: Path) -> bool:
    """Whether everything keeps files there, so that only those that are named can count."""
    return str(folder) in ("/", "/tmp", tempfile.gettempdir())


def _counts(path: Path, runs: Path | None) -> bool:
    return not (f"{path}/".startswith((*_NO_FILES, f"{runs}/")) or _is_installed(path))
