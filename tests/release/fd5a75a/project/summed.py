"""The same workload with a loss that is a sum, which `raydp verify` finds fault with."""

import dataclasses

import model
from torch import nn


def build():
    return dataclasses.replace(model.build(), loss=nn.CrossEntropyLoss(reduction="sum"))
