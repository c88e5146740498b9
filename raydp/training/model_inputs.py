"""Turns samples into what the model is called with: `(inputs, targets)` for a `loss`, and else the whole batch."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import default_collate

from raydp.core.errors import InputError
from raydp.training.pretrained import is_pretrained

Collate = Callable[[list[Any]], Any]
_LABEL_COLUMNS = ("labels", "label", "label_ids")  # Hugging Face's collators call all of them `labels`


class Pairs:
    """The batches of a workload that has a `loss`. They are `(inputs, targets)`."""

    note: str | None = None

    def __init__(self, collate: Collate | None = None) -> None:
        self.own_collate = collate

    def collate(self, samples: list[Any]) -> Any:
        """Returns the samples as a batch."""
        return (self.own_collate or default_collate)(samples)

    def split(self, batch: Any) -> tuple[Any, Any]:
        """Returns a batch's inputs and targets, and refuses one of the wrong form."""
        if isinstance(batch, tuple | list) and len(batch) == 2:
            return batch[0], batch[1]
        found = f"{len(batch)} members" if isinstance(batch, tuple | list) else f"a {type(batch).__name__}"
        remedy = "Nest inputs as ((a, b), target)."
        if isinstance(batch, Mapping):
            remedy += " To call model(**batch), leave out loss. For a loss of your own on such a batch, write a step."
        raise InputError(f"Workload: a sample must be (input, target), not {found}. {remedy}")


class WholeBatches(Pairs):
    """The batches of a workload that has a `step`. They may be anything, and all of a batch counts as its inputs."""

    def collate(self, samples: list[Any]) -> Any:
        """Returns the samples as a batch. By default, a list of numbers in a mapping becomes a row of a tensor."""
        if self.own_collate or not isinstance(samples[0], Mapping):
            batch = super().collate(samples)
            return dict(batch) if isinstance(batch, Mapping) else batch  # torch cannot look inside other mappings
        return {key: _column(key, [sample[key] for sample in samples]) for key in samples[0]}

    def split(self, batch: Any) -> tuple[Any, Any]:
        """Returns the batch, and no targets."""
        return batch, ()


class Keywords(WholeBatches):
    """The batches for `model(**batch)`.

    As in Hugging Face's Trainer, a column that the model has no argument for is left out. A collate function that needs
    such a column, such as the text that it tokenises, gets all of them. So does a model of the user's own that has
    `**kwargs`, apart from text.
    """

    def __init__(self, collate: Collate | None, model: nn.Module, examples: list[Any]) -> None:
        super().__init__(collate)
        arguments = inspect.signature(model.forward).parameters
        self._takes_label = "label" in arguments
        columns = list(examples[0]) if isinstance(examples[0], Mapping) else []
        names_inputs = any(name in arguments and name not in _LABEL_COLUMNS for name in columns)
        self._unused = [name for name in columns if names_inputs and name not in (*arguments, *_LABEL_COLUMNS)]
        if not is_pretrained(model) and any(each.kind is each.VAR_KEYWORD for each in arguments.values()):
            self._unused = [name for name in columns if name not in arguments and isinstance(examples[0][name], str)]
        try:
            self.collate(examples)
        except KeyError:
            self._unused = []
        except Exception:  # it shows again when a batch is made, with the user's line
            pass
        if self._unused:
            self.note = f"The model has no argument for these columns, so they are left out: {', '.join(self._unused)}."

    def collate(self, samples: list[Any]) -> Any:
        """Returns the samples as a batch, without the unused columns."""
        return super().collate([self._trimmed(sample) for sample in samples] if self._unused else samples)

    def split(self, batch: Any) -> tuple[Any, Any]:
        """Returns the model's keyword arguments, and no targets."""
        if not isinstance(batch, Mapping):
            raise InputError(
                f"Workload: loss is missing. Only a batch that is a mapping can do without, and this is a "
                f"{type(batch).__name__}. Give a loss, or a step."
            )
        batch = dict(batch) if self.own_collate else self._trimmed(batch)  # whole tensors come without being collated
        if "label" in batch and "labels" not in batch and not self._takes_label:
            batch["labels"] = batch.pop("label")
        return batch, ()

    def _trimmed(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in columns.items() if name not in self._unused}


def _column(name: str, values: list[Any]) -> Any:
    """Returns one column of a batch. PyTorch's own collate would transpose lists, and make floats 64 bits wide."""
    first = values[0]
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, str | Mapping | None):
        return default_collate(values) if isinstance(values[0], Mapping) else values
    if isinstance(values[0], list | np.ndarray | torch.Tensor) and len({np.shape(each) for each in values}) > 1:
        raise InputError(
            f"Workload: train has samples whose {name} differ in length. "
            "Give a collate function that pads them, such as DataCollatorWithPadding(tokenizer)."
        )
    return torch.tensor(values) if isinstance(first, int | float) else default_collate(values)
