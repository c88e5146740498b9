"""Follows a script's forward and backward passes, and says which of them make up a step."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from .loaders import Batch
from .tensors import Number, arrays_in, checksum

_DIFFER_IN_EVAL_MODE = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)


@dataclass(kw_only=True)
class Forward:
    """A forward pass with gradients, which a backward pass may follow."""

    model: int  # its id
    shape: tuple[int, ...]  # of its first input
    checksum: list[Number]
    training: bool
    synced: bool


@dataclass(kw_only=True)
class Pass:
    """A backward pass."""

    drawn: list[Batch]  # from a loader
    forward: Forward | None
    loss: Number | None


@dataclass(kw_only=True)
class StepPasses:
    """The passes of a step that has ended."""

    all: list[Pass]
    in_gradient: list[Pass]  # those whose gradients the optimizer has used
    batch_dimension: int

    def of_one_model(self) -> list[Forward]:
        """Returns the forward passes of `in_gradient` that began with the same model, as micro-batches do."""
        forwards = [each.forward for each in self.in_gradient if each.forward]
        return [each for each in forwards if each.model == forwards[0].model]

    def batches(self) -> list[Batch]:
        """Returns the step's batches as a loader delivered them, or else as they went into the model."""
        if drawn := [batch for each in self.all for batch in each.drawn if batch.samples]:
            return drawn
        shaped = (each for each in self.of_one_model() if len(each.shape) > self.batch_dimension)
        return [Batch(samples=each.shape[self.batch_dimension], checksum=each.checksum) for each in shaped]


class Passes:
    """The passes since the last step."""

    def __init__(self) -> None:
        self.all: list[Pass] = []
        self.forward: Forward | None = None  # the first since the last backward pass
        self.trained_models: set[int] = set()  # that have run in training mode
        self._alike_in_eval_mode: set[int] = set()
        self._first_of_update = 0  # the first pass since any optimizer last updated
        self._first_in_gradient = 0  # or since then, the gradients were last cleared
        self._batch_dimension = 0
        self._watches: list[Any] = []

    def add_forward(self, model: nn.Module, inputs: Any, checked: bool) -> None:
        """Notes the forward pass that begins a micro-batch. With `checked`, it takes a checksum of the inputs."""
        first = next(arrays_in(inputs), None)
        self.forward = Forward(
            model=id(model),
            shape=() if first is None or getattr(first, "is_nested", False) else tuple(first.shape),
            checksum=checksum(arrays_in(inputs)) if checked else [],
            training=model.training,
            synced=getattr(model, "require_backward_grad_sync", False) is True,
        )
        if model.training:
            self.trained_models.add(id(model))
        elif id(model) in self.trained_models - self._alike_in_eval_mode:
            layers = (layer for layer in model.modules() if isinstance(layer, _DIFFER_IN_EVAL_MODE))
            if all(layer.training for layer in layers):
                self._alike_in_eval_mode.add(id(model))

    def watch_for_sequence_first(self, model: nn.Module) -> None:
        """Finds, in the coming forward pass, whether the model's input has its batch in the second dimension."""
        shape: tuple[int, ...] = self.forward.shape if self.forward else ()

        def look(_: nn.Module, inputs: tuple[Any, ...]) -> None:
            seen: Any = getattr(inputs[0], "shape", ()) if inputs else ()
            if len(seen) == 3 and len(shape) > 1 and seen[1] == shape[1] != shape[0]:
                self._batch_dimension = 1

        if not any(hasattr(each, "_orig_mod") or each._compiled_call_impl for each in model.modules()):
            layers = (each for each in model.modules() if getattr(each, "batch_first", None) is False)
            self._watches = [layer.register_forward_pre_hook(look) for layer in layers]

    def stop_watching(self) -> None:
        """Removes the hooks of `watch_for_sequence_first`."""
        while self._watches:
            self._watches.pop().remove()

    def add_backward(self, drawn: list[Batch], loss: Number | None) -> None:
        """Notes a backward pass."""
        self.all.append(Pass(drawn=drawn, forward=self.forward, loss=loss))
        self.forward = None

    @property
    def awaits_backward(self) -> bool:
        """Whether the model has run with gradients since the last update, and no backward pass has."""
        return self.forward is not None and len(self.all) == self._first_of_update

    def gradients_cleared(self) -> None:
        """Notes that the passes so far no longer count towards the next update."""
        self._first_in_gradient = len(self.all)

    def updated(self, ends_step: bool) -> None:
        """Notes an optimizer's update."""
        self.all = [] if ends_step else self.all
        self._first_of_update = self._first_in_gradient = len(self.all)

    def of_step(self) -> StepPasses:
        """Returns the passes of the step that an update is ending."""
        in_gradient = self.all[self._first_in_gradient :] or self.all[-1:]
        return StepPasses(all=self.all, in_gradient=in_gradient, batch_dimension=self._batch_dimension)

    def trains_in_eval_mode(self) -> bool:
        """Returns whether the last pass was of a model that used to train in training mode, where that matters."""
        last = self.all[-1].forward
        return bool(last and not last.training and last.model in self.trained_models - self._alike_in_eval_mode)
