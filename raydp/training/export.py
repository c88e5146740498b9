"""A trained model as a pickle that opens with neither raydp nor the user's files."""

import io
import sys
from collections.abc import Iterable

import cloudpickle
import torch

from raydp.settings import Settings
from raydp.training.task import Task


def export_model(task: Task, settings: Settings, weights: bytes, own_modules: Iterable[str]) -> bytes:
    model = task.workload.model()
    model = model.double() if settings.precision == "fp64" else model
    model.load_state_dict(torch.load(io.BytesIO(weights), weights_only=True))
    modules = [sys.modules[name] for name in own_modules if name in sys.modules]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(model.cpu().eval()))
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
