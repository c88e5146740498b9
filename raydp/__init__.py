"""On how many devices, at what batch size and learning rate, should this PyTorch model train?

The names here are the whole public API. Each is imported when first used, so `import raydp` is instant.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from raydp.core.errors import InputError
    from raydp.driver.ray_train import torch_trainer
    from raydp.driver.result import SweepResult
    from raydp.driver.sweep import sweep
    from raydp.job.job import Job
    from raydp.workloads.images import crop_and_flip, load_images
    from raydp.workloads.workload import Workload

__all__ = ["InputError", "Job", "SweepResult", "Workload", "crop_and_flip", "load_images", "sweep", "torch_trainer"]

_MODULES = {
    "InputError": "core.errors",
    "Job": "job.job",
    "SweepResult": "driver.result",
    "Workload": "workloads.workload",
    "crop_and_flip": "workloads.images",
    "load_images": "workloads.images",
    "sweep": "driver.sweep",
    "torch_trainer": "driver.ray_train",
}


def __getattr__(name: str) -> Any:
    """Imports a public name when it is first used."""
    if name not in _MODULES:
        raise AttributeError(f"module 'raydp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"raydp.{_MODULES[name]}"), name)
