import os
import signal
import socket
import ssl
import subprocess
import sys
import time

import psutil
import pytest
import torch
from distributed import Security

import mizzle as mz
from mizzle.execution.clusters import resources
from mizzle.execution.workers import Workers

# No __main__ guard, which dask's LocalCluster would need.
SCRIPT = """
import subprocess, time
import mizzle as mz

with mz.cluster(workers=1) as client:
    client.submit(lambda: subprocess.Popen(["sleep", "600"]).pid).result()
    print("started", flush=True)
    client.submit(time.sleep, 600).result()
"""


def listening(processes):
    connections = [c for process in processes for c in process.net_connections("inet")]
    return {c.laddr for c in connections if c.status == psutil.CONN_LISTEN}


@pytest.fixture(scope="module")
def started():
    """Two workers that believe in a GPU each, and the processes and ports that they add."""
    me = psutil.Process()
    children, ports = set(me.children(recursive=True)), listening([me])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resources, "usable_cores", lambda: 2)
        patch.setattr(torch.cuda, "device_count", lambda: 3)
        patch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
        patch.setenv("OMP_NUM_THREADS", "8")
        before = dict(os.environ)
        with mz.cluster(workers=3, memory="4GB", device="cuda") as client:
            assert dict(os.environ) == before
            patch.undo()
            children = set(me.children(recursive=True)) - children
            yield client, listening([me, *children]) - ports


def test_each_worker_has_a_core_a_gpu_and_its_share_of_the_memory(started):
    client, _ = started
    assert list(client.nthreads().values()) == [1, 1]
    assert set(client.run(torch.get_num_threads).values()) == {1}
    assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["2", "5"]
    limits = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit)
    assert set(limits.values()) == {2 * 2**30}
    assert len(set(client.run(lambda: torch.rand(()).item()).values())) == 2


def test_every_port_is_on_loopback_and_asks_for_the_key(started):
    client, ports = started
    # The scheduler, and each worker and its nanny. An HTTP server would make more.
    assert len(ports) == 5 and {port.ip for port in ports} == {"127.0.0.1"}
    servers = client.run(lambda dask_worker: (dask_worker.address, dask_worker.nanny)).values()
    addresses = {client.scheduler.address, *(address for pair in servers for address in pair)}
    assert addresses == {f"tls://127.0.0.1:{port.port}" for port in ports}
    demands = client.run(
        lambda dask_worker: dask_worker.listener.server_args["ssl_options"].verify_mode
    )
    assert set(demands.values()) == {ssl.CERT_REQUIRED}


def test_a_client_with_another_key_is_turned_away(started, tmp_path):
    client, _ = started
    other = Security.temporary()
    (tmp_path / "ca").write_text(client.security.tls_ca_file)
    (tmp_path / "cert").write_text(other.tls_client_cert + other.tls_client_key)
    tls = {"tls_ca_file": tmp_path / "ca", "tls_cert": tmp_path / "cert"}
    with (
        pytest.raises(mz.ClusterError, match="Cannot reach"),
        mz.cluster(address=client.scheduler.address, timeout=0.5, **tls),
    ):
        pass


def test_joining_by_a_file_leaves_the_scheduler_running(started, tmp_path, monkeypatch):
    client, _ = started
    tls = {name: tmp_path / name for name in ("tls_ca_file", "tls_cert", "tls_key")}
    keys = client.security.get_tls_config_for_role("client")
    for name, path in tls.items():
        path.write_text(keys[name.removeprefix("tls_")])
    file = tmp_path / "scheduler.json"
    client.write_scheduler_file(file)
    with mz.cluster(scheduler_file=file, **tls) as joined:
        assert list(Workers(joined).map(abs, [-1, -2])) == [1, 2]
    with pytest.raises(mz.ClusterError, match="uses TLS"), mz.cluster(scheduler_file=file):
        pass
    version = mz.__version__
    monkeypatch.setattr(mz, "__version__", "9.9")
    with (
        pytest.raises(mz.ClusterError, match=f"needs mizzle 9.9, but .* has mizzle {version}"),
        mz.cluster(scheduler_file=file, **tls),
    ):
        pass
    assert client.submit(abs, -3).result() == 3


def test_a_killed_worker_comes_back_on_its_gpu(started, wait_until):
    client, _ = started
    address, pid = next(iter(client.run(os.getpid).items()))
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(workers := client.nthreads()) == 2 and address not in workers)
    assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["2", "5"]


def test_only_the_running_task_is_blamed_for_a_death(started, wait_until):
    client, _ = started
    address, pid = next(iter(client.run(os.getpid).items()))
    there = {"workers": [address], "allow_other_workers": True, "pure": False}
    running = client.submit(lambda: time.sleep(60 * (os.getpid() == pid)), **there)
    wait_until(
        lambda: client.run_on_scheduler(
            lambda dask_scheduler: len(dask_scheduler.workers[address].executing)
        )
    )
    waiting = client.submit(abs, -1, workers=[address])
    wait_until(lambda: waiting.key in client.processing()[address])
    os.kill(pid, signal.SIGKILL)
    running.result()
    keys = [running.key, waiting.key]
    blame = client.run_on_scheduler(
        lambda dask_scheduler: [dask_scheduler.tasks[key].suspicious for key in keys]
    )
    assert blame == [1, 0]


def test_too_little_memory_is_refused():
    with pytest.raises(mz.SettingsError, match="at least 256MB"), mz.cluster(memory="100MB"):
        pass


def test_a_scheduler_that_is_not_there_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    absent = tmp_path / "absent"
    for settings, message in [
        ({"address": address}, f"Cannot reach a dask scheduler at tcp://{address}"),
        ({"address": "127.0.0.1:port"}, "Cannot reach"),
        ({"scheduler_file": absent}, "holds no scheduler's address"),
        (
            {"address": address, "tls_ca_file": absent, "tls_cert": absent},
            "credentials in .*absent",
        ),
    ]:
        with pytest.raises(mz.ClusterError, match=message), mz.cluster(**settings, timeout=0.2):
            pass


def test_workers_that_die_at_the_start_show_their_log(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(mz.ClusterError, match="libtorch is missing"), mz.cluster(workers=1):
        pass


def test_a_task_that_crashes_its_workers_shows_their_log(wait_for_the_end_of):
    def crash(_):
        os.write(2, b"forrtl: severe (174)\n")
        os._exit(1)

    before = set(psutil.Process().children(recursive=True))
    with (
        pytest.raises(mz.ClusterError, match=r"(?s)ended every worker.*forrtl: severe"),
        mz.cluster(workers=1) as client,
    ):
        children = set(psutil.Process().children(recursive=True)) - before
        list(Workers(client).map(crash, [0]))
    wait_for_the_end_of(children)


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL]
)
def test_nothing_outlives_the_script(tmp_path, number, wait_for_the_end_of):
    (tmp_path / "script.py").write_text(SCRIPT)
    with psutil.Popen(
        [sys.executable, tmp_path / "script.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as script:
        assert script.stdout.readline() == b"started\n"
        time.sleep(0.2)
        children = script.children(recursive=True)
        assert "sleep" in [child.name() for child in children]
        script.send_signal(number)
    wait_for_the_end_of(children)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_worker_computes_on_its_gpu():
    def total(count):
        return torch.ones(count, device="cuda").sum().item(), torch.cuda.device_count()

    with mz.cluster(workers=1, device="cuda") as client:
        assert list(Workers(client).map(total, [3])) == [(3, 1)]
