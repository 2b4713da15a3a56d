import datetime

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mizzle as mz
from mizzle.execution.clusters import resources
from mizzle.execution.clusters.settings import ClusterSettings

JOBS = {"kind": "slurm", "memory": "4GB"}


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"kind": "lsf"}, "'local', 'slurm' or 'pbs'"),
        ({"worker": 2}, "Did you mean 'workers'"),
        ({"workers": 0}, "workers = 0"),
        ({"workers": True}, "workers = True"),
        ({"jobs": 2}, "'jobs' does not apply.*set kind to 'slurm' or 'pbs'"),
        ({"address": "a:1", "workers": 2}, "'workers' does not apply to a scheduler"),
        ({"address": "a:1", "scheduler_file": "s.json"}, "not both"),
        ({"address": "a:1", "tls_key": "key.pem"}, "tls_ca_file and tls_cert"),
        ({"kind": "pbs"}, "need the memory"),
        ({"memory": 16}, "with units"),
        ({"memory": "0GB"}, "with units"),
        ({**JOBS, "jobs": 1001}, "1000"),
        ({**JOBS, "workers": 4, "cores": 2}, "4 workers do not fit"),
        ({**JOBS, "walltime": "30"}, "hours:minutes:seconds"),
        ({**JOBS, "walltime": "00:00:00"}, "hours:minutes:seconds"),
        ({**JOBS, "queue": "short\ntouch hit"}, "one word"),
        ({**JOBS, "account": "a --mail-user=b"}, "one word"),
        ({**JOBS, "directives": ["--qos=long\ntouch hit"]}, "one line"),
        ({"workers": 1, "device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(mz.SettingsError, match=message):
        mz.cluster(**settings)


@given(st.text())
def test_a_queue_is_one_plain_word_or_refused(name):
    try:
        queue = ClusterSettings(**JOBS, queue=name).queue
    except mz.SettingsError:
        return
    assert queue.split() == [name] and not set(name) & set("'\"\\#$`;") and name[0] != "-"


@pytest.mark.parametrize(
    "written, hours",
    [("2:30:00", "02:30:00"), ("2-01:00:00", "49:00:00"), (datetime.time(1, 30), "01:30:00")],
)
def test_wall_times_come_out_in_hours(written, hours):
    assert ClusterSettings(**JOBS, walltime=written).walltime == hours


@pytest.mark.parametrize("size", ["16G", "16GB", "16 GiB", "16gb", "16384M"])
def test_sizes_mean_what_they_do_to_a_queue(size):
    assert ClusterSettings(memory=size).memory_bytes == 16 * 2**30


@pytest.mark.parametrize(
    "variables, cores",
    [
        ({}, 64),
        ({"SLURM_CPUS_ON_NODE": "8", "SLURM_CPUS_PER_TASK": "2"}, 8),
        ({"SLURM_CPUS_ON_NODE": "8", "SLURM_CPUS_PER_TASK": "2", "SLURM_STEP_ID": "0"}, 2),
        ({"PBS_JOBID": "1.head", "NCPUS": "4"}, 4),
        ({"NCPUS": "4"}, 64),
    ],
)
def test_an_allocation_limits_the_cores(monkeypatch, variables, cores):
    monkeypatch.setattr("dask.system.cpu_count", lambda: 64)
    monkeypatch.setattr("os.environ", variables)
    assert resources.usable_cores() == cores


def test_an_allocation_limits_the_memory(monkeypatch):
    monkeypatch.setattr("os.environ", {"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_ON_NODE": "3"})
    assert resources.usable_memory() == 300 * 2**20


@pytest.mark.parametrize("count, message", [(0, "sees no GPU"), (2, "3 workers.*sees 2")])
def test_more_workers_than_gpus_are_refused(monkeypatch, count, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(mz.SettingsError, match=message), mz.cluster(workers=3, device="cuda"):
        pass
