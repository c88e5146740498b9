"""Connects to the user's Ray cluster, or starts a private Ray: on loopback, or on the nodes of a SLURM job."""

import atexit
import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray

from raydp.cluster.node_size import node_size
from raydp.cluster.ray_private import Head, lean_nodes, loopback_only, shielded_from_signals
from raydp.cluster.slurm_cluster import slurm_cluster
from raydp.core import slurm
from raydp.core.errors import InputError
from raydp.core.messages import logger
from raydp.core.offline import stop_calls_home
from raydp.core.secrets import without_passwords

LEAVING_SECONDS = 2.0
PRIVATE_RAY_CONFIG = {
    "enable_worker_prestart": False,  # no replica could use one, as each needs its own environment
    "agent_register_timeout_ms": 300_000,  # on a busy machine, an agent's imports alone can outlast the default
    # These feed the dashboard, which is off, and would run on the replicas' cores.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "event_stats": False,
    "debug_dump_period_milliseconds": 0,
    "io_context_event_loop_lag_collection_interval_ms": -1,
    # Each wake-up of a daemon delays a replica, and with it the others. Nothing here depends on these being prompt.
    "gcs_pull_resource_loads_period_milliseconds": 60_000,
    "kill_idle_workers_interval_ms": 2000,
    "local_fs_monitor_interval_ms": 2000,
    "raylet_check_gc_period_milliseconds": 2000,
    "raylet_report_resources_period_milliseconds": 250,
}

_LEAVING_THREAD = "raydp-leaving"
_SUBMIT = "To run on a cluster elsewhere, use `ray job submit --working-dir . -- raydp sweep JOB`."


@contextlib.contextmanager
def connect(address: str | None, keep: bool = False) -> Iterator[bool]:
    """Connects to Ray, and yields whether the cluster is a private one.

    If the caller is already connected, that connection is used and left open. With `keep`, a private Ray stays up for
    the next call. This process still disconnects from it, so the program remains free to call `ray.init` itself.
    """
    stop_calls_home()
    for thread in _unfinished_clean_ups():  # of an interrupted call, in a program that has gone on
        thread.join()
    if ray.is_initialized():
        if ray.util.client.ray.is_connected():
            raise InputError(f"address: this program uses Ray Client (ray://), which raydp cannot. {_SUBMIT}")
        if address == slurm.ADDRESS:
            raise InputError("address: slurm starts a Ray of its own, so call ray.shutdown() first.")
        yield False
        return
    if not sys.stderr.isatty():
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    is_slurm, address = address == slurm.ADDRESS, address or os.environ.get("RAY_ADDRESS") or "local"
    with contextlib.ExitStack() as stack:
        stack.enter_context(leaving_ray(ray.shutdown))
        if address == "local":
            stack.enter_context(loopback_only())
            stack.enter_context(lean_nodes())
            if job := slurm.slurm_job():
                _warn_of_idle_hardware(job)
            _start_private_ray(_kept.address(), **node_size())
            if keep:
                stack.enter_context(_kept.keeping())
        elif is_slurm:
            stack.enter_context(slurm_cluster(_running_head))
        else:
            _check_reachable(address)
            try:
                _init(address)
            except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
                raise InputError(f"address: cannot join the Ray cluster at {address}: {error}") from None
        yield is_slurm or address == "local"


@contextlib.contextmanager
def leaving_ray(clean_up: Callable[[], object]) -> Iterator[None]:
    """Calls `clean_up` when the block ends, but waits for it only briefly if a signal has ended the block.

    The signal may have ended the user's cluster too, and a call to a Ray that has died blocks for a minute and then
    ends this process. Nothing is left behind, as Ray stops a job's actors when its driver exits.
    """
    try:
        yield
    except KeyboardInterrupt:
        earlier = _unfinished_clean_ups()

        def in_turn() -> None:
            for each in earlier:
                each.join()
            clean_up()

        thread = threading.Thread(target=in_turn, name=_LEAVING_THREAD, daemon=True)
        thread.start()
        thread.join(0 if earlier else LEAVING_SECONDS)
        if thread.is_alive():
            atexit.unregister(ray.shutdown)
        raise
    except BaseException:
        clean_up()
        raise
    clean_up()


