"""Turns a trained model into a pickle that opens with neither raydp nor the user's files."""

import io
import sys
from collections.abc import Iterable

import cloudpickle
import torch
from torch.nn.utils import parametrize

from raydp.training.loaded_workload import LoadedWorkload


def export_model(workload: LoadedWorkload, weights: bytes, own_modules: Iterable[str]) -> bytes:
    """Returns a model with these `weights` as `torch.save` writes it, with the code of `own_modules` inside."""
    model = workload.fresh_model()  # under the trial's seed, for random tensors outside the state dict
    model = model.double() if workload.settings.precision == "fp64" else model
    model.load_state_dict(torch.load(io.BytesIO(weights), weights_only=True))
    for layer in list(model.modules()):  # these refuse to be pickled
        for name in list(getattr(layer, "parametrizations", ())):
            parametrize.remove_parametrizations(layer.eval(), name)
    modules = [sys.modules[name] for name in own_modules if name in sys.modules]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        torch.save(model.cpu().eval(), saved := io.BytesIO(), pickle_module=cloudpickle)
        return saved.getvalue()
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
