"""Runs raydp's training loop as a Ray Train worker."""

import json
import tempfile
from pathlib import Path
from typing import Any

import ray.train
import ray.train.torch
import torch.distributed as dist

from raydp.collectives.distributed import Distributed
from raydp.collectives.protocol import Collective, SingleProcess, self_test
from raydp.core.errors import InputError
from raydp.core.events import Checkpointed, Evaluated, Progress, TrialFinished
from raydp.core.spec import TrialSpec
from raydp.training.description import check_length
from raydp.training.devices import open_device
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.loop import train
from raydp.training.trainer import Trainer
from raydp.workloads.loading import load_workload

FORMAT = 2


class TrainWorker:
    """The function that each of Ray Train's workers runs."""

    __name__ = "raydp"

    def __init__(self, spec: TrialSpec, threads: int, has_length: bool) -> None:
        self._spec, self._threads, self._has_length = spec, threads, has_length

    def __call__(self) -> None:
        """Trains this worker's rank of the trial, from Ray Train's latest checkpoint if there is one."""
        settings, torch_device = self._spec.settings, ray.train.torch.get_device()
        device = open_device("cuda" if torch_device.type == "cuda" else "cpu", self._threads, torch_device.index or 0)
        collective = _collective()
        self_test(collective, device.target)
        checkpoint = ray.train.get_checkpoint()
        state = read_checkpoint(checkpoint) if checkpoint else None
        if state == b"":  # the last attempt had finished
            return
        workload = load_workload(self._spec.source, settings, self._spec.data)
        loaded = LoadedWorkload(workload, device, settings.loader_workers, settings.seed)
        check_length(loaded.stream, self._has_length)
        trainer = Trainer(loaded, settings, collective)
        metrics: dict[str, Any] = {}
        for event in train(trainer, state):
            match event:
                case Progress(losses=[*_, loss]):
                    metrics["train_loss"] = loss
                case Evaluated():
                    metrics |= event.metrics
                case Checkpointed():
                    _report(metrics | {"step": event.step}, {"state.pt": event.state})
                case TrialFinished():
                    files = {"weights.pt": event.weights, **event.files}
                    _report(metrics | {"step": event.step, "diverged": event.diverged}, files)
        trainer.close()


def _collective() -> Collective:
    """Returns a collective over the process group that Ray Train has made."""
    if dist.get_world_size() == 1:
        return SingleProcess()
    host = Distributed(dist.new_group(backend="gloo")) if dist.get_backend() == "nccl" else None
    return Distributed(dist.group.WORLD, host)


def read_checkpoint(checkpoint: ray.train.Checkpoint) -> bytes:
    """Returns the state to resume from. It is empty for a training's final checkpoint, which has only weights."""
    with checkpoint.as_directory() as folder:
        if json.loads(Path(folder, "raydp.json").read_text())["format"] > FORMAT:
            raise InputError("The checkpoint was written by a newer raydp. Upgrade to resume from it.")
        state = Path(folder, "state.pt")
        return state.read_bytes() if state.exists() else b""


def _report(metrics: dict[str, Any], files: dict[str, bytes]) -> None:
    """Reports `metrics` to Ray Train, with a checkpoint of `files` unless they are empty."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        Path(folder, "raydp.json").write_text(json.dumps({"format": FORMAT}))
        ray.train.report(
            metrics, checkpoint=ray.train.Checkpoint.from_directory(folder) if any(files.values()) else None
        )
