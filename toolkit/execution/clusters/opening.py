"""From settings to a client."""

import contextlib
import signal
from typing import TYPE_CHECKING, Any

from mizzle.errors import SettingsError
from mizzle.execution.clusters.settings import ClusterSettings

if TYPE_CHECKING:
    import torch
    from distributed import Client


def cluster(
    kind: str | None = None, *, device: "str | torch.device" = "cpu", **settings: Any
) -> "contextlib.AbstractContextManager[Client]":
    """A dask client for the length of a `with` block, to pass as `client=`.

        with mz.cluster(workers=4) as client: ...
        with mz.cluster("slurm", jobs=8, cores=16, memory="32GB") as client: ...
        with mz.cluster(scheduler_file="scheduler.json") as client: ...

    The settings are those of a run file's [cluster] table. With `device="cuda"` each worker gets
    one GPU. The block does not wait for batch jobs to leave the queue, though its tasks do.
    Whatever was started ends with it.
    """
    if kind is not None:
        settings["kind"] = kind
    return open_cluster(ClusterSettings(**settings), str(device))


def open_cluster(
    settings: ClusterSettings, device: str
) -> "contextlib.AbstractContextManager[Client]":
    on_gpus = device in ("cuda", "cuda:0")
    if not on_gpus and device != "cpu":
        raise SettingsError(
            f"On a cluster the device is 'cpu' or 'cuda', not {device!r}. Each worker gets one "
            "GPU: choose which with CUDA_VISIBLE_DEVICES."
        )
    if settings.joins:
        from mizzle.execution.clusters.joining import join

        return join(settings)
    if settings.kind == "local":
        from mizzle.execution.clusters.local import start_local

        return start_local(settings, on_gpus)
    on_interrupt = signal.getsignal(signal.SIGINT)
    from mizzle.execution.clusters.queues import start_jobs

    # Importing dask-jobqueue turns Ctrl-C into an exit with the status of success.
    if signal.getsignal(signal.SIGINT) is not on_interrupt:
        signal.signal(signal.SIGINT, on_interrupt)
    return start_jobs(settings, on_gpus)
