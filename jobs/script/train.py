"""An ordinary training script for torchrun, which knows nothing of raydp. It learns to tell spirals apart."""

import argparse
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

ARMS = 5


def spirals(samples, seed):
    generator = torch.Generator().manual_seed(seed)
    arm, radius = torch.randint(ARMS, (samples,), generator=generator), torch.rand(samples, generator=generator)
    angle = 2 * math.pi * (arm / ARMS + radius) + 0.2 * torch.randn(samples, generator=generator)
    return TensorDataset(3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm)


parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=64, help="for each process")
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="output")
args = parser.parse_args()

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(args.seed)

train, (val_points, val_arms) = spirals(16_384, seed=1), spirals(2_048, seed=2).tensors
sampler = DistributedSampler(train, seed=args.seed)
loader = DataLoader(train, args.batch_size, sampler=sampler)
hidden = [layer for _ in range(2) for layer in (nn.Linear(512, 512), nn.ReLU())]
network = nn.Sequential(nn.Linear(2, 512), nn.ReLU(), *hidden, nn.Linear(512, ARMS)).to(device)
model = DistributedDataParallel(network)
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=args.epochs * len(loader))

for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    for points, arms in loader:
        loss = F.cross_entropy(model(points.to(device)), arms.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    if dist.get_rank() == 0:
        with torch.no_grad():
            val_loss = F.cross_entropy(network(val_points.to(device)), val_arms.to(device))
        print(f"epoch {epoch + 1}: train loss {loss:.4f}, val loss {val_loss:.4f}")

if dist.get_rank() == 0:
    Path(args.out).mkdir(exist_ok=True)
    torch.save(network.state_dict(), f"{args.out}/model.pt")
dist.destroy_process_group()
