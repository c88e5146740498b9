"""Fits the samples that a target takes at each batch size, and the critical batch size that follows from that.

The steps to a target follow `S(B) = S_min + E_min / B` (McCandlish et al., 2018). In samples, that is
`E(B) = E_min * (1 + B / B_crit)`, where the critical batch `B_crit = E_min / S_min` takes twice the fewest samples.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import log_ndtr, softmax

from raydp.analysis.configurations import Configuration

NOISE = 0.15  # the standard deviation of the logarithm of the samples, between seeds and around the curve
REACH = 4  # the curve extrapolates poorly, so it is trusted only within this factor of a batch size that was trained
PRIOR_FACTOR = 6  # the critical batch is within this factor of the guess, two times in three


class BatchCurve:
    """Holds the posterior of `E_min` and `B_crit` on a grid, so that even one batch size gives an honest range.

    `needed` has the samples that the target took, by batch size. `missed` has those after which it had not been
    reached, which only bound the curve from below. `guess` is the critical batch to expect before any of that.
    """

    def __init__(self, needed: Mapping[int, float], missed: Mapping[int, float], guess: float) -> None:
        self.needed, self.missed = needed, missed
        least = math.log(min(needed.values(), default=1))
        self._log_critical = math.log(guess) + np.linspace(-4, 4, 81)[:, None] * math.log(PRIOR_FACTOR)
        self._log_least = least + (np.linspace(-6, 1, 141) if needed else np.zeros(1))[None, :]
        log_density = -0.5 * ((self._log_critical - math.log(guess)) / math.log(PRIOR_FACTOR)) ** 2
        for batch, samples in needed.items():
            log_density = log_density - 0.5 * ((self._log_samples(batch) - math.log(samples)) / NOISE) ** 2
        for batch, samples in missed.items() if needed else ():
            log_density = log_density + log_ndtr((self._log_samples(batch) - math.log(samples)) / NOISE)
        self._weights = softmax(log_density)

    def _log_samples(self, batch: float) -> np.ndarray:
        return np.asarray(self._log_least + np.logaddexp(0, math.log(batch) - self._log_critical))

    def samples(self, batch: float, deviations: float = 0.0) -> float:
        """Returns the samples to expect at that batch size, moved by that many standard deviations of one trial."""
        logs = self._log_samples(batch)
        mean = float((self._weights * logs).sum())
        spread = math.hypot(math.sqrt((self._weights * (logs - mean) ** 2).sum()), NOISE)
        return math.exp(mean + deviations * spread)

    def critical(self, quantile: float = 0.5) -> float:
        """Returns the critical batch size, or the one that it lies below with that probability."""
        cumulative = self._weights.sum(axis=1).cumsum()
        return math.exp(np.interp(quantile, cumulative, self._log_critical[:, 0]))

    @property
    def is_bracketed(self) -> bool:
        """Whether batch sizes on both sides of the critical one have reached the target."""
        return bool(self.needed) and min(self.needed) <= self.critical() <= max(self.needed)


def batch_curve(configurations: Sequence[Configuration], guess: float | None = None) -> BatchCurve:
    """Returns the curve through the best learning rate of each batch size. The default guess is the largest batch."""
    reached: dict[int, list[tuple[float, float]]] = {}
    missed: dict[int, float] = {}
    for each in configurations:
        if samples := each.training.samples:
            batch = each.training.records[0].ran_with.global_batch
            reached.setdefault(batch, []).append((-each.success_rate, sum(samples) / len(samples)))
        for record in each.trials:
            if record.status in ("finished", "pruned") and record.evaluations:
                batch = record.ran_with.global_batch
                missed[batch] = max(missed.get(batch, 0), record.samples_by(record.evaluations[-1].step))
    needed = {batch: min(results)[1] for batch, results in reached.items()}
    missed = {batch: samples for batch, samples in missed.items() if batch not in needed and samples}
    return BatchCurve(needed, missed, guess or max([*needed, *missed], default=1))
