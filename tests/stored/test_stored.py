"""Files in each stored format still open. Run with a folder, this writes the current format."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import mizzle as mz
from mizzle import assimilation as da
from mizzle.emulators import GaussianProcess
from mizzle.execution.snapshots import read_snapshot
from mizzle.models import Lorenz96, one_cloud

VERSIONS = sorted(Path(__file__).parent.glob("format_*"))
CLOUD = mz.condition(one_cloud, {"position": 30.0})
FEW = {"chains": 2, "subchains": 2, "draws": 24}
METHODS = {
    "smc": {"particles": 64, "runs": 4, "ess": 10},
    "hmc": {**FEW, "max_warmup": 24},
    "mh": FEW,
    "svi": {"draws": 100},
    "eks": {"members": 8},
    "importance": {"draws": 100},
    "enumerate": {"draws": 100, "points": 41},
}
X = np.linspace(0, 1, 12)[:, None]


def write(folder):
    for method, settings in METHODS.items():
        options = {"seed": 0, "checkpoint": folder / f"checkpoint_{method}.nc", **settings}
        fit = mz.infer(CLOUD, method, **options)
        if method == "smc":
            mz.save(fit, folder / "fit.nc")
    model, start = Lorenz96(4), {"x": [1.0, 2, 3, 4]}
    run = mz.simulate(model, [0, 0.1], start, checkpoint=folder / "checkpoint_simulate.nc")
    mz.save(run, folder / "run.nc")
    mz.sweep(lambda site: site.mean(), run, "site", checkpoint=folder / "checkpoint_sweep.nc")
    cycled = da.assimilate(model, da.Twin(cycles=3), error=1.0, members=5, spin_up=1, seed=0)
    mz.save(cycled, folder / "analysis.nc")
    GaussianProcess().fit(X, np.sin(3 * X[:, 0])).save(folder / "emulator.nc")


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_results_and_emulators_open(folder):
    assert mz.summary(mz.load(folder / "fit.nc")).loc["speed", "mean"] == pytest.approx(
        3.4, abs=0.4
    )
    again = mz.simulate(Lorenz96(4), [0, 0.1], {"x": [1.0, 2, 3, 4]})
    np.testing.assert_allclose(mz.load(folder / "run.nc")["x"], again["x"])
    analysis = mz.load(folder / "analysis.nc")
    assert analysis["analysis"]["x"].shape == analysis["truth"]["x"].shape == (3, 4)
    predicted = GaussianProcess.load(folder / "emulator.nc").predict([[0.3]])
    assert predicted == pytest.approx(np.sin(0.9), abs=0.01)


@pytest.mark.parametrize("name", [*METHODS, "simulate", "sweep"])
@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_checkpoints_open(folder, name):
    loops = read_snapshot(folder / f"checkpoint_{name}.nc")["loops"]
    assert loops and all(state.done for state, *_ in loops)


if __name__ == "__main__":
    warnings.simplefilter("ignore", mz.ConvergenceWarning)
    write(Path(sys.argv[1]))
