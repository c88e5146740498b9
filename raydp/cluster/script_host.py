"""Holds a device for one rank of a script. Unlike a `Replica`, it imports no torch and puts nothing on the device."""

import contextlib
import os
import socket
import subprocess
import traceback
from pathlib import Path

import ray

from raydp.cluster.messages import ReplicaConfig, ReplicaError
from raydp.cluster.script_messages import Launch, RankResult
from raydp.cluster.script_rank import ScriptRank
from raydp.cluster.this_node import rank_info, session_folder
from raydp.core.events import RankInfo
from raydp.core.hardware import interface_of, processor_name
from raydp.core.spec import ScriptFolder
from raydp.workloads.working_copy import WorkingCopy


class ScriptHost:
    """What an actor keeps from one trial of a script to the next. The driver calls it through a `ScriptGroup`."""

    rank: ScriptRank  # of the current trial

    def __init__(self, config: ReplicaConfig) -> None:
        self._gpu = str(ray.get_gpu_ids()[0]) if config.accelerator == "cuda" else None
        self._info = rank_info(_gpu_name(self._gpu) if self._gpu else processor_name(), config.threads)
        self._copy: WorkingCopy | None = None

    def rank_info(self) -> tuple[RankInfo, str]:
        """Returns where this actor runs. A script makes its own rendezvous store."""
        return self._info, ""

    def prepare(self, folder: ScriptFolder, copy: Path | None, output_dir: Path) -> tuple[str | None, int]:
        """Makes the node's working copy, if it is given a place for one. Returns its GPU's id, and a free port."""
        output_dir.mkdir(parents=True, exist_ok=True)
        self._copy = WorkingCopy(folder, copy) if copy else None
        with socket.create_server(
            (self._info.address, 0), family=socket.getaddrinfo(self._info.address, 0)[0][0]
        ) as free:
            return self._gpu, free.getsockname()[1]

    def start(self, launch: Launch) -> None:
        """Starts the rank. Its collectives use the interface that Ray does, unless the user has chosen one."""
        if interface := interface_of(self._info.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        self.rank = ScriptRank(launch, session_folder())

    def end(self) -> RankResult:
        """Ends the rank, and returns what it has left."""
        return self.rank.end()

    def tidy(self, output_dir: Path) -> list[str]:
        """Leaves in the trial's folder only what the script has written, and returns the originals that it has changed.

        Every rank must have ended.
        """
        if not self._copy:
            return []
        self._copy.keep_only_what_was_written()
        with contextlib.suppress(OSError):  # unless they are empty
            output_dir.rmdir()
        with contextlib.suppress(OSError):
            output_dir.parent.rmdir()
        return self._copy.changed_originals()

    def after_call(self, failed: bool) -> None:
        """Does nothing, as the script's own process holds the device's memory and the process group."""

    @staticmethod
    def as_error(error: BaseException) -> ReplicaError:
        """Returns an exception in a form that can be sent to the driver."""
        text = f"The script could not be run: {error}" if isinstance(error, OSError) else None
        return ReplicaError(cause="input", text=text or "".join(traceback.format_exception(error)))


def _gpu_name(gpu: str) -> str:
    """Returns the GPU's model name. Asking CUDA would take memory on it that the script could not have."""
    try:
        words = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", f"--id={gpu}"]
        return subprocess.run(words, capture_output=True, text=True, timeout=60, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return "GPU"
