"""Plain PyTorch loops, with no Ray and no metrics. Each request times some steps of one.

stock:    DistributedDataParallel and a DataLoader, as PyTorch's tutorial sets them up.
ddp:      DistributedDataParallel with raydp's resident data, memory layout and allocator.
bare:     the same, with no communication at all.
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
from torch.utils.data import DistributedSampler, Subset, TensorDataset

from benchmarks import mlp
from benchmarks.measuring import MLP
from benchmarks.peers.data import FashionMnist, loader
from benchmarks.sides import serve
from raydp.core.settings import Settings
from raydp.training.devices import open_device
from raydp.workloads.lenet import lenet
from raydp.workloads.resnet import resnet18, resnet50

BatchSampler = Iterator[tuple[torch.Tensor, torch.Tensor]]
_DDP_OPTIONS = inspect.signature(DistributedDataParallel).parameters
SYNC_BUFFERS = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_OPTIONS else "broadcast_buffers"  # older torch

WORKLOADS = {"lenet": lenet, "resnet18": resnet18, "resnet50": resnet50, MLP: mlp.build}

training_set = functools.cache(lambda data: FashionMnist(source=data))
load = functools.cache(lambda workload, data: WORKLOADS[workload](data))


def loaded(data: str, share: int, place: torch.device) -> BatchSampler:
    sampler = DistributedSampler(training_set(data))
    for images, labels in loader(training_set(data), share, place.type == "cuda", sampler=sampler):
        yield images.to(place, non_blocking=True), labels.to(place, non_blocking=True)


def resident(train: TensorDataset | Subset, share: int, steps: int, place: torch.device) -> BatchSampler:
    images, labels = (each.to(place) for each in getattr(train, "dataset", train).tensors)  # synthetic images repeat
    order = torch.randperm(len(train))[: steps * share] % len(images)
    for rows in order.to(place).split(share):
        yield images.index_select(0, rows) / 255, labels.index_select(0, rows)


def seconds_a_step(
    loop: str, workload: str, data: str, batch_size: int, max_steps: int, lr: float, precision: str = "fp32"
) -> float:
    """On the slowest rank. A process that has run another loop cannot run `stock`, as its allocator is tuned."""
    on_gpu, share = os.environ["ACCELERATOR"] == "cuda", batch_size // dist.get_world_size()
    device = open_device("cuda" if on_gpu else "cpu", 1, dist.get_rank())
    model = load(workload, data).model().to(device.target)
    if loop == "stock":
        torch.backends.cudnn.allow_tf32 = precision != "fp32"
        model, batches = DistributedDataParallel(model), loaded(data, share, device.target)
    else:
        device.begin_trial(Settings(precision=precision))
        batches = resident(load(workload, data).train, share, max_steps, device.target)
        if device.prefers_channels_last(precision):
            model = model.to(memory_format=torch.channels_last)
        if loop == "ddp":
            model = DistributedDataParallel(model, gradient_as_bucket_view=True, **{SYNC_BUFFERS: False})
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, fused=(on_gpu and loop != "stock") or None)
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
    place |= {"device_id": torch.device("cuda", place["rank"])} if backend == "nccl" else {}
    dist.init_process_group(backend, f"file://{os.environ['RAYDP_HOME']}/store", **place)
    gc.freeze()
    serve(seconds_a_step)
    dist.destroy_process_group()
