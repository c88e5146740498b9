"""Tells an actor about the node that it runs on."""

import socket

import ray

from raydp.core.events import RankInfo
from raydp.core.hardware import usable_cores


def rank_info(device: str, threads: int) -> RankInfo:
    """Returns where this actor runs, and on what."""
    return RankInfo(
        host=socket.gethostname(),
        address=ray.util.get_node_ip_address(),
        node_id=ray.get_runtime_context().get_node_id(),
        device=device,
        threads=threads,
        cores=usable_cores(),
    )


def session_folder() -> str:
    """Returns Ray's temporary folder for this cluster."""
    context = ray.get_runtime_context()
    return f"{context.get_temp_dir()}/{context.get_session_name()}"
