"""A model whose step takes under a millisecond on one core, as LeNet's does on a GPU."""

from torch import nn

from raydp.workloads.images import classifier, load_images
from raydp.workloads.workload import Workload


def mlp_model() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def build(data: str) -> Workload:
    return classifier(mlp_model, load_images(data), augment=False)
