"""Install the last commit from a wheel and from its git URL, and run a study outside the checkout.

    python tests/installed/check.py python3.11 python3.12

Each interpreter gets two new environments, which take several GB each with torch's CUDA build.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).absolute().parent
URL = f"git+{HERE.parents[1].as_uri()}"


def run(*command, **options):
    subprocess.run(command, check=True, **options)


def check(python, source, folder):
    run(python, "-m", "venv", folder / "environment")
    python = folder / "environment/bin/python"
    run(python, "-m", "pip", "install", "--quiet", source)
    study = shutil.copytree(HERE / "study", folder / "study")
    run(python, "run.py", cwd=study, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", help="the interpreters")
    pythons = parser.parse_args().pythons
    with tempfile.TemporaryDirectory() as wheels:
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", wheels, URL)
        sources = {"the wheel": next(Path(wheels).glob("*.whl")), "the git URL": URL}
        for python in pythons:
            for name, source in sources.items():
                with tempfile.TemporaryDirectory() as folder:
                    check(python, source, Path(folder))
                print(f"{python}, from {name}: passed", flush=True)
