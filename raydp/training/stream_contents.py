"""Looks inside a stream and its samples: whether two reads gave the same, and how the stream may be treated."""

import copy
import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

SHARED_BYTES = 2**20  # an array of this size holds data, and not a position


def fingerprint(value: Any) -> tuple[int, float]:
    """Returns a checksum of the text and the integers in nested samples, and the sum of their floats' magnitudes.

    Objects of other kinds are left out, as they may hold an address or a time.
    """
    checksum, total, pending = 0, 0.0, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, Mapping):
            pending += item.values()
        elif dataclasses.is_dataclass(item):
            pending += (getattr(item, field.name, None) for field in dataclasses.fields(item))
        elif isinstance(item, list | tuple) and not (item and type(item[0]) is type(item[-1]) is int):
            pending += item
        elif isinstance(item, torch.Tensor):
            pending.append((item.float() if item.is_floating_point() else item).to_dense().numpy(force=True))
        elif isinstance(item, str | bytes | int | list | tuple):
            checksum = zlib.crc32(ascii(item).encode(), checksum)
        elif isinstance(item, float) or hasattr(item, "__array_interface__"):  # which NumPy's and PIL's objects have
            numbers = np.asarray(item)
            if numbers.dtype.kind in "fc":
                total += float(np.nan_to_num(np.abs(numbers), posinf=0).sum(dtype=np.float64))
            elif numbers.dtype.kind != "O":
                checksum = zlib.crc32(numbers.tobytes(), checksum)
    return checksum, total


def own_copy(stream: Any) -> Any:
    """Returns a stream that can be read without changing the original, as far as its attributes can be copied."""

    def copied(value: Any) -> Any:
        try:
            is_large = isinstance(value, torch.Tensor | np.ndarray) and value.nbytes >= SHARED_BYTES
            return value if is_large else copy.deepcopy(value)
        except Exception:  # it is something such as a connection
            return value

    duplicate = copy.copy(stream)
    duplicate.__dict__ = {name: copied(value) for name, value in vars(stream).items()}
    return duplicate


def is_cut_by_position(stream: Any) -> bool:
    """Returns whether a Hugging Face stream was made with `.take` or `.skip`, which is how such streams are split.

    Another epoch or a shard changes the order before the cut, and so would mix held-out samples into the training.
    """
    pending = [getattr(stream, "_ex_iterable", None)]
    while pending:
        if type(stage := pending.pop()).__name__ in ("TakeExamplesIterable", "SkipExamplesIterable"):
            return True
        pending += getattr(stage, "ex_iterables", None) or filter(None, [getattr(stage, "ex_iterable", None)])
    return False
