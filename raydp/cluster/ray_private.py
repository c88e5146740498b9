"""Holds every use of `ray._private`. Ray may change these names in any release, so a test checks that they exist."""

import contextlib
import ipaddress
import os
import shlex
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import psutil
from ray._private import node, parameter, ray_constants, services, worker
from ray._private.state import available_resources_per_node
from ray._private.utils import get_num_cpus
from ray._raylet import (  # type: ignore[attr-defined]
    DASHBOARD_AGENT_LISTEN_PORT_NAME,
    METRICS_AGENT_PORT_NAME,
    METRICS_EXPORT_PORT_NAME,
    AuthenticationTokenLoader,
    Config,
    persist_port,
)

__all__ = [
    "Head",
    "available_resources_per_node",
    "get_num_cpus",
    "lean_nodes",
    "loopback_only",
    "on_network",
    "shielded_from_signals",
    "with_token",
    "worker_node",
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


def loopback_only() -> contextlib.AbstractContextManager[None]:
    """Makes a Ray head that this process starts inside the block talk to nothing but loopback."""
    return on_network("127.0.0.1")


@contextlib.contextmanager
def on_network(address: str) -> Iterator[None]:
    """Prepares for a Ray node with that address to start inside the block. On loopback, it listens nowhere else.

    Ray's API server asks the cloud metadata addresses where it runs, even with usage stats and the dashboard
    off, and no setting stops that. Nothing here needs that server, so it is not started.
    """
    has_peers = not ipaddress.ip_address(address).is_loopback
    with (
        _variables({ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: str(int(has_peers))}),
        mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", has_peers),
    ):
        yield


@contextlib.contextmanager
def with_token(token: str) -> Iterator[None]:
    """Makes Ray demand and use `token` inside the block, here and in child processes. It is written to no file."""

    def read_again() -> None:  # Ray has read its variables when it was imported
        Config.initialize("")
        AuthenticationTokenLoader.reset_cache(AuthenticationTokenLoader.instance())

    try:
        with _variables({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}):
            read_again()
            yield
    finally:
        read_again()


@contextlib.contextmanager
def worker_node(head: str, address: str, folder: str, size: Mapping[str, int]) -> Iterator[None]:
    """Runs a node of the cluster at `head` during the block. `size` has options of `ray.init`.

    `ray start` would take fixed ports, and `ray stop` would end other jobs' nodes too.
    """
    ports = dict.fromkeys(("node_manager_port", "min_worker_port", "max_worker_port"), 0)
    options: dict[str, Any] = {name.lstrip("_"): amount for name, amount in size.items()} | ports
    settings = parameter.RayParams(gcs_address=head, node_ip_address=address, temp_dir=folder, **options)
    # Ray would otherwise take the address that has a route to the internet, which a compute node may lack.
    with mock.patch.object(services, "node_ip_address_from_perspective", lambda _: address):
        started = node.Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=True)
    try:
        yield
    finally:  # a node's agents would outlive it, as they try to report its end to a head that has gone
        for _, process in started.live_processes():
            _kill_with_descendants(process.pid)


@contextlib.contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables during the block. `mock.patch.dict` would undo others' changes too."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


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
            address = self.node_ip_address
            holder = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((address, 0))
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
        _kill_with_descendants(self.pid)


def _kill_with_descendants(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
