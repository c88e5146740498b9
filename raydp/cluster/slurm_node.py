"""Runs a Ray node as a task of `srun`, until its input ends. Its argument is the head's address."""

import os
import re
import signal
import socket
import sys
import tempfile
from pathlib import Path

from raydp.cluster.node_size import node_size
from raydp.cluster.ray_private import lean_nodes, on_network, worker_node
from raydp.core.errors import InputError

# These describe the one task, and a user's script would take them for its rank and its world's size.
_OF_THE_TASK = re.compile(r"SLURM_(PROCID|LOCALID|NODEID|GTIDS|NTASKS.*|NPROCS|TASKS_PER_NODE|STEP_.*)|PMIX?_.*")


def own_temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    """Returns a folder for Ray's sockets and logs that no other job uses. SLURM's TMPDIR is often too long for them."""
    parent = Path(os.environ.get("RAY_TMPDIR") or "/tmp")
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise InputError(f"Ray cannot keep its files in {parent}: {error.strerror}. Set RAY_TMPDIR.") from None


def main(head: str) -> None:
    """Joins the cluster, with the cores, the memory and the GPUs that the job has on this node."""
    for name in filter(_OF_THE_TASK.fullmatch, list(os.environ)):
        del os.environ[name]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    host, _, port = head.rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port)), timeout=60) as connection:
        address = connection.getsockname()[0]
    with (
        own_temporary_folder() as folder,
        on_network(address),
        lean_nodes(),
        worker_node(head, address, folder, node_size()),
    ):
        sys.stdin.read()


if __name__ == "__main__":
    main(sys.argv[1])
