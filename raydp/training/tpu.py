"""Joins a process to a mesh of TPU chips. That has to happen before XLA starts, and cannot be undone."""

import os

from raydp.core.errors import InputError

_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}
_FIRST_PORT = 8476


def part_of_host(local_rank: int, chips: int) -> dict[str, str]:
    """Returns libtpu's variables for a mesh of the first `chips` chips of one host, with a process on each."""
    if chips not in _BOUNDS:
        raise InputError(f"devices: {chips} TPU chips do not form a mesh. Use 1, 2, 4, or the whole slice.")
    return {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": _BOUNDS[chips],
        "TPU_PROCESS_ADDRESSES": ",".join(f"localhost:{_FIRST_PORT + rank}" for rank in range(chips)),
        "TPU_PROCESS_PORT": str(_FIRST_PORT + local_rank),
        "CLOUD_TPU_TASK_ID": str(local_rank),
    }


def join_mesh(local_rank: int, local_size: int, hosts: int) -> None:
    """Gives this process one chip, in a mesh of `local_size` chips on each of `hosts` hosts."""
    from torch_xla._internal import pjrt, tpu

    if tpu.version() in (2, 3, 7):
        raise InputError(f"accelerator: a TPU v{tpu.version()} chip is two devices. raydp runs on v4, v5 and v6.")
    if (hosts, local_size) != (tpu.num_tpu_workers(), tpu.num_available_chips()):
        if hosts > 1:
            raise InputError("devices: a trial on several TPU hosts needs every chip of one slice.")
        os.environ.update(part_of_host(local_rank, local_size))
    os.environ["TPU_VISIBLE_CHIPS"] = str(local_rank)
    pjrt.initialize_multiprocess(local_rank, local_size)  # fills in the rest from the slice's own description
