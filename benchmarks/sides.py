"""raydp and the peers as processes that stay warm, so that they can take turns of a few seconds.

A shared machine's speed drifts by a third within minutes, which only short turns cancel.
"""

import contextlib
import itertools
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks.measuring import HERE, lend_data

Host = Sequence[str]  # the words that run a shell command there
THIS_HOST: Host = ("sh", "-c")


class Side:
    """One process for each of `hosts`. All get each request, and the first answers."""

    def __init__(self, module: str, hosts: Sequence[Host], **variables: str) -> None:
        self._folder, self._processes = tempfile.TemporaryDirectory(), []
        lend_data(Path(self._folder.name))
        path = os.pathsep.join(filter(None, (str(HERE.parent), os.environ.get("PYTHONPATH"))))
        variables |= {"WORLD_SIZE": str(len(hosts)), "RAYDP_HOME": self._folder.name, "PYTHONPATH": path}
        for rank, host in enumerate(hosts):
            words = ["env", *map("=".join, variables.items()), f"RANK={rank}", sys.executable, "-m", module]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._processes.append(subprocess.Popen([*host, f"exec {shlex.join(words)}"], **pipes))
        self._answer()  # says that it has started, so that its start takes no time from another side's turn

    def ask(self, **request: Any) -> Any:
        for process in self._processes:
            print(json.dumps(request), file=process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        return json.loads(next(line for line in self._processes[0].stdout if line.startswith("= "))[2:])

    def close(self) -> None:
        for process in self._processes:
            process.stdin.close()
        for process in self._processes:
            process.wait()
        self._folder.cleanup()


def serve(answer: Any) -> None:
    """The other end of a `Side`."""
    for result in itertools.chain(["ready"], (answer(**json.loads(line)) for line in sys.stdin)):
        if os.environ["RANK"] == "0":
            print("=", json.dumps(result), flush=True)


@contextlib.contextmanager
def ray_paused() -> Iterator[None]:
    """Stops the Ray that this benchmark started, or its daemons would take a part of a peer's cores."""
    paused = []
    try:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                words = " ".join(process.cmdline())
                if "benchmarks.peers" not in words and process.name().startswith(("python", "ray", "gcs_server")):
                    process.suspend()
                    paused.append(process)
        yield
    finally:
        for process in paused:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def peer_step(peer: Side, **request: Any) -> float:
    with ray_paused():
        return peer.ask(**request)


def our_step(ours: Side, **keys: Any) -> float:
    """Returns the seconds of a step, as a sweep reports them."""
    (trial,) = ours.ask(words=["sweep", "lenet", *(f"{name}={value}" for name, value in keys.items())])["trials"]
    assert trial["status"] == "finished" and "simulated" not in trial["caveats"], trial
    if "contended" in trial["caveats"]:
        on_several_hosts = "devices_per_node" in keys and keys["devices"] > keys["devices_per_node"]
        assert on_several_hosts, trial  # only the daemons of several Ray nodes excuse it
        print("Other processes took time from raydp's cores in this turn.", file=sys.stderr)
    return trial["params"]["batch_size"] / trial["metrics"]["samples_per_sec"]
