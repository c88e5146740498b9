"""Turns off torch's random draws, so that a check can see whether anything else depends on how a batch is split."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_Arguments = dict[str, Any]

# What each kind of draw is replaced by, given the arguments of its operator. Nothing is dropped or shuffled.
_TYPICAL: dict[str, Callable[[torch.Tensor, _Arguments], Any]] = {
    "bernoulli": lambda drawn, given: 1,
    "exponential": lambda drawn, given: 1,
    "rand": lambda drawn, given: 0.5,
    "uniform": lambda drawn, given: (given.get("from", 0) + given.get("to", 1)) / 2,
    "randn": lambda drawn, given: 0,
    "normal": lambda drawn, given: given.get("mean", 0),
    "randint": lambda drawn, given: given.get("low", 0),
    "random": lambda drawn, given: given.get("from", 0),
    "randperm": lambda drawn, given: torch.arange(len(drawn)),
}
_DROPOUT_RATES = ("dropout_p", "dropout")  # arguments of the fused kernels for attention and recurrent layers
MAX_REPLACED = 1000  # draws in one block, not counting dropout's


class WithoutDraws(TorchDispatchMode):
    """Makes the usual random operators give a typical value inside the block. Any others stay random.

    It gives up after many draws, because code that draws until it likes the result would otherwise never end.
    """

    _replaced = 0

    @property
    def gave_up(self) -> bool:
        """Whether the draws are random again."""
        return self._replaced >= MAX_REPLACED

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = [argument.name for argument in operator._schema.arguments]
        kind = operator.overloadpacket.__name__.removesuffix("_like").removesuffix("_")
        rates = ("p",) if kind == "native_dropout" else _DROPOUT_RATES
        args = [0.0 if name in rates else value for name, value in zip(names, args, strict=False)]
        kwargs = {name: 0.0 if name in rates else value for name, value in (kwargs or {}).items()}
        result = operator(*args, **kwargs)
        if kind in _TYPICAL and not self.gave_up:
            self._replaced += kind != "bernoulli"
            typical = _TYPICAL[kind](result, dict(zip(names, args, strict=False)) | kwargs)
            result.copy_(torch.as_tensor(typical))
        return result
