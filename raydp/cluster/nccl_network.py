"""Finds out which network NCCL has chosen, and whether this node has a faster one. Only NCCL's log tells the first."""

import contextlib
import re
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from raydp.core.network import Network

ADAPTERS = Path("/sys/class/infiniband")
RELAY_SECONDS = 1.0
_NETWORK = re.compile(r"NCCL INFO Using network ([\w -]*\w)")
_PROVIDER = re.compile(r"NET/OFI Selected [Pp]rovider is (\w+)")


class NcclLog:
    """The log of the processes that get `variables`. It is kept in `folder`, under `name` and the process's id."""

    def __init__(self, folder: Path, name: str, environment: Mapping[str, str]) -> None:
        self._folder, self._name = folder, name
        level = environment.get("NCCL_DEBUG", "").upper()
        # NCCL has only one log, so one that the user has asked for stays where it is.
        is_wanted = level in ("INFO", "TRACE") or "NCCL_DEBUG_FILE" in environment
        ours = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT", "NCCL_DEBUG_FILE": f"{folder}/{name}.%p"}
        self.variables = {} if is_wanted else ours
        self._wants_warnings = level == "WARN" and not is_wanted

    def text(self) -> str:
        """Returns all that NCCL has written."""
        return "".join(path.read_text(errors="replace") for path in sorted(self._folder.glob(f"{self._name}.*")))

    def relay_warnings(self) -> None:
        """Prints NCCL's warnings from now on, if the user has set `NCCL_DEBUG=WARN`. That goes on during a hang."""

        def relay() -> None:
            shown = 0
            while self._folder.exists():
                lines = re.findall(r".*NCCL WARN.*\n", self.text())
                print(*lines[shown:], sep="", end="", flush=True)
                shown = len(lines)
                time.sleep(RELAY_SECONDS)

        if self._wants_warnings:
            threading.Thread(target=relay, name="nccl-warnings", daemon=True).start()

    def network(self) -> Network | None:
        """Returns the network of the latest communicator, or None if the log names none."""
        name = network_in(self.text())
        return Network(name=name, adapter=fast_adapter()) if name else None


def network_in(log: str) -> str | None:
    """Returns the last network that a log names. Libfabric can itself use sockets, so its provider is added."""
    networks, providers = _NETWORK.findall(log), _PROVIDER.findall(log)
    if not networks:
        return None
    return str(f"{networks[-1]} ({providers[-1]})" if providers and networks[-1] != "Socket" else networks[-1])


def fast_adapter() -> str | None:
    """Returns `EFA` or `InfiniBand` if this node has such a port that is up.

    RoCE does not count, as many Ethernet cards offer it on a network that is not set up for it.
    """
    for port in sorted(ADAPTERS.glob("*/ports/*")):
        with contextlib.suppress(OSError):
            if "ACTIVE" in (port / "state").read_text():
                if (port.parents[1] / "device/driver").resolve().name == "efa":
                    return "EFA"
                if (port / "link_layer").read_text().strip() == "InfiniBand":
                    return "InfiniBand"
    return None