def _unfinished_clean_ups() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread.name == _LEAVING_THREAD]


class _KeptRay:
    """The private Ray of an earlier sweep, with the environment and the working directory that its workers inherit."""

    def __init__(self) -> None:
        self._head: Head | None = None
        self._surroundings: object = None
        atexit.register(self._stop)  # which runs after whatever is registered later has disconnected

    def address(self) -> str | None:
        """Returns its address. If it has died, or its workers would not be like this process, it is stopped."""
        if self._head and not (self._head.is_alive() and self._surroundings == (dict(os.environ), Path.cwd())):
            self._stop()
        return self._head.address if self._head else None

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """Takes over the private Ray when the block ends, so that `ray.shutdown` then leaves it running."""
        try:
            yield
        finally:
            self._head, self._surroundings = self._head or Head(), (dict(os.environ), Path.cwd())

    def _stop(self) -> None:
        if self._head:
            self._head.stop()
        self._head = None


_kept = _KeptRay()


def _warn_of_idle_hardware(job: slurm.SlurmJob) -> None:
    if not slurm.granted_gpus() and os.path.exists("/dev/nvidiactl"):
        logger.warning(
            f"SLURM job {job.id} was given none of this node's GPUs. Ask for them with --gpus-per-node, or export "
            "CUDA_VISIBLE_DEVICES if your site does not schedule them."
        )
    if job.nodes > 1:
        logger.warning(
            f"SLURM job {job.id} has {job.nodes} nodes, but this Ray runs on {socket.gethostname()} alone, so the rest "
            "are idle. To use them all, pass --address slurm, as clusters/slurm.sbatch does."
        )


@contextlib.contextmanager
def _running_head(**options: Any) -> Iterator[None]:
    with leaving_ray(ray.shutdown), lean_nodes():
        _start_private_ray(None, **options)
        yield


def _start_private_ray(kept_at: str | None, **head: Any) -> None:
    """Starts a head with those options of `ray.init`, unless one has been kept at an address."""
    try:
        with shielded_from_signals() as options:
            if kept_at:
                _init(kept_at, **options)
            else:
                _init("local", include_dashboard=False, _system_config=dict(PRIVATE_RAY_CONFIG), **head, **options)
    except Exception as error:  # Ray raises this very class when its node does not come up
        raise InputError(
            f"Ray could not start on this machine: {error}\n"
            "It keeps its sockets and its logs in the temporary folder. "
            "If that is full, read-only or has a long path, set RAY_TMPDIR to another."
        ) from error


def _init(address: str, **options: Any) -> None:
    """Calls `ray.init`, which crashes if a signal's handler raises in the middle of it.

    It also sets a SIGTERM handler of its own, which would exit without closing the MLflow runs.
    """
    with _first_signal_held():
        ray.init(address, logging_level=logging.ERROR, **options)


@contextlib.contextmanager
def _first_signal_held() -> Iterator[None]:
    """Delays a first SIGINT, SIGTERM or SIGHUP until the block ends, and then restores their handlers."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if in_main_thread else ()
    handlers = {number: handler for number in numbers if (handler := signal.getsignal(number)) is not None}
    held: list[int] = []

    def hold(number: int, _: object) -> None:
        held.append(number)
        signal.signal(number, handlers[signal.Signals(number)])

    for number in (number for number, handler in handlers.items() if callable(handler)):
        signal.signal(number, hold)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])


def _check_reachable(address: str) -> None:
    """Raises at once if nothing listens at `address`. Ray itself would retry a wrong address for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdigit():
        raise InputError(
            f"address: {without_passwords(address)} is not a head node's HOST:PORT, such as 10.0.0.1:6379. "
            f"{_SUBMIT} To run on this machine, unset RAY_ADDRESS or pass --address local."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"address: no Ray cluster answers at {address} ({error}).") from None
