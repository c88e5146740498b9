"""A workload whose data, made in memory, is some multiple of Fashion-MNIST."""

import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import raydp


def build(times=1):
    images, labels = torch.randint(256, (70_000 * times, 784), dtype=torch.uint8), torch.randint(10, (70_000 * times,))
    return raydp.Workload(
        model=lambda: nn.Linear(784, 10),
        train=TensorDataset(images[: 60_000 * times], labels[: 60_000 * times]),
        test=TensorDataset(images[60_000 * times :], labels[60_000 * times :]),
        loss=F.cross_entropy,
        transform=lambda batch: batch / 255,
    )


def replica_memory(parent):
    """Bytes of the replicas below that process, with each shared page counted once."""
    below = psutil.Process(parent).children(recursive=True)
    replicas = [each for each in psutil.process_iter(["name"]) if each in below and "ray::Replica" in each.info["name"]]
    return sum(each.memory_full_info().pss for each in replicas)
