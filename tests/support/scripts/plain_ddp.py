"""Plain DDP with accumulation and a percentage. `--faults` plants the mistakes that people make."""

import contextlib
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import DEVICE, RANK, WORLD, OwnClock, flags, network, points
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

args = flags(faults="", accumulate=2, samples=1000)
faults = args.faults.split(",")
dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
torch.autograd.set_detect_anomaly("anomaly" in faults)


def collate(samples):
    time.sleep(0.03 * ("slow_loader" in faults))
    return torch.utils.data.default_collate(samples)


data, (val_inputs, val_labels) = points(args.samples), points(200, 2 + RANK * ("own_metric" in faults)).tensors
sampler = None if {"no_sampler", "own_shuffle"} & set(faults) else DistributedSampler(data)
generator = torch.Generator().manual_seed(RANK * ("own_shuffle" in faults))
loader = DataLoader(data, args.batch, sampler is None, sampler, collate_fn=collate, generator=generator)
model = DistributedDataParallel(network(args.width).to(DEVICE))
optimizer = torch.optim.SGD(model.parameters(), 0.02 if "fixed_lr" in faults else args.lr, momentum=0.9)
schedule, clock = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), OwnClock()

for epoch in range(args.epochs):
    if sampler and "no_set_epoch" not in faults:
        sampler.set_epoch(epoch)
    if "no_train_mode" not in faults:
        model.train()
    samples = 0
    for number, (inputs, labels) in enumerate(loader, 1):
        updates, samples = number % args.accumulate == 0 or number == len(loader), samples + len(labels)
        with contextlib.nullcontext() if updates or "always_sync" in faults else model.no_sync():
            outputs = (model.module if "no_wrapper" in faults else model)(inputs.to(DEVICE))
            time.sleep(0.03 * ("slow_rank" in faults and RANK == WORLD - 1))
            (F.cross_entropy(outputs, labels.to(DEVICE)) / args.accumulate).backward()
        if updates:
            optimizer.step()
            if "no_zero_grad" not in faults:
                optimizer.zero_grad()
            time.sleep(0.05 * ("slow_logging" in faults))
            clock.step(samples)
            samples = 0
    schedule.step()
    model.eval()
    with torch.no_grad():
        right = (model.module(val_inputs.to(DEVICE)).argmax(1).cpu() == val_labels).float().mean()
    time.sleep(2 * ("slow_evaluation" in faults))
    clock.pause()
    if RANK == 0 or "own_metric" in faults:
        print(f"Epoch [{epoch + 1}/{args.epochs}] \x1b[32mVal Acc: {100 * right:.2f}%\x1b[0m")
clock.report()
dist.destroy_process_group()
