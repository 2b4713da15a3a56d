import contextlib
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import mizzle as mz

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
# The tests' arrays are small, and a second thread stalls badly when the other core is busy.
torch.set_num_threads(1)
# Some tests name GPUs that are not there, which dask would otherwise poll.
os.environ["DASK_DISTRIBUTED__DIAGNOSTICS__NVML"] = "False"


def pytest_addoption(parser):
    parser.addoption("--default-device", help="run every fit, prediction and simulation there")


def pytest_configure(config):
    if device := config.getoption("--default-device"):
        for function in (mz.infer, mz.predict, mz.simulate):
            function.__kwdefaults__["device"] = device


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture(scope="session")
def clusters():
    """Clients by their number of workers. They share one cluster of three processes."""
    from distributed import Client, LocalCluster

    class Restricted(Client):
        def get(self, *arguments, **options):
            return super().get(*arguments, workers=self.names, **options)

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=3, **options) as cluster, contextlib.ExitStack() as stack:
        clients = {}
        for count in (1, 2, 3):
            clients[count] = stack.enter_context(Restricted(cluster, set_as_default=False))
            clients[count].names = list(range(count)) if count < 3 else None
        yield clients


@pytest.fixture
def on_each_cluster(clusters):
    """Gives `job(client)` for 1, 2 and 3 workers, and checks that each job sent them tasks."""

    def tasks_done(client):
        found = client.run(lambda dask_worker: (dask_worker.name, dask_worker.state.executed_count))
        return dict(found.values())

    def run(job):
        results = []
        for client in clusters.values():
            before = tasks_done(client)
            results.append(job(client))
            new = {name: count - before[name] for name, count in tasks_done(client).items()}
            assert sum(new.values()) > 2
            assert client.names is None or all(name in client.names for name in new if new[name])
        return results

    return run


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder
