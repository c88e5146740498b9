"""Accelerate, whose loader reads one batch ahead, with accumulation and loader workers."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from common import DEVICE, OwnClock, flags, network, points
from torch.utils.data import DataLoader

args, clock = flags(), OwnClock()
accelerator = Accelerator(gradient_accumulation_steps=2, cpu=DEVICE.type == "cpu")
model = network(args.width)
loader, validation = DataLoader(points(), args.batch, shuffle=True, num_workers=1), DataLoader(points(200, 2), 50)
model, optimizer, loader, validation = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), args.lr), loader, validation
)
for epoch in range(args.epochs):
    model.train()
    samples = 0
    for inputs, labels in loader:
        samples += len(labels)
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(inputs), labels))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            clock.step(samples)
            samples = 0
    model.eval()
    with torch.no_grad():
        right = [accelerator.gather_for_metrics(model(inputs).argmax(1) == labels) for inputs, labels in validation]
    accelerator.print(f"epoch {epoch}:", {"accuracy": torch.cat(right).float().mean().item()})
    clock.pause()
clock.report()
accelerator.end_training()
