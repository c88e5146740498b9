"""The LeNet sweep under Ray Tune over Ray Train, with MLflow, put together as Ray's guides have it."""

import sys
import tempfile
import time
from pathlib import Path

import ray.train.torch
import ray.tune
import torch
import torch.nn.functional as F
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.integration.ray_train import TuneReportCallback

from benchmarks.peers.data import FashionMnist, loader, true_fp32
from benchmarks.watched import watched
from raydp.cluster.connection import connect
from raydp.core.offline import stop_calls_home
from raydp.workloads.lenet import lenet_model


def train(config: dict) -> None:
    model = ray.train.torch.prepare_model(watched(lenet_model(), config["notes"]))
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    share, on_gpu = config["batch_size"] // config["devices"], config["on"] == "cuda"
    true_fp32()
    training, testing = (
        ray.train.torch.prepare_data_loader(loader(FashionMnist(part), share, on_gpu, shuffle=part))
        for part in (True, False)
    )
    began = time.perf_counter()
    for images, labels in training:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    seconds = time.perf_counter() - began
    model.eval()
    with torch.no_grad():
        right = torch.cat([model(images).argmax(1) == labels for images, labels in testing])
    ray.train.report(
        {"test_accuracy": right.float().mean().item(), "sec_per_epoch": seconds}, _checkpoint(model, config)
    )


def _checkpoint(model: torch.nn.Module, config: dict) -> ray.train.Checkpoint | None:
    if ray.train.get_context().get_world_rank():
        return None
    folder = tempfile.mkdtemp(dir=config["storage"])
    torch.save(model.state_dict(), Path(folder, "model.pt"))
    return ray.train.Checkpoint.from_directory(folder)


def trial(config: dict) -> None:
    name = ray.tune.get_context().get_trial_id()
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=config["devices"], use_gpu=config["on"] == "cuda"),
        run_config=ray.train.RunConfig(name=name, storage_path=config["storage"], callbacks=[TuneReportCallback()]),
    ).fit()


if __name__ == "__main__":
    stop_calls_home()
    axes = {"devices": [1, 2], "batch_size": [128, 256], "lr": [0.1, 0.2]}
    with connect("local"), tempfile.TemporaryDirectory() as storage:
        fixed = {"storage": storage, "notes": sys.argv[1], "on": sys.argv[2]}
        results = ray.tune.Tuner(
            # With a core of its own, a trial's driver would leave too few for its workers.
            ray.tune.with_resources(trial, ray.tune.PlacementGroupFactory([{"CPU": 0, "memory": 1}])),
            param_space=fixed | {name: ray.tune.grid_search(values) for name, values in axes.items()},
            tune_config=ray.tune.TuneConfig(max_concurrent_trials=1),  # or the timings would disturb each other
            run_config=ray.tune.RunConfig(
                storage_path=storage,
                callbacks=[MLflowLoggerCallback(f"sqlite:///{storage}/mlflow.db", experiment_name="lenet")],
            ),
        ).fit()
        assert [0 < each.metrics["test_accuracy"] < 1 for each in results] == [True] * 8
