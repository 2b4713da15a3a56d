import os
import signal
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
import xarray as xr
from distributed import get_worker

import mizzle as mz
from mizzle import dist
from mizzle.cli.user_code import find_function
from mizzle.execution.parcels import pack, unpack, users_code_by_value
from mizzle.execution.workers import Workers
from mizzle.models import Lorenz96

X = xr.DataArray(np.linspace(0, 1, 400), dims="point")
Y = 1 + 2 * X + np.random.default_rng(0).normal(0, 0.5, 400)
USER_CODE = """
import mizzle as mz
from mizzle import dist
from beside_it import square

def model():
    mz.sample("y", dist.Normal(square(mz.sample("x", dist.Uniform(0, 3))), 0.1), obs=4.0)
"""


def line():
    level, slope = (mz.sample(name, dist.Normal(0, 2)) for name in ("level", "slope"))
    mean = mz.deterministic("mean", level + slope * mz.data(X), dims="point")
    mz.sample("y", dist.Normal(mean, 0.5), obs=Y)


def guide():
    for name in ("level", "slope"):
        mz.sample(name, dist.Normal(mz.param(f"{name}_loc", 1.0), 0.04))


def fit(model, method, rows, **options):
    """With a budget that splits the draws into blocks of about so many `rows`."""
    return lambda client: mz.infer(
        model, method, seed=0, progress=False, client=client, memory=rows * 10_000, **options
    )["posterior"].to_dataset()


WORK = {
    "particles": fit(line, "smc", 300, particles=512, ess=100, search=False),
    "chains": fit(line, "hmc", 200, draws=96, max_warmup=24),
    "svi": fit(line, "svi", 200, draws=200, tolerance=0.1),
    "written guide": fit(line, "svi", 200, guide=guide, draws=200, tolerance=0.2),
    "minibatches": fit(line, "svi", 150, minibatch={"point": 300}, draws=200, tolerance=0.2),
    "simulation": lambda client: mz.simulate(
        Lorenz96(2000, noise=0.1), [0, 1], members=24, seed=0, client=client
    ).drop_attrs(),
}


@pytest.mark.filterwarnings("ignore::mizzle.errors.ConvergenceWarning")
@pytest.mark.parametrize("kind", WORK)
def test_one_seed_gives_one_result_on_any_number_of_workers(kind, on_each_cluster):
    first, *others = on_each_cluster(WORK[kind])
    for other in others:
        xr.testing.assert_identical(first, other)
    if "slope" in first:
        exact = np.polyfit(X, Y, 1)[0]
        assert float(first["slope"].mean()) == pytest.approx(exact, abs=0.04)
        assert len(np.unique(first["slope"])) > 0.3 * first["slope"].size


def test_a_model_in_a_file_that_the_workers_cannot_import(tmp_path, on_each_cluster):
    (tmp_path / "user.py").write_text(USER_CODE)
    # math.pow makes it run one draw at a time.
    (tmp_path / "beside_it.py").write_text("import math\ndef square(x): return math.pow(x, 2)")
    model = find_function(f"{tmp_path}/user.py:model")
    for file in tmp_path.glob("*.py"):
        file.unlink()
    first, *others = on_each_cluster(fit(model, "smc", 100, particles=128, runs=8, ess=30))
    assert all(other.identical(first) for other in others)
    assert float(first["x"].mean()) == pytest.approx(2, abs=0.02)


def test_a_large_constant_is_unpacked_once_a_worker_and_tasks_have_one_thread(clusters):
    workers, table = Workers(clusters[3]), torch.arange(1e6)
    workers.share(table)

    def look(index):
        return os.getpid(), id(table), torch.get_num_threads(), float(table[index])

    seen = [*workers.map(look, range(100)), *workers.map(look, range(100))]
    assert [value for *_, value in seen] == 2 * list(range(100))
    assert len({row[:3] for row in seen}) <= 3 and {row[2] for row in seen} == {1}


def test_a_few_tasks_spread_over_the_workers_though_one_holds_the_constants(clusters, tmp_path):
    client = clusters[3]
    count = len(client.nthreads())

    def meet(index):
        (tmp_path / str(os.getpid())).touch()
        for _ in range(600):
            if len(list(tmp_path.iterdir())) == count:
                return True
            time.sleep(0.05)

    async def steal(dask_scheduler, switch):
        await getattr(dask_scheduler.extensions["stealing"], switch)()

    workers = Workers(client)
    workers.share(torch.zeros(100_000))
    client.run_on_scheduler(steal, switch="stop")
    try:
        assert all(workers.map(meet, range(count)))
    finally:
        client.run_on_scheduler(steal, switch="start")


def test_quick_items_share_tasks_and_keep_their_own_errors_and_streams(clusters):
    def run(count):
        generator = torch.Generator().manual_seed(0)

        def draw(index):
            if index % 97 == 96:
                raise ValueError(f"item {index}")
            return get_worker().get_current_task(), float(torch.rand((), generator=generator))

        results = list(Workers(clusters[1]).map(draw, range(300), count=count, forgiving=True))
        errors = [str(results.pop(index)) for index in (290, 193, 96)]
        assert errors == ["item 290", "item 193", "item 96"]
        return zip(*results, strict=True)

    (shared_tasks, together), (own_tasks, alone) = run(300), run(0)
    assert together == alone and len(set(alone)) == 297
    assert len(set(shared_tasks)) < 250 < len(set(own_tasks))


def test_a_library_installed_anywhere_on_the_path_travels_by_name(tmp_path, monkeypatch):
    (tmp_path / "spack_built-1.0.dist-info").mkdir()
    (tmp_path / "spack_built.py").write_text("import threading\nL = threading.Lock()\ndef f(): L")
    monkeypatch.syspath_prepend(tmp_path)
    function = __import__("spack_built").f
    with users_code_by_value():
        assert unpack(pack(function)) is function


def test_errors_come_back_as_themselves(clusters):
    def fail(number):
        raise mz.ModelError(f"item {number}")

    with pytest.raises(mz.ModelError, match="item 0"):
        list(Workers(clusters[1]).map(fail, [0]))
    with pytest.raises(mz.ModelError, match="cannot be sent to the workers"):
        list(Workers(clusters[1]).map(partial(print, threading.Lock()), [0]))
    with pytest.raises(mz.SettingsError, match="must be a dask"):
        mz.infer(line, client=2)


def test_a_worker_that_is_killed_mid_run_changes_nothing(clusters, tmp_path):
    client, parent, calls = clusters[3], os.getpid(), []

    def fragile():
        calls.append(1)
        if os.getpid() != parent and len(calls) > 10 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        line()

    job = fit(fragile, "smc", 300, particles=512, ess=100, search=False)
    calls.clear()
    found = job(client)
    client.wait_for_workers(3, timeout=120)
    assert (tmp_path / "killed").exists() and found.identical(WORK["particles"](client))
