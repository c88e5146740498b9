"""Finds out from a dead replica's log whether a kernel that failed on its GPU ended it.

After a kernel has failed, as one does on a label out of range, even freeing a tensor can throw a C++ exception. That
aborts the process before it can report the error, so to Ray it looks like any other death.
"""

import re
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydp.cluster.this_node import session_folder

WAIT_SECONDS = 10.0  # for a process to start on the node, which may itself be gone
_KERNEL_ERRORS = (  # CUDA's others, such as an ECC error, may lie with the hardware, so a retry can help
    "device-side assert triggered",
    "an illegal memory access was encountered",
    "an illegal instruction was encountered",
    "misaligned address",
)
_ABORT = re.compile(rf"Unhandled exception: .*(CUDA error: ({'|'.join(_KERNEL_ERRORS)}))")  # as Ray logs it


def fatal_kernel_error(node_id: str, worker_id: str) -> str | None:
    """Returns the kernel's error that has aborted a Ray worker, or None if none has or its node does not answer."""
    on_its_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
    asked = _read_log.options(scheduling_strategy=on_its_node).remote(worker_id)
    try:
        return ray.get(asked, timeout=WAIT_SECONDS)
    except ray.exceptions.RayError:
        ray.cancel(asked)
        return None


@ray.remote(num_cpus=0, max_retries=0)
def _read_log(worker_id: str) -> str | None:
    for path in Path(session_folder(), "logs").glob(f"worker-{worker_id}-*.err"):
        with path.open(errors="replace") as lines:
            if found := next(filter(None, map(_ABORT.search, lines)), None):
                return found[1]
    return None
