"""The cores, memory and GPUs that this process may use."""

import os

from mizzle.errors import SettingsError

# With torch and xarray loaded, an idle worker takes 210 MiB.
LEAST_MEMORY = 256 * 2**20


def usable_cores() -> int:
    """Not every queue confines a job to its cores, so its variables count too."""
    from dask.system import cpu_count

    names = ["SLURM_CPUS_ON_NODE"]
    if "SLURM_STEP_ID" in os.environ:
        names.append("SLURM_CPUS_PER_TASK")
    if "PBS_JOBID" in os.environ:
        names += ["NCPUS", "PBS_NUM_PPN"]
    return min([cpu_count(), *filter(None, map(_variable, names))])


def usable_memory() -> int:
    from distributed.system import memory_limit

    per_core = _variable("SLURM_MEM_PER_CPU") * _variable("SLURM_CPUS_ON_NODE")
    allocated = (_variable("SLURM_MEM_PER_NODE") or per_core) * 2**20
    return min(memory_limit(), allocated or memory_limit())


def check_memory(memory: int, workers: int) -> None:
    if memory < workers * LEAST_MEMORY:
        raise SettingsError(
            f"A worker needs at least {LEAST_MEMORY >> 20}MB, and the cluster's memory of "
            f"{memory >> 20}MB is shared among {workers}. Give more memory, or fewer workers."
        )


def visible_gpus() -> list[str]:
    """Each as a value for CUDA_VISIBLE_DEVICES."""
    import torch

    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        [name.strip() for name in named.split(",")][:count] if named else [*map(str, range(count))]
    )


def gpus_for(workers: int | None) -> list[str]:
    """One GPU for each worker, or all of them."""
    gpus = visible_gpus()
    if not gpus:
        raise SettingsError("Device 'cuda' is not available: torch sees no GPU on this machine.")
    if workers and workers > len(gpus):
        raise SettingsError(
            f"Each worker needs a GPU of its own, and {workers} workers were asked for where "
            f"torch sees {len(gpus)}."
        )
    return gpus[:workers]


def _variable(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0
