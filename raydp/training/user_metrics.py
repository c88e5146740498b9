"""Computes a workload's own `metrics` over all replicas, so that each sample counts once on any device count."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from raydp.collectives.protocol import Collective, gather, gather_objects
from raydp.core.errors import InputError
from raydp.core.metric import stored_name
from raydp.training.batches import BatchResult, MicroBatch
from raydp.training.devices import HALF, Device
from raydp.training.metrics import Metric

MAX_GATHERED_BYTES = 512 * 2**20
PADDING = -100  # where the batches differ in length; it is what PyTorch and Hugging Face ignore


def user_metrics(given: Mapping[str, Any], device: Device) -> dict[str, Metric]:
    """Returns new metrics for one held-out set, under their stored names. The functions share one set of outputs."""
    whole = WholeSet()

    def new(name: str, metric: Any) -> Metric:
        if not accumulates(metric):
            return _Function(name, metric, whole)
        applies_sigmoid = type(metric).__name__.startswith(("Binary", "Multilabel"))
        return (_OfLogitsOrProbabilities if applies_sigmoid else _Accumulated)(name, metric, device)

    return {stored_name(str(name)): new(name, each) for name, each in given.items()}


def accumulates(metric: Any) -> bool:
    """Returns whether a metric is a torchmetrics object. That library need not be installed, so it is not imported."""
    return hasattr(metric, "metric_state")


def check_size(given: Mapping[str, Any], result: BatchResult, times: float) -> None:
    """Raises `InputError` if a metric needs outputs, and there are none, or `times` as many cannot be gathered."""
    if not given:
        return
    if result.outputs is None or result.targets is None:
        raise InputError(
            "Workload: metrics need the outputs and the targets. A model has to return `logits` for a batch with "
            "`labels`. For anything else, write a step that returns {'loss': ..., 'logits': ..., 'labels': ...}. "
            "The last two may be tuples of tensors."
        )
    if name := next((name for name, each in given.items() if not accumulates(each)), None):
        _refuse_if_too_large(name, _bytes(_pair(result, torch.device("cpu"))) * times)


class WholeSet:
    """Keeps a rank's outputs and targets on the host, and joins those of all ranks in the order of the samples."""

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._last: BatchResult | None = None
        self._joined: list[Any] | None = None
        self.bytes = 0

    def add(self, result: BatchResult) -> None:
        """Keeps a micro-batch, unless it has just been added for another metric."""
        if result is not self._last:
            self._last = result
            self._parts.append(tree_map_only(torch.Tensor, torch.clone, _pair(result, torch.device("cpu"))))
            self.bytes += _bytes(self._parts[-1])

    def joined(self, collective: Collective) -> list[Any]:
        """Returns the outputs and the targets on rank 0, and nothing on the others. Every rank must call this."""
        if self._joined is None:
            parts = [part for own in gather_objects(collective, self._parts) for part in own]
            self._parts, self._joined = [], list(tree_map(_concatenated, *parts)) if collective.rank == 0 else []
        return self._joined


class _Function:
    """A `Metric` that is a function of the whole set's outputs and targets. It is called once, on rank 0."""

    def __init__(self, name: str, function: Callable[[Any, Any], Any], whole: WholeSet) -> None:
        self._name, self._function, self._whole = name, function, whole

    def update(self, batch: MicroBatch, result: BatchResult) -> None:
        self._whole.add(result)
        _refuse_if_too_large(self._name, self._whole.bytes)

    def compute(self, collective: Collective) -> float:
        pair = self._whole.joined(collective)
        return _from_first_rank(collective, self._name, lambda: self._call(pair))

    def _call(self, pair: list[Any]) -> Any:
        try:
            return self._function(*tree_map_only(torch.Tensor, torch.clone, pair))  # it may change them in place
        except Exception:
            if all(leaf.isfinite().all() for leaf in tree_leaves(pair[0])):
                raise
            return math.nan  # scikit-learn refuses the outputs of a model that has diverged


class _Accumulated:
    """A `Metric` that is a torchmetrics object. Only its state is kept, and sent to rank 0 at the end."""

    def __init__(self, name: str, metric: Any, device: Device) -> None:
        self._name, self._place = name, device.data_target
        self._metric = copy.deepcopy(metric).to(self._place)
        self._metric.reset()
        self._has_samples = False
        self._parts = [part for part in self._metric.modules() if accumulates(part)]  # a wrapper has several
        for part in self._parts:
            part.distributed_available_fn = lambda: False  # under Ray Train, it would wait for the other ranks

    def update(self, batch: MicroBatch, result: BatchResult) -> None:
        outputs, targets = _pair(result, self._place)
        if hasattr(self._metric, "num_classes") and _has_a_label_per_token(outputs, targets):
            outputs, targets = outputs[targets != PADDING], targets[targets != PADDING]  # it expects classes in dim 1
            if not len(targets):
                return
        with _naming(self._name), torch.autocast(self._place.type, enabled=False):
            self._metric.update(outputs, targets)
        self._has_samples = True

    def compute(self, collective: Collective) -> float:
        own = [part.metric_state for part in self._parts] if self._has_samples else None
        states = list(filter(None, gather_objects(collective, tree_map_only(torch.Tensor, torch.Tensor.cpu, own))))
        if collective.size > 1 and collective.rank == 0:
            self._metric.cpu()
            for part, *of_ranks in zip(self._parts, *states, strict=False):
                for key, value in _merged(part._reductions, of_ranks):
                    setattr(part, key, value)
        return _from_first_rank(collective, self._name, self._metric.compute)


