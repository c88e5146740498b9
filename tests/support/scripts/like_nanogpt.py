"""A loop with no DataLoader and no epochs. Its batch is global, and rank 0 alone evaluates, first before training."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import DEVICE, RANK, WORLD, OwnClock, flags
from torch import nn
from torch.nn.parallel import DistributedDataParallel

args, clock = flags(steps=60), OwnClock()
MICRO_BATCHES = 2
assert MICRO_BATCHES % WORLD == 0, "the micro-batches do not divide among the processes"
dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
text, passes = torch.arange(5000).square() % 23, MICRO_BATCHES // WORLD
layer = nn.TransformerEncoderLayer(args.width, 2, args.width, batch_first=True)
network = nn.Sequential(nn.Embedding(23, args.width), layer, nn.Linear(args.width, 23)).to(DEVICE)
model, optimizer = DistributedDataParallel(network), torch.optim.AdamW(network.parameters(), args.lr, fused=True)
scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1e38)  # so that the first steps are skipped
torch.manual_seed(RANK)


def get_batch():
    rows = torch.randint(len(text) - 13, (args.batch // MICRO_BATCHES, 1)) + torch.arange(12)
    return text[rows].to(DEVICE), text[rows + 1].to(DEVICE)


def loss_of(module, inputs, targets):
    return F.cross_entropy(module(inputs).transpose(1, 2), targets)


batch = get_batch()
for step in range(args.steps + 1):
    if step % 20 == 0 and RANK == 0:
        with torch.no_grad():
            train, val = (sum(loss_of(network.eval(), *get_batch()) for _ in range(3)) / 3 for _ in range(2))
        network.train()
        clock.pause()
        print(f"step {step}: train loss {train:.4f}, val loss {val:.4f}")
    if step == args.steps:
        break
    optimizer.param_groups[0]["lr"] = args.lr * min((step + 1) / 7, math.cos(step / args.steps))
    for number in range(1, passes + 1):
        model.require_backward_grad_sync = number == passes
        loss = loss_of(model, *batch) / passes
        batch = get_batch()
        scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    clock.step(args.batch // WORLD)
clock.report()
dist.destroy_process_group()
