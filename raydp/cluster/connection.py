"""Joins the user's cluster, or starts a private Ray that talks to nothing but loopback."""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

import ray

from raydp.cluster.ray_private import loopback_only
from raydp.core.errors import InputError
from raydp.core.offline import stop_calls_home
from raydp.core.secrets import without_passwords

_PRIVATE = {
    "enable_worker_prestart": False,  # no replica could use one, as each needs its own environment
    # These feed the dashboard, which is off, and would run on the replicas' cores.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "event_stats": False,
}


@contextlib.contextmanager
def connect(address: str | None) -> Iterator[bool]:
    """Yields whether the cluster is private. A connection that the caller already has is used, and left open."""
    stop_calls_home()
    if ray.is_initialized():
        yield False
        return
    if not sys.stderr.isatty():
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        if address == "local":
            stack.enter_context(loopback_only())
            _init("local", include_dashboard=False, _system_config=dict(_PRIVATE))
        else:
            _check_reachable(address)
            try:
                _init(address)
            except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
                raise InputError(f"address: cannot join the Ray cluster at {address}: {error}") from None
        yield address == "local"


def _init(address: str, **options: Any) -> None:
    """Ray would replace the handler of SIGTERM with one that exits with no word to MLflow."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, **options)
    finally:
        if in_main_thread and handler is not None:
            signal.signal(signal.SIGTERM, handler)


def _check_reachable(address: str) -> None:
    """Left to itself, Ray retries a wrong address for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdigit():
        raise InputError(
            f"address: {without_passwords(address)} is not a head node's HOST:PORT, such as 10.0.0.1:6379. "
            "To run on a cluster elsewhere, use `ray job submit --working-dir . -- raydp sweep JOB`. "
            "To run on this machine, unset RAY_ADDRESS or pass --address local."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"address: no Ray cluster answers at {address} ({error}).") from None
