"""Gathers what a finished trial hands over: its weights, and what is known about its score."""

import dataclasses
import io
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from raydp.core.events import (
    LOSS_WEIGHTS_FILE,
    TARGET_LOSS_WEIGHTS_FILE,
    TARGET_WEIGHTS_FILE,
    TrialFinished,
    TrialStarted,
)
from raydp.training.evaluation import Scores
from raydp.training.model_checks import trained_score_notes
from raydp.training.trainer import Trainer

_State = dict[str, Any]


class Results:
    """Follows a trial's evaluations. Rank 0 keeps the weights that first reached the target, in case it is lost."""

    def __init__(self, trainer: Trainer, started: TrialStarted) -> None:
        self._trainer, self._started = trainer, started
        self.chance: float | None = None
        self._target_step: int | None = None
        self._at_target: dict[str, _State] = {}
        self._holds_target = False

    def evaluated(self, step: int, scores: Scores) -> None:
        """Takes the scores that the model has after `step` updates."""
        self.chance = scores.majorities.get(str(self._started.deciding_metric(scores.metrics)), self.chance)
        self._holds_target = self._started.reaches(scores.metrics, self._trainer.settings.target_accuracy)
        if self._holds_target and self._target_step is None and self._trainer.collective.rank == 0:
            self._target_step = step
            self._at_target = {
                TARGET_WEIGHTS_FILE: _weights(self._trainer.model),
                **self._of_loss(TARGET_LOSS_WEIGHTS_FILE),
            }

    def added_to(self, finished: TrialFinished) -> TrialFinished:
        """Returns the event with the weights added."""
        trainer, lost = self._trainer, {} if self._holds_target else self._at_target
        return dataclasses.replace(
            finished,
            weights=serialised(_weights(trainer.model)),
            files={name: serialised(state) for name, state in (self._of_loss(LOSS_WEIGHTS_FILE) | lost).items()},
            target_weights_step=self._target_step if lost else None,
            notes=(*finished.notes, *trained_score_notes(trainer.workload, trainer.model)),
        )

    def state(self) -> list[Any]:
        """Returns what a checkpoint has to keep."""
        return [self.chance, self._target_step, self._at_target]

    def load_state(self, state: list[Any]) -> None:
        """Restores what `state` returned."""
        self.chance, self._target_step, self._at_target = state

    def _of_loss(self, name: str) -> dict[str, _State]:
        """Returns the weights of the loss under `name`, or nothing if the loss is not trained."""
        loss = self._trainer.workload.loss_module
        return {name: _weights(loss)} if any(each.requires_grad for each in loss.parameters()) else {}


def serialised(state: _State) -> bytes:
    """Returns what `torch.save` writes for `state`, with every tensor moved to the host."""
    content = io.BytesIO()
    for name, value in state.items():  # in place, as a state dict carries its layers' versions
        value = tree_map_only(np.generic, np.generic.item, value)  # a scheduler may set such a learning rate
        state[name] = tree_map_only(torch.Tensor, torch.Tensor.cpu, value)
    torch.save(state, content)
    return content.getvalue()


def _weights(module: nn.Module) -> _State:
    """Returns a copy of the module's state dict on the host, in the default memory format."""
    state, copies = module.state_dict(keep_vars=True), dict[int, torch.Tensor]()  # tied weights are saved once
    for name, value in list(state.items()):
        if torch.is_tensor(value):
            if id(value) not in copies:
                copies[id(value)] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
            state[name] = copies[id(value)]
    return state
