"""FSDP2, in which each rank has only a shard of the weights."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import DEVICE, RANK, WORLD, OwnClock, flags, network, points
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

args, clock = flags(), OwnClock()
mesh = dist.init_device_mesh(DEVICE.type, (WORLD,))
model = network(args.width).to(DEVICE)
for part in (model[3], model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
sampler, (val_inputs, val_labels) = DistributedSampler(data := points()), points(200, 2).tensors
for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    model.train()
    for inputs, labels in DataLoader(data, args.batch, sampler=sampler):
        F.cross_entropy(model(inputs.to(DEVICE)), labels.to(DEVICE)).backward()
        optimizer.step()
        optimizer.zero_grad()
        clock.step(len(labels))
    model.eval()
    with torch.no_grad():
        loss = F.cross_entropy(model(val_inputs.to(DEVICE)).cpu(), val_labels)
    clock.pause()
    if RANK == 0:
        print(f"validation | loss={loss:.6f}")
clock.report()
dist.destroy_process_group()
