"""Turns samples into what the model is called with: `(inputs, targets)` for a `loss`, and else the whole batch."""

import inspect
from collections.abc import Callable, Mapping, Sequence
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
    """The batches of a workload that has a `step`. They may be anything, and all of a batch counts as its inputs.

    The columns of text are left out if the collate function fails on `examples` with them, as a padding one does.
    """

    def __init__(self, collate: Collate | None, examples: Sequence[Any] = ()) -> None:
        super().__init__(collate)
        self._unused: Sequence[str] = ()
        if examples and isinstance(examples[0], Mapping):
            choices = self._columns_to_leave_out(examples[0])
            self._unused = next((each for each in choices if self._collates_without(each, examples)), choices[0])
        if self._unused:
            self.note = f"These columns of the data set are not used, so they are left out: {', '.join(self._unused)}."

    def collate(self, samples: list[Any]) -> Any:
        """Returns the samples as a batch. By default, a list of numbers in a mapping becomes a row of a tensor."""
        samples = [self._trimmed(sample) for sample in samples] if self._unused else samples
        if self.own_collate or not isinstance(samples[0], Mapping):
            batch = super().collate(samples)
            return dict(batch) if isinstance(batch, Mapping) else batch  # torch cannot look inside other mappings
        return {key: _column(key, [sample[key] for sample in samples]) for key in samples[0]}

    def split(self, batch: Any) -> tuple[Any, Any]:
        """Returns the batch, and no targets."""
        return batch, ()

    def _columns_to_leave_out(self, sample: Mapping[str, Any]) -> list[list[str]]:
        """Returns the choices, with the best first."""
        return [[], _text_columns(sample)]

    def _collates_without(self, columns: Sequence[str], examples: Sequence[Any]) -> bool:
        self._unused = columns
        try:
            self.collate(list(examples))
        except Exception:  # if no choice works, it shows again when a batch is made, with the user's line
            return False
        return True

    def _trimmed(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in columns.items() if name not in self._unused}


class Keywords(WholeBatches):
    """The batches for `model(**batch)`.

    As in Hugging Face's Trainer, a column that the model has no argument for is left out. A collate function that needs
    such a column, such as the text that it tokenises, gets all of them.
    """

    def __init__(self, collate: Collate | None, examples: Sequence[Any], model: nn.Module) -> None:
        self._arguments = inspect.signature(model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in self._arguments.values())
        # Hugging Face's models have `**kwargs` too, but they name every column that they use.
        self._may_use_any = takes_any and not is_pretrained(model)
        super().__init__(collate, examples)

    def split(self, batch: Any) -> tuple[Any, Any]:
        """Returns the model's keyword arguments, and no targets."""
        if not isinstance(batch, Mapping):
            raise InputError(
                f"Workload: loss is missing. Only a batch that is a mapping can do without, and this is a "
                f"{type(batch).__name__}. Give a loss, or a step."
            )
        batch = dict(batch) if self.own_collate else self._trimmed(batch)  # whole tensors come without being collated
        if "label" in batch and "labels" not in batch and "label" not in self._arguments:
            batch["labels"] = batch.pop("label")
        return batch, ()

    def _columns_to_leave_out(self, sample: Mapping[str, Any]) -> list[list[str]]:
        names_inputs = any(name in self._arguments and name not in _LABEL_COLUMNS for name in sample)
        candidates = list(sample) if names_inputs and not self._may_use_any else _text_columns(sample)
        unused = [name for name in candidates if name not in (*self._arguments, *_LABEL_COLUMNS)]
        return [unused, []] if names_inputs or not self.own_collate else [[], unused]


def _text_columns(sample: Mapping[str, Any]) -> list[str]:
    return [name for name, value in sample.items() if isinstance(_first_item(value), str)]


def _first_item(value: Any) -> Any:
    while isinstance(value, list) and value:
        value = value[0]
    return value


def _column(name: str, values: list[Any]) -> Any:
    """Returns one column of a batch. PyTorch's own collate would transpose lists, and make floats 64 bits wide."""
    if isinstance(first := _first_item(values), str | Mapping | None):
        return default_collate(values) if isinstance(values[0], Mapping) else values
    if isinstance(values[0], list | np.ndarray | torch.Tensor) and len({np.shape(each) for each in values}) > 1:
        raise InputError(
            f"Workload: the samples' {name} differ in length. "
            "Give a collate function that pads them, such as DataCollatorWithPadding(tokenizer)."
        )
    return torch.tensor(values) if isinstance(first, int | float) else default_collate(values)
