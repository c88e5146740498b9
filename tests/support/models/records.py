"""A data set of records in one file, which is opened once. It misbehaves at record 7 on request."""

import ctypes
import os
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

import raydp


class Records:
    def __init__(self, rows, fault):
        self.count, self.fault, self.file = len(rows), fault, tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.file.write(rows.numpy().tobytes())

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index == 7 and self.fault == "raise":
            raise OSError("the record is damaged")
        if index == 7 and self.fault == "hang":
            ctypes.PyDLL(None).sleep(3600), time.sleep(3600)
        if index == 7 and self.fault == "crash":
            os.abort()
        self.file.seek(20 * index)
        time.sleep(0.001)  # in which another worker seeks too
        row = torch.frombuffer(bytearray(self.file.read(20)), dtype=torch.float32)
        return row[:4], (row[4] > 0).long()


def build(fault=None):
    def collate(samples):
        return default_collate([*samples, "text"] if fault == "collate" else samples)

    data = Records(torch.randn(96, 5), fault)
    return raydp.Workload(model=lambda: nn.Linear(4, 2), train=data, test=data, loss=F.cross_entropy, collate=collate)
