"""Build the wheel, check that it holds every source file, and run strict mypy on it.

mypy cannot follow the editable mapping from folders to packages, so it needs the built layout.
"""

import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = ROOT / "pyproject.toml"


def main(scratch):
    folders = tomllib.loads(PROJECT.read_text())["tool"]["setuptools"]["package-dir"]
    source, unpacked = scratch / "source", scratch / "unpacked"
    expected = set()
    for package, folder in folders.items():
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
        files = (path for path in (source / folder).rglob("*") if path.is_file())
        expected |= {Path(*package.split("."), path.relative_to(source / folder)) for path in files}
    for name in (PROJECT.name, "README.md"):
        shutil.copy(ROOT / name, source)

    pip = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "-w", scratch, source], check=True)
    with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
        wheel.extractall(unpacked)
    lacking = sorted(str(path) for path in expected if not (unpacked / path).is_file())
    if lacking:
        return f"The wheel lacks {', '.join(lacking)}. List their package in pyproject.toml."
    mypy = [
        sys.executable,
        "-m",
        "mypy",
        "--config-file",
        PROJECT,
        "--cache-dir",
        ROOT / ".mypy_cache",
    ]
    return subprocess.run([*mypy, "-p", "mizzle"], cwd=unpacked).returncode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
