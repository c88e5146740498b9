"""Describes an allreduce benchmark. The command line uses this module, so it imports no torch."""

from dataclasses import dataclass
from typing import Literal

TYPES = {  # nccl-tests' name: torch's name, and the size in bytes
    "int8": ("int8", 1),
    "uint8": ("uint8", 1),
    "int32": ("int32", 4),
    "int64": ("int64", 8),
    "half": ("float16", 2),
    "bfloat16": ("bfloat16", 2),
    "float": ("float32", 4),
    "double": ("float64", 8),
}
Reduction = Literal["sum", "prod", "max", "min", "avg"]


@dataclass(frozen=True)
class BenchmarkRequest:
    """The options of an allreduce benchmark, as in nccl-tests' `all_reduce_perf`. `sizes` are in bytes."""

    sizes: tuple[int, ...]
    iterations: int = 20
    warmup: int = 5
    checks: int = 1
    type: str = "float"
    op: Reduction = "sum"
