"""Workloads whose training may depend on the device count. Each of `flaw`'s words adds one reason."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import raydp

UNSEEDED = np.random.default_rng()


def attention(hidden):
    pairs = hidden.view(-1, 1, 4, 2)
    return F.scaled_dot_product_attention(pairs, pairs, pairs, dropout_p=0.3).flatten(1)


# What each flaw does to the hidden layer in training.
IN_TRAINING = {
    "dropout": lambda hidden: F.dropout(hidden, 0.3),
    "recomputed_dropout": lambda hidden: checkpoint(lambda x: F.dropout(x, 0.3).sin(), hidden, use_reentrant=False),
    "attention_dropout": attention,
    "sampling": lambda hidden: hidden + 0.1 * torch.randn_like(hidden),
    "layer_drop": lambda hidden: hidden * np.random.uniform(0.5, 1.5),
    "numpy_noise": lambda hidden: hidden + torch.as_tensor(np.random.rand(*hidden.shape)).to(hidden),
    "unseeded": lambda hidden: hidden * UNSEEDED.uniform(0.5, 1.5),
    "functional_batch_norm": lambda hidden: F.batch_norm(hidden, None, None, training=True),
    "capacity_50": lambda hidden: hidden * (torch.arange(len(hidden), device=hidden.device) < 50)[:, None],
    "reads_the_batch_size": lambda hidden: hidden * len(hidden) ** 0.1,
}


class Net(nn.Module):
    def __init__(self, flaws):
        super().__init__()
        self.flaws, self.first, self.last = flaws, nn.Linear(4, 8), nn.Linear(8, 3)
        self.norm = nn.BatchNorm1d(8) if "batch_norm" in flaws else nn.Identity()
        self.temperature, self.steps = nn.Parameter(torch.ones(())), 0
        self.register_buffer("seen", torch.zeros(8))
        self.register_buffer("ready", torch.tensor(False))
        if "untrained" in flaws:  # every sample then has the same loss
            nn.init.zeros_(self.last.weight), nn.init.zeros_(self.last.bias)

    def forward(self, inputs):
        self.steps += self.training
        due = "first_batch" in self.flaws or ("late_batch" in self.flaws and self.steps > 20)
        if self.training and due and not self.ready:
            self.first.bias.data.sub_(self.first(inputs).detach().mean(0))
            self.ready.fill_(True)
        hidden = self.norm(self.first(inputs.float() if "fp32_only" in self.flaws else inputs)).tanh()
        if "fp32_inside" in self.flaws:
            hidden = (hidden.float() * self.first.bias.float()).type_as(hidden)
        if "mixed_samples" in self.flaws:
            hidden = hidden - hidden.mean(0)
        for flaw in self.flaws if self.training else ():
            hidden = IN_TRAINING[flaw](hidden) if flaw in IN_TRAINING else hidden
        if "state" in self.flaws and self.training:
            self.seen += hidden.detach().mean(0)
        return (self.last(hidden), self.temperature) if "contrastive" in self.flaws else self.last(hidden)


def contrastive(outputs, _):
    embeddings, temperature = outputs
    own = torch.arange(len(embeddings), device=embeddings.device)
    return F.cross_entropy(embeddings @ embeddings.tanh().T / temperature, own)


def dice(outputs, labels):
    shares, wanted = outputs.softmax(1), F.one_hot(labels, 3)
    return 1 - (2 * (shares * wanted).sum(0) / (shares + wanted).sum(0)).mean()


def class_weights(outputs, labels):
    return F.cross_entropy(outputs, labels, torch.tensor([1.0, 1.0, 20.0]).to(outputs))


def with_its_weight(outputs, labels):
    weights = torch.tensor([1.0, 1.0, 20.0]).to(outputs)
    return F.cross_entropy(outputs, labels, weights, reduction="sum"), weights[labels].sum()


LOSSES = {
    "loss": lambda outputs, labels: F.cross_entropy(outputs, labels, reduction="sum"),
    "class_weights": class_weights,
    "with_its_weight": with_its_weight,
    "token_mean": lambda outputs, labels: F.cross_entropy(outputs, labels, ignore_index=0),
    "contrastive": contrastive,
    "dice": dice,
    "hardest_half": lambda out, y: F.cross_entropy(out, y, reduction="none").topk(-(-len(y) // 2)).values.mean(),
    "hardest_50": lambda out, y: F.cross_entropy(out, y, reduction="none").topk(min(50, len(y))).values.mean(),
}


def build(flaw):
    flaws = flaw.split()
    data = TensorDataset(torch.randn(126, 4), torch.randint(3, (126,)).sort().values)  # listed class by class
    loss = next((LOSSES[each] for each in flaws if each in LOSSES), F.cross_entropy)
    return raydp.Workload(model=lambda: Net(flaws), train=data, test=data, loss=loss)
