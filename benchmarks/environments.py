"""Make the peers' environments, in .venv-peers or the folder that MIZZLE_PEERS names.

The peers cannot share one: DAPPER pins old libraries, and pyqg needs NumPy 1 and a compiler, so it
comes ready built from conda-forge, by micromamba.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from harness import PEERS

REQUIREMENTS = {
    "general": ["--requirement", Path(__file__).parent / "peers/requirements.txt"],
    "dapper": ["dapper==1.7.1"],
}
NAMES = [*REQUIREMENTS, "pyqg"]


def make(name):
    """Create one environment, or bring it up to date."""
    folder = PEERS / name
    if name in REQUIREMENTS:
        if not folder.exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [folder / "bin/python", "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, *REQUIREMENTS[name]], check=True)
    elif not shutil.which("micromamba"):
        print("pyqg is left out: it needs micromamba.", file=sys.stderr)
    elif not folder.exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", folder]
        subprocess.run([*create, "--channel", "conda-forge", "pyqg=0.7.2"], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    for name in parser.parse_args().only:
        make(name)
