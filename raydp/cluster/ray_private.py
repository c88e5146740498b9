"""Holds every use of `ray._private`. Ray may change these names in any release, so a test checks that they exist."""

import contextlib
import os
import shlex
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import psutil
from ray._private import node, ray_constants, services, worker
from ray._private.state import available_resources_per_node
from ray._private.utils import estimate_available_memory
from ray._raylet import (  # type: ignore[attr-defined]
    DASHBOARD_AGENT_LISTEN_PORT_NAME,
    METRICS_AGENT_PORT_NAME,
    METRICS_EXPORT_PORT_NAME,
    persist_port,
)

__all__ = [
    "Head",
    "available_resources_per_node",
    "estimate_available_memory",
    "lean_nodes",
    "loopback_only",
    "shielded_from_signals",
]

_ENDING_SIGNALS = {signal.SIGTERM, signal.SIGHUP}
_DASHBOARD_PORTS = (DASHBOARD_AGENT_LISTEN_PORT_NAME, METRICS_AGENT_PORT_NAME, METRICS_EXPORT_PORT_NAME)
_DASHBOARD_AGENT = "--dashboard_agent_command="
# It takes the place of that agent, as a node dies without one. Like the agent, it ends when the node has.
_IDLE_PROGRAM = "import os, time\nnode = os.getppid()\nwhile os.getppid() == node != 1: time.sleep(0.5)"


class Head:
    """The processes that `ray.init` has started. From now on, `ray.shutdown` only disconnects from them."""

    def __init__(self) -> None:
        self._node: Any = worker._global_node
        worker._global_node = None

    @property
    def address(self) -> str:
        """The address to connect to."""
        return str(self._node.gcs_address)

    def is_alive(self) -> bool:
        """Returns whether all of the processes still run."""
        return bool(self._node.remaining_processes_alive())

    def stop(self) -> None:
        """Ends the processes."""
        self._node.destroy_external_storage()
        self._node.kill_all_processes(check_alive=False, allow_graceful=True)


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Makes a Ray head that this process starts inside the block talk to nothing but loopback.

    Ray's API server asks the cloud metadata addresses where it runs, even with usage stats and the dashboard
    off, and no setting stops that. Nothing here needs that server, so it is not started.
    """
    variable = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    before, os.environ[variable] = os.environ.get(variable), "0"  # mock.patch.dict would undo others' changes too
    try:
        with (
            mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        ):
            yield
    finally:
        del os.environ[variable]
        os.environ.update({} if before is None else {variable: before})


@contextlib.contextmanager
def lean_nodes() -> Iterator[None]:
    """Starts each Ray node inside the block without the autoscaler and the dashboard's agent, which nothing here calls.

    Each would take a second to start, and then some time from the replicas' cores.

    A node dies unless its agents report their ports within 15 seconds, which no setting changes, and a busy machine or
    a slow disk can take longer. So the dashboard's is declared to have none. The agent for runtime environments is
    given a port, which is held for it until the block ends. Only Linux lets it listen on a port that is held, so on
    other systems the limit still applies to that agent.
    """
    start_raylet: Any = node.Node.start_raylet
    start_process: Any = services.start_ray_process

    def start_lean(command: list[str], process_type: str, *arguments: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_LOG_MONITOR:  # or it looks for new files ten times a second
            options["env_updates"] = {"RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0"}
        idle = _DASHBOARD_AGENT + shlex.join([sys.executable, "-I", "-S", "-c", _IDLE_PROGRAM])
        command = [idle if word.startswith(_DASHBOARD_AGENT) else word for word in command]
        return start_process(command, process_type, *arguments, **options)

    def start_with_ports(self: node.Node, *arguments: Any, **options: Any) -> Any:
        for name in _DASHBOARD_PORTS:
            persist_port(self.get_session_dir_path(), self.node_id, name, -1)
        if sys.platform == "linux":
            holder = stack.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            self._ray_params.update(runtime_env_agent_port=holder.getsockname()[1])
        return start_raylet(self, *arguments, **options)

    with (
        contextlib.ExitStack() as stack,
        mock.patch.object(node.Node, "start_raylet", start_with_ports),
        mock.patch.object(node.Node, "start_monitor", lambda _: None),
        mock.patch.object(services, "start_ray_process", start_lean),
    ):
        yield


@contextlib.contextmanager
def shielded_from_signals() -> Iterator[dict[str, Any]]:
    """Makes the Ray processes that start inside the block ignore SIGTERM and SIGHUP. It yields options for `ray.init`.

    `timeout`, SLURM and a closed terminal signal them along with the driver, and Ray ends a driver on the spot if its
    node dies first. Linux still ends them with the driver. Elsewhere Ray needs SIGTERM for that, so nothing changes.
    """
    if sys.platform != "linux":
        yield {}
        return
    with mock.patch.object(services, "ConsolePopen", _ShieldedProcess):
        yield {"runtime_env": {"worker_process_setup_hook": f"{__name__}.{accept_signals.__name__}"}}


def accept_signals() -> None:
    """Lets a worker get the signals that its parent blocks, as the user's code and its loader workers may need them."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING_SIGNALS)


class _ShieldedProcess(services.ConsolePopen):
    """A process that starts with the ending signals blocked, and so has to be killed."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)
        try:
            super().__init__(*arguments, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def terminate(self) -> None:
        """Kills the process and all that it has started."""
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.pid)
            for each in (process, *process.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
