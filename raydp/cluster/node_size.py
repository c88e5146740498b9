"""Tells a Ray node that raydp starts how much of the machine is its own. Ray itself would count all of it."""

import os

import psutil

from raydp.cluster.ray_private import get_num_cpus
from raydp.core.hardware import usable_cores
from raydp.core.memory import memory_limit
from raydp.core.slurm import granted_cores, granted_gpus, slurm_job

OBJECT_STORE_SHARE = 0.3  # of the memory, as Ray has it
MIN_OBJECT_STORE_BYTES = 80 * 2**20  # Ray takes no less
MAX_OBJECT_STORE_BYTES = 8 * 2**30  # it holds only checkpoints and weights, and Ray refuses more than /dev/shm has


def node_size() -> dict[str, int]:
    """Returns the options of `ray.init` for those resources of which this process may use only a part."""
    options = {}
    if (cores := min(usable_cores(), granted_cores() or usable_cores())) < (os.cpu_count() or 1):
        options["num_cpus"] = min(cores, int(get_num_cpus(override_docker_cpu_warning=True)))
    if (limit := memory_limit()) < psutil.virtual_memory().total:
        store = max(MIN_OBJECT_STORE_BYTES, min(int(limit * OBJECT_STORE_SHARE), MAX_OBJECT_STORE_BYTES))
        options |= {"object_store_memory": store, "_memory": limit - store}
    if slurm_job():  # a GPU that the job pays for counts even if it does not work, or the sweep would fall back to CPUs
        options["num_gpus"] = granted_gpus()
    return options
