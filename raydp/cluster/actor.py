"""The Ray actor around a replica. The driver imports this file, so torch is imported only inside it."""

import sys
import threading
import traceback
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import ray

import raydp
from raydp.cluster.messages import ReplicaConfig, Stack

_WAITING_FUNCTIONS = ("synchronize", "blaming_peers", "open_store", "_meet")


def versions() -> dict[str, str]:
    packages = {name: metadata.version(name) for name in ("ray", "torch", "torchvision")}
    return {"python": ".".join(map(str, sys.version_info[:3])), "raydp": raydp.__version__, **packages}


class ReplicaActor:
    """Work runs on one thread. A second answers the driver while that one is busy or stuck."""

    def __init__(self, kind: ReplicaConfig) -> None:
        self._kind = kind
        self._replica: Any = None
        self._thread: int | None = None

    def versions(self) -> dict[str, str]:
        return versions()

    def stream(self, method: str, *arguments: Any) -> Iterator[Any]:
        """What `Replica.<method>` yields, ending in a `Raised` if it fails."""
        from raydp.cluster.replica import Replica, raised

        self._thread = threading.get_ident()
        try:
            self._replica = self._replica or Replica(self._kind)
            for item in getattr(self._replica, method)(*arguments):  # noqa: UP028  (Ray sends values in)
                yield item
        except (Exception, SystemExit) as error:
            yield raised(error)  # first, so that it reaches the driver ahead of the peers' complaints
        else:
            return
        finally:
            self._thread = None
        if self._replica:
            self._replica.leave_group()

    @ray.method(concurrency_group="control")
    def stack(self) -> Stack:
        if self._thread is None:
            return Stack("idle", waiting=True)
        frames = traceback.extract_stack(sys._current_frames()[self._thread])
        own = str(Path(raydp.__file__).parent)
        waiting = any(frame.name in _WAITING_FUNCTIONS and frame.filename.startswith(own) for frame in frames)
        shown = [frame for frame in frames if not frame.name.endswith("_call_impl")]
        return Stack("".join(traceback.format_list(shown[-6:])).rstrip(), waiting)


RemoteReplica: Any = ray.remote(concurrency_groups={"control": 1})(ReplicaActor)  # type: ignore[call-overload]