class _OfLogitsOrProbabilities:
    """A binary or multi-label torchmetrics object.

    Those take a batch for logits only if it has a value outside 0 to 1, so their result depends on where batches are
    cut. This keeps the state for both readings, and lets the whole set decide.
    """

    def __init__(self, name: str, metric: Any, device: Device) -> None:
        self._as_given, self._as_logits = (_Accumulated(name, metric, device) for _ in range(2))
        self._are_logits = False

    def update(self, batch: MicroBatch, result: BatchResult) -> None:
        outputs, targets = result.outputs, result.targets
        if outputs.shape == (*targets.shape, 2):  # a head with a logit for each of the two classes
            outputs, self._are_logits = outputs[..., 1] - outputs[..., 0], True
        result = result._replace(outputs=outputs, targets=targets.long())  # a loss needs them as floats
        self._as_given.update(batch, result)
        if outputs.is_floating_point():
            self._are_logits |= bool(((outputs < 0) | (outputs > 1)).any())
            self._as_logits.update(batch, result._replace(outputs=outputs.float().sigmoid()))

    def compute(self, collective: Collective) -> float:
        return (self._as_logits if gather(collective, [self._are_logits]).any() else self._as_given).compute(collective)


def _merged(reductions: Mapping[str, Any], states: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yields each part of the ranks' states, reduced as torchmetrics does over `torch.distributed`."""
    for key, reduce in reductions.items() if states else ():
        values = [state[key] for state in states]
        if isinstance(values[0], list):
            yield key, [item for items in values for item in items]
        else:
            yield key, reduce(torch.stack(values)) if reduce else torch.stack(values)


def _from_first_rank(collective: Collective, name: str, compute: Callable[[], Any]) -> float:
    """Returns on every rank the number that `compute` gives on rank 0."""
    with _naming(name):
        value = compute() if collective.rank == 0 else 0.0
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise InputError(f"Workload: metrics[{name!r}] returned {found}, and not one number.") from None
    return float(gather(collective, [number])[0])


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """Adds the metric's name to an error, whose traceback may have no line of the user's."""
    try:
        yield
    except Exception as error:
        error.add_note(f"It came from metrics[{name!r}], which is called with the outputs and then the targets.")
        raise


def _pair(result: BatchResult, place: torch.device) -> Any:
    """Returns the outputs and the targets at `place`, with floats of at least 32 bits."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(place, torch.float32 if tensor.dtype in HALF.values() else tensor.dtype)

    return tree_map_only(torch.Tensor, moved, (result.outputs, result.targets))


def _has_a_label_per_token(outputs: Any, targets: Any) -> bool:
    are_tensors = torch.is_tensor(outputs) and torch.is_tensor(targets)
    return are_tensors and outputs.dim() == 3 and outputs.shape[:2] == targets.shape


def _concatenated(*parts: Any) -> torch.Tensor:
    """Joins the micro-batches' tensors along the samples, and pads those that are shorter in another dimension."""
    if not all(torch.is_tensor(part) and part.dim() for part in parts):
        raise InputError("Workload: metrics need outputs and targets that are tensors, with a row for each sample.")
    longest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]

    def padded(part: torch.Tensor) -> torch.Tensor:
        amounts = [
            each for size, most in zip(part.shape[:0:-1], longest[::-1], strict=True) for each in (0, most - size)
        ]
        return F.pad(part, amounts, value=PADDING if part.is_signed() else 0) if any(amounts) else part

    return torch.cat(list(map(padded, parts)))


def _bytes(tensors: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tensors) if torch.is_tensor(leaf))


def _refuse_if_too_large(name: str, size: float) -> None:
    if size > MAX_GATHERED_BYTES:
        raise InputError(
            f"Workload: metrics[{name!r}] is a function, so it needs all of a held-out set's outputs at once. They "
            f"take {size / 2**30:.3g} GiB or more, and the limit is {MAX_GATHERED_BYTES / 2**30:g} GiB. Use a "
            "torchmetrics object, which keeps only running totals. loss and perplexity are there without either."
        )
