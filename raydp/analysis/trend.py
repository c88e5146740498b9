"""Carries measured throughputs to other device counts, when nothing else is known of the model.

It works on the device time of a sample, `n / throughput(n)`, which perfect scaling would keep constant.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from raydp.analysis.step_model import USUAL_NODES, Bounds, may_leave_a_node

MIN_LOSS = 0.01  # a doubling that loses less than this fraction shows no trend

Scaling = Literal["weak", "strong"]  # with a fixed per-device batch, or a fixed global one


@dataclass(frozen=True, kw_only=True)
class Constants:
    """The constants of the model. `make bench PARTS=trends` fits them to published series."""

    drift: float = 0.02  # the fraction by which each doubling raises the device time of a sample, at the least
    carried: float = 0.05  # the part of the last doubling's relative loss that each further one repeats
    speeding_up: float = 1.1  # a loss that is this many times the one before shows a fixed overhead
    width: float = 0.065  # of the 90% range of a steady series, as a logarithm, for one doubling


class Trend:
    """Predicts from `rates`, the samples per second at two or more device counts. The rest may be unknown."""

    def __init__(
        self,
        rates: Mapping[int, float],
        per_node: int | None,
        constants: Constants | None = None,
        scaling: Scaling | None = None,
    ) -> None:
        self.scaling = scaling
        self._rates, self._per_node, self._constants = rates, per_node, constants or Constants()
        self._counts, self._node = sorted(rates), per_node or USUAL_NODES[-1]
        self._costs = np.array([count / rates[count] for count in self._counts])
        doublings = np.diff(np.log2(self._counts))
        self._losses = np.diff(self._costs) / doublings  # for each doubling, between neighbouring counts
        self._slopes = np.diff(np.log(self._costs)) / doublings  # the same, as relative losses

    def overhead_share(self, devices: int) -> float:
        """Returns how far the losses up to `devices` come from a fixed overhead: 0, 1, or a half if that is unknown.

        With a fixed global batch, such an overhead takes twice the share at each doubling. With a fixed per-device
        batch, the losses die down. The loss on leaving the first node is paid once, and what devices lose inside a
        node, each node loses alone. So only two counts that span nodes can show a fixed overhead beyond one.
        """
        if self.scaling:
            return float(self.scaling == "strong")
        if self._slopes[-1] <= math.log1p(MIN_LOSS) or self._counts[-2] <= self._node < devices:
            return 0.0
        if len(self._losses) == 1:  # the loss from one device to two may be nothing but the start of communication
            return 0.5 if self._counts == [1, 2] else 1.0
        return float(self._losses[-1] > self._constants.speeding_up * self._losses[-2])

    @property
    def has_just_left_a_node(self) -> bool:
        """Whether only the largest measured count spans nodes."""
        return self._counts[-2] <= self._node < self._counts[-1]

    def leaves_a_node(self, devices: int) -> bool:
        """Returns whether that many devices may span nodes, while all the measured counts fit in one."""
        return may_leave_a_node(self._counts[-1], devices, self._per_node)

    def throughput(self, devices: int) -> Bounds:
        """Returns the lowest, the expected and the highest samples per second, as a 90% range."""
        counts, costs, margin = self._counts, self._costs, math.exp(self._constants.width)
        if devices > counts[-1]:
            return self._above(devices)
        if devices < counts[0]:
            # Fewer devices are at worst as efficient as the fewest that ran, and at best as fast.
            rate, ratio = self._rates[counts[0]], devices / counts[0]
            gain = min(max(self._slopes[0] / math.log(2), 0.0), 1.0)
            highest = rate * min(1.0, ratio ** (1 - gain) * margin ** -math.log2(ratio) / math.sqrt(ratio))
            return rate * ratio / margin, float(rate * ratio ** (1 - gain / 2)), float(highest)
        cost = math.exp(np.interp(math.log(devices), np.log(counts), np.log(costs)))
        above = int(np.searchsorted(counts, devices))
        ends = costs[above - (devices not in counts) : above + 1]
        return float(devices / max(ends) / margin), devices / cost, float(devices / min(ends) * margin)

    def _above(self, devices: int) -> Bounds:
        constants, (before, most), last = self._constants, self._counts[-2:], float(self._costs[-1])
        doublings, share = math.log2(devices / most), self.overhead_share(devices)
        dying_down = doublings * (constants.drift + constants.carried * max(0.0, float(self._slopes[-1])))
        per_device = max(0.0, (last - float(self._costs[-2])) / (most - before))
        fixed_overhead = max(dying_down, math.log1p(per_device * (devices - most) / last))
        loss = (1 - share) * dying_down + share * fixed_overhead
        unsteadiness = float(np.abs(self._slopes[-3:]).mean())
        spread = (constants.width + unsteadiness) * math.sqrt(max(1.0, doublings))
        spread += min(share, 1 - share) * (fixed_overhead - dying_down)
        linear = devices / last
        low, expected = linear / math.exp(loss + spread), linear / math.exp(loss)
        high = linear / math.exp(min(loss - spread, dying_down))
        if before <= self._node < devices:  # the edge of a node may hide a fixed overhead
            low = min(low, linear / math.exp(fixed_overhead))
        if self.leaves_a_node(devices):  # a network may cost nothing, or make more devices slower
            low, high = min(low, self._rates[most] / 2), linear
        return low, expected, min(high, max(linear, devices / float(self._costs.min())) * math.exp(constants.width))
