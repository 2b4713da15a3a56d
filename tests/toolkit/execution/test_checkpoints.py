import resource
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import mizzle as mz
from mizzle import dist
from mizzle.execution.checkpoints import Journal
from mizzle.execution.snapshots import read_snapshot, write_snapshot
from mizzle.models import Lorenz96

X = np.linspace(0, 1, 6)
Y = np.array([0.9, 1.3, 1.5, 2.2, 2.3, 3.1])


def line(y=Y, x=X, width=2.0):
    level = mz.sample("level", dist.Normal(0, width))
    slope = mz.sample("slope", dist.LogNormal(0.5, 0.5))
    mz.sample("y", dist.Normal(level + slope * mz.data(x), 0.5), obs=y, dims="point")


def fit(method="smc", model=line, **options):
    return mz.infer(model, method, **{"seed": 3, "progress": False, **options})


def assert_same(found, expected):
    for result in (found, expected):
        result.attrs |= {"created_at": "", "compile_seconds": 0}
    xr.testing.assert_identical(found, expected)


@pytest.fixture
def interrupt(monkeypatch):
    """Arms a Ctrl-C that comes after so many more steps."""
    note, left = Journal.note, [-1]

    def counted(*arguments):
        note(*arguments)
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "note", counted)
    return lambda steps: left.__setitem__(0, steps)


def fit_in_pieces(interrupt, steps, path, method, **options):
    for piece in range(100):
        interrupt(steps + piece * steps // 2)
        try:
            return fit(method, checkpoint=path, **options), piece
        except KeyboardInterrupt:
            options["seed"] = None


METHODS = ["auto", "hmc", "nuts", "mh", "smc", "svi", "laplace", "eki", "eks", "importance"]


@pytest.mark.filterwarnings("ignore::mizzle.errors.ConvergenceWarning")
@pytest.mark.parametrize("method", METHODS)
def test_a_run_in_pieces_equals_an_unbroken_one(method, interrupt, tmp_path, device):
    expected = fit(method, device=device)
    steps = {"mh": 40, "hmc": 8, "nuts": 8, "eks": 10}.get(method, 2)
    found, breaks = fit_in_pieces(interrupt, steps, tmp_path / "c.nc", method, device=device)
    assert breaks
    assert_same(found, expected)


def test_a_simulation_in_pieces_equals_an_unbroken_one(interrupt, tmp_path):
    def run(dynamics=Lorenz96(4, noise=0.1), **options):  # noqa: B008
        return mz.simulate(dynamics, [0, 1, 30, 60], members=2, spin_up=30, **options)

    expected, path = run(seed=5), tmp_path / "c.nc"
    for seed in (5, None):
        interrupt(2)
        with pytest.raises(KeyboardInterrupt):
            run(seed=seed, checkpoint=path)
    with pytest.raises(mz.SettingsError, match="other equations"):
        run(Lorenz96(4, noise=0.2), checkpoint=path)
    assert_same(run(checkpoint=path), expected)


def test_a_traced_run_in_pieces_equals_an_unbroken_one(interrupt, tmp_path, monkeypatch):
    monkeypatch.setattr("mizzle.execution.compiler._TRACING", (0.06, 0))
    expected = fit("hmc")
    assert expected.attrs["compile_seconds"]
    assert_same(fit_in_pieces(interrupt, 15, tmp_path / "c.nc", "hmc")[0], expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 4}, "other seed"),
        ({"particles": 512}, "other settings"),
        ({"dtype": "float32"}, "other settings"),
        ({"model": partial(line, y=Y + 1e-9)}, "other data"),
        ({"model": partial(line, x=X + 1e-6)}, "other priors, inputs or equations"),
        ({"model": partial(line, width=2.1)}, "other priors, inputs or equations"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(change, cause, tmp_path):
    fit(checkpoint=(path := tmp_path / "c.nc"))
    before = path.read_bytes()
    with pytest.raises(mz.SettingsError, match=cause):
        fit(checkpoint=path, **change)
    assert path.read_bytes() == before


def test_equations_that_differ_only_where_the_run_has_got_to_are_told_apart(tmp_path):
    def model(bump):
        x = mz.sample("x", dist.Normal(0, 1000))
        mz.sample("y", dist.Normal(x + bump * torch.exp(-(x**2)), 0.1), obs=0.0)

    fit(model=partial(model, 0.0), checkpoint=tmp_path / "c.nc")
    with pytest.raises(mz.SettingsError, match="other equations"):
        fit(model=partial(model, 0.1), checkpoint=tmp_path / "c.nc")


@pytest.mark.parametrize("change", [{"start": [-1, 2, 3, 4]}, {"start": [2, 3, 4, 1]}, {"late": 9}])
def test_another_simulations_checkpoint_is_refused(change, tmp_path):
    def run(start=(1, 2, 3, 4), late=8):
        class Scenario(Lorenz96):
            def tendency(self, state, params, time):
                return {"x": super().tendency(state, params, time)["x"] + late * (time > 0.8)}

        mz.simulate(Scenario(4), [0, 1], {"x": start}, checkpoint=tmp_path / "c.nc")

    run(), run()
    with pytest.raises(mz.SettingsError, match="other equations or initial state"):
        run(**change)


def test_a_result_is_never_taken_for_a_checkpoint(tmp_path):
    mz.save(fit(), tmp_path / "fit.nc")
    with pytest.raises(mz.DataError, match="is not a checkpoint"):
        fit(checkpoint=tmp_path / "fit.nc")


def test_a_full_disk_leaves_the_last_checkpoint_whole(interrupt, tmp_path, caplog):
    checkpoint = mz.Checkpoint(path=tmp_path / "c.nc", every=0)
    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=checkpoint)
    before, limits = checkpoint.path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        found = fit(checkpoint=checkpoint)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "last checkpoint is whole" in caplog.text and checkpoint.path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [checkpoint.path]
    assert_same(found, fit())
    assert_same(fit(checkpoint=checkpoint), found)


