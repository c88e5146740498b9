"""Defines the Ray actor that hosts a replica. The driver imports this module, so only the actor imports torch."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import metadata
from typing import Any

import ray

import raydp
from raydp.cluster.messages import ReplicaConfig, Stack
from raydp.collectives.waiting import is_waiting_for_peers
from raydp.core.events import GpuUsage


def versions() -> dict[str, str]:
    """Returns the versions of Python and of the packages that have to be the same on every node."""
    packages = {name: metadata.version(name) for name in ("ray", "torch", "torchvision")}
    return {"python": ".".join(map(str, sys.version_info[:3])), "raydp": raydp.__version__, **packages}


class ReplicaActor:
    """Runs the driver's calls on one thread. A second thread answers the driver while that one is busy or stuck."""

    def __init__(self, config: ReplicaConfig) -> None:
        self._config = config
        self._replica: Any = None
        self._thread: int | None = None
        self._meter: Any = None

    def versions(self) -> dict[str, str]:
        """Returns this process's versions, without importing torch."""
        return versions()

    def stream(self, work: Callable[..., Iterable[Any]], *arguments: Any) -> Iterator[Any]:
        """Yields what `work(replica, *arguments)` yields, and last a `ReplicaError` if it raises."""
        kind = _host_class(self._config)
        self._thread, failed = threading.get_ident(), False
        try:
            self._replica = self._replica or kind(self._config)
            for item in work(self._replica, *arguments):  # noqa: UP028  (Ray sends values in)
                yield item
        except (Exception, SystemExit) as error:
            failed = True
            yield kind.as_error(error)  # before leaving the group, which makes the other ranks fail too
        finally:
            self._thread = None
        if self._replica:
            self._replica.after_call(failed)  # only here has an error let go of the tensors in its frames

    @ray.method(concurrency_group="control")
    def start_metering(self) -> None:
        """Starts to measure the energy and the utilisation of this actor's GPU."""
        from raydp.cluster.gpu_meter import GpuMeter

        if self._meter:  # of an attempt that failed
            self._meter.usage(())
        self._meter = GpuMeter(str(ray.get_gpu_ids()[0]))

    @ray.method(concurrency_group="control")
    def gpu_usage(self, training: Sequence[tuple[float, float]]) -> GpuUsage | None:
        """Stops measuring, and returns what `GpuMeter.usage` does."""
        meter, self._meter = self._meter, None
        return meter.usage(training) if meter else None

    @ray.method(concurrency_group="control")
    def is_downloading(self) -> bool:
        """Returns whether the node is making progress with a download of built-in data."""
        from raydp.workloads.archives import is_downloading

        return is_downloading()

    @ray.method(concurrency_group="control")
    def stack(self) -> Stack:
        """Returns where the working thread is, and whether it is only waiting for other ranks."""
        if self._thread is None:
            return Stack(text="idle", waiting=True)
        frames = traceback.extract_stack(sys._current_frames()[self._thread])
        shown = [frame for frame in frames if not frame.filename.endswith("torch/nn/modules/module.py")]
        waits_for_loader = any(frame.filename.endswith("torch/utils/data/dataloader.py") for frame in frames)
        report = self._replica.loader_report() if waits_for_loader else ""
        return Stack(text=report or "".join(traceback.format_list(shown[-6:])).rstrip(), waiting=is_waiting_for_peers())


def _host_class(config: ReplicaConfig) -> Any:
    """Returns the class of what the actor holds. It imports only that one, as a script's actor has no use for torch."""
    if config.runs_script:
        from raydp.cluster.script_host import ScriptHost

        return ScriptHost
    from raydp.cluster.replica import Replica

    return Replica


RemoteReplica: Any = ray.remote(concurrency_groups={"control": 1})(ReplicaActor)  # type: ignore[call-overload]
