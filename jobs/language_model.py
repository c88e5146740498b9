"""An example of a user's own workload: a small character-level transformer.

It learns the text of Python's own reference manual, which every Python has. Lines differ in length, so the
loss is a mean over tokens, not over samples: it returns `(sum, weight)`, which stays exact on any device count.
"""

import pydoc_data.topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, random_split

import raydp

LENGTH = 64
SYMBOLS = 128
PADDING = -100


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, width)
        self.positions = nn.Parameter(torch.zeros(LENGTH, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, SYMBOLS))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        hidden = self.symbols(text) + self.positions[: text.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(text.shape[1], text.device, hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def loss(logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING, reduction="sum")
    return total, (targets != PADDING).sum()


def accuracy(logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return (logits.argmax(-1) == targets).sum(), (targets != PADDING).sum()


def build(width: int = 64, layers: int = 2) -> raydp.Workload:
    lines = {" ".join(line.split()) for text in pydoc_data.topics.topics.values() for line in text.splitlines()}
    codes = [list(line.encode("ascii", "ignore")[: LENGTH + 1]) for line in sorted(lines) if len(line) > 20]
    rows = torch.tensor([row + [PADDING] * (LENGTH + 1 - len(row)) for row in codes])
    train, validation, test = random_split(TensorDataset(rows[:, :-1].clamp(min=0), rows[:, 1:]), [0.8, 0.1, 0.1])
    return raydp.Workload(
        model=lambda: Transformer(width, layers),
        train=train,
        validation=validation,
        test=test,
        loss=loss,
        score=accuracy,
    )
