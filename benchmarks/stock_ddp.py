"""The peer: LeNet under torchrun, DistributedDataParallel and a DataLoader, set up as PyTorch's tutorial does.

Prints the seconds of each epoch as JSON.
"""

import argparse
import json
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, transforms

from raydp.workloads.images import load_images
from raydp.workloads.lenet import lenet_model


class FashionMnist(datasets.FashionMNIST):
    """torchvision's data set, with its tensors taken from raydp's cache in place of a second download."""

    def _check_exists(self) -> bool:
        return True

    def _load_data(self) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = load_images("fashion-mnist").train.tensors
        return images[:, 0].clone(), labels.clone()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    dataset = FashionMnist("", transform=transforms.ToTensor())
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, options.batch_size // dist.get_world_size(), sampler=sampler)
    model = DistributedDataParallel(lenet_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    for _, batch in zip(range(10), loader, strict=False):  # raydp leaves its warm-up out too
        step(*batch)
    seconds = []
    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        dist.barrier()
        began = time.perf_counter()
        for batch in loader:
            step(*batch)
        dist.barrier()
        seconds.append(time.perf_counter() - began)
    if dist.get_rank() == 0:
        print(json.dumps(seconds))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
