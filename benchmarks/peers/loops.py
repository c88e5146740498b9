"""Plain PyTorch loops, with no Ray and no metrics. Each request times some steps of one.

stock:    DistributedDataParallel and a DataLoader, as PyTorch's tutorial sets them up.
ddp:      DistributedDataParallel with raydp's resident data, memory layout and allocator.
bare:     the same, with no communication at all.
defaults: the bare loop with TF32 convolutions, which PyTorch has unless it is told otherwise.
"""

import functools
import gc
import inspect
import itertools
import os
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from benchmarks.peers.data import FashionMnist, loader, true_fp32
from benchmarks.sides import serve
from raydp.core.settings import Settings
from raydp.training.devices import open_device
from raydp.workloads.lenet import lenet_model
from raydp.workloads.resnet import resnet18_model

BatchSampler = Iterator[tuple[torch.Tensor, torch.Tensor]]
_DDP_OPTIONS = inspect.signature(DistributedDataParallel).parameters
SYNC_BUFFERS = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_OPTIONS else "broadcast_buffers"  # older torch

training_set = functools.cache(FashionMnist)


def loaded(share: int, place: torch.device) -> BatchSampler:
    sampler = DistributedSampler(training_set())
    for images, labels in loader(training_set(), share, place.type == "cuda", sampler=sampler):
        yield images.to(place, non_blocking=True), labels.to(place, non_blocking=True)


def resident(share: int, place: torch.device) -> BatchSampler:
    images, labels = training_set().data[:, None].to(place), training_set().targets.to(place)
    for rows in torch.randperm(len(images), device=place).split(share):
        yield images[rows] / 255, labels[rows]


def seconds_a_step(
    loop: str, workload: str, batch_size: int, max_steps: int, lr: float, precision: str = "fp32"
) -> float:
    """On the slowest rank. A process that has run another loop cannot run `stock`, as its allocator is tuned."""
    on_gpu = os.environ["ACCELERATOR"] == "cuda"
    device = open_device("cuda" if on_gpu else "cpu", 1, dist.get_rank())
    model = {"lenet": lenet_model, "resnet18": resnet18_model}[workload]().to(device.target)
    true_fp32()
    if loop == "stock":
        model = DistributedDataParallel(model)
    else:
        device.begin_trial(Settings(precision=precision))
        if loop == "defaults":
            torch.backends.cudnn.allow_tf32 = True
        if device.prefers_channels_last(precision):
            model = model.to(memory_format=torch.channels_last)
        if loop == "ddp":
            model = DistributedDataParallel(model, gradient_as_bucket_view=True, **{SYNC_BUFFERS: False})
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, fused=(on_gpu and loop != "stock") or None)
    batches = (loaded if loop == "stock" else resident)(batch_size // dist.get_world_size(), device.target)
    warmup = min(10, max_steps // 4)  # as raydp has it
    for count in (warmup, max_steps - warmup):
        dist.barrier()
        began = time.perf_counter()
        for images, labels in itertools.islice(batches, count):
            optimizer.zero_grad()
            with device.autocast(precision):
                loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        device.synchronize()
    seconds = torch.tensor((time.perf_counter() - began) / count, device=device.target)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


if __name__ == "__main__":
    backend = "nccl" if os.environ["ACCELERATOR"] == "cuda" else "gloo"
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group(backend, f"file://{os.environ['RAYDP_HOME']}/store", **place)
    gc.freeze()
    serve(seconds_a_step)
    dist.destroy_process_group()