SCRIPT = """
import sys, time, runpy
import torch
import mizzle as mz
torch.set_num_threads(1)
tests = runpy.run_path(sys.argv[1])

def slow():
    time.sleep(0.01)
    tests["line"]()

checkpoint = mz.Checkpoint(path="c.nc", every=float(sys.argv[2]))
mz.save(tests["fit"]("hmc", slow, checkpoint=checkpoint, progress=True), "fit.nc")
"""


@pytest.mark.parametrize(
    ("stop", "every", "rounds"),
    [
        (signal.SIGTERM, 1000, 1),
        (signal.SIGKILL, 0, 2),
        pytest.param(signal.SIGKILL, 0, 12, marks=pytest.mark.slow),
    ],
)
def test_a_killed_job_resumes(stop, every, rounds, tmp_path):
    command = [sys.executable, "-c", SCRIPT, __file__, str(every)]
    for delay in np.random.default_rng(0).uniform(0.1, 0.6, rounds):
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as job:
            next((line for line in job.stderr if line.startswith(("warm-up", "hmc"))), None)
            time.sleep(delay)
            job.send_signal(stop)
            job.communicate()
        assert (tmp_path / "c.nc").exists() and (rounds > 2 or not (tmp_path / "fit.nc").exists())
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    xr.testing.assert_identical(mz.load(tmp_path / "fit.nc")["posterior"], fit("hmc")["posterior"])
    assert sorted(path.name for path in tmp_path.glob("*c.nc*")) == ["c.nc"]


@given(st.permutations(range(3)), st.integers(0, 3), st.sampled_from([torch.cdouble, torch.bool]))
def test_a_tensor_keeps_its_values_and_layout(tmp_path_factory, order, start, dtype):
    path = tmp_path_factory.mktemp("snapshots") / "state.nc"
    tensor = (torch.arange(36).view(3, 3, 4) % 5).to(dtype).permute(order)[start:, ::2]
    state = {("a", 1): [tensor, torch.tensor(9.969209968386869e36).expand(3), None, -np.inf]}
    write_snapshot(state, path)
    (found, wide, *rest) = read_snapshot(path)["a", 1]
    assert found.equal(tensor) and found.stride() == tensor.stride() and rest == [None, -np.inf]
    assert wide.equal(state["a", 1][1])
