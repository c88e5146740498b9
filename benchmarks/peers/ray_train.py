"""The peer for recovery: the toy model under Ray Train, with a checkpoint per epoch as its guide has it."""

import json
import sys
import tempfile
from pathlib import Path

import ray.train.torch
import torch
from torch.utils.data import DataLoader

from raydp.cluster.connection import connect
from tests.support.models import toy


def train(options: dict) -> None:
    workload = toy.build(**options)
    model, first_epoch = workload.model(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first_epoch = state["epoch"] + 1
    parallel = ray.train.torch.prepare_model(model)
    loader = ray.train.torch.prepare_data_loader(DataLoader(workload.train, 8, shuffle=True))
    for epoch in range(first_epoch, 3):
        loader.sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            workload.loss(parallel(inputs), targets).backward()
            optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save(state, Path(folder, "state.pt"))
            first = ray.train.get_context().get_world_rank() == 0
            ray.train.report({"epoch": epoch}, ray.train.Checkpoint.from_directory(folder) if first else None)


if __name__ == "__main__":
    with connect("local"), tempfile.TemporaryDirectory() as storage:
        ray.train.torch.TorchTrainer(
            train,
            train_loop_config=json.loads(sys.argv[1]),
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(storage_path=storage, failure_config=ray.train.FailureConfig(1)),
        ).fit()
