"""A training script that computes almost nothing. It prints the seconds of a step, in its fastest block of steps."""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

pairs, device = int(sys.argv[1]), sys.argv[2]
hidden = [layer for _ in range(pairs) for layer in (nn.Linear(4, 4), nn.Tanh())]
model = nn.Sequential(*hidden, nn.Linear(4, 2)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
steps = max(10, 200 // pairs)
loader = DataLoader(
    TensorDataset(torch.randn(2 * steps, 4, device=device), torch.zeros(2 * steps, device=device).long()), 2
)
blocks = []
for _ in range(30):
    began = time.perf_counter()
    for inputs, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    blocks.append((time.perf_counter() - began) / steps)
print(min(blocks))
