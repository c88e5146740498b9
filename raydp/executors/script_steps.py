"""Joins the steps that a script's ranks report, and decides which of them are on the clock."""

import bisect
import itertools
import math
import statistics
from array import array
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from raydp.core.events import Progress, StepTimings
from raydp.core.spec import has_blown_up, warmup_steps
from raydp.probe.channel import PARTS, Step

WINDOW_STEPS = 1000
DIVERGED_STEPS = 20  # in a row, since a GradScaler gets over a few
MAX_RATES = 10_000
_ALLREDUCE, _EVALUATING, _SAVING = map(PARTS.index, ("allreduce", "evaluating", "saving"))

JointStep = Sequence[Step]  # by rank


class ScriptSteps:
    """The steps of one attempt, as far as every rank has reported them.

    A step is off the clock if it is warm-up or compiles, or if any rank evaluated or saved before it. That shows as
    more forward passes without a backward pass, or more saving, than the script does in every step.
    """

    def __init__(self, ranks: int) -> None:
        self._unjoined = [deque[Step]() for _ in range(ranks)]
        self._untimed: list[JointStep] = []
        self._samples, self._batches = array("q", [0]), array("q", [0])  # so far, after each number of steps
        self._first_loss: float | None = None
        self._lost_seconds = [0.0] * ranks
        self.has_loader = False
        self.batch_sizes, self.micro_batches = Counter[int](), Counter[int]()
        self.rates: set[float] = set()
        self.syncing_often = self.blown_up = 0  # steps; the second counts only the latest run of them
        self.same_inputs: list[bool] = []  # on all ranks, in the steps that have checksums
        self.same_weights: list[bool] = []
        self.steady_seconds = self.evaluation_seconds = self.saving_seconds = 0.0

    def __len__(self) -> int:
        return len(self._samples) - 1

    @property
    def diverged(self) -> bool:
        """Whether the loss has blown up, and stayed so."""
        return self.blown_up >= DIVERGED_STEPS

    @property
    def training_seconds(self) -> float:
        """An estimate of the time on the clock so far."""
        seconds = [sum(step[0]["seconds"]) for step in self._untimed]
        return self.steady_seconds + len(seconds) * statistics.median(seconds or [0])

    def samples_by(self, step: int) -> int:
        """Returns the samples that all ranks had trained on after that many steps."""
        return self._samples[min(step, len(self))]

    def epoch(self, batches: int | None) -> tuple[int, int] | None:
        """Returns the steps and the samples of an epoch of so many `batches`. Before one has ended, it estimates."""
        if not (batches and self._batches[-1] and self._samples[-1]):
            return None
        steps = bisect.bisect_left(self._batches, batches)
        if steps <= len(self) and self._batches[steps] == batches:
            return steps, self._samples[steps]
        epochs = self._batches[-1] / batches
        return math.ceil(len(self) / epochs), round(self._samples[-1] / epochs)

    def add(self, steps: Sequence[Sequence[Step]], lost_seconds: Sequence[float]) -> Iterator[Progress | StepTimings]:
        """Takes each rank's new steps, and yields their losses and any timing window that they complete."""
        for rank, queue in enumerate(self._unjoined):
            queue.extend(steps[rank])
            self._lost_seconds[rank] += lost_seconds[rank]
        first = len(self)
        joined = [[queue.popleft() for queue in self._unjoined] for _ in range(min(map(len, self._unjoined)))]
        losses = tuple(map(self._count, joined))
        rates = tuple(next(iter(step[0]["rates"]), math.nan) for step in joined)
        yield Progress(first_step=first, losses=losses, learning_rates=rates)
        self._untimed += joined
        while len(self._untimed) >= 2 * WINDOW_STEPS:  # so that the last window is long enough to show what is usual
            yield from self.window(WINDOW_STEPS)

    def window(self, length: int | None = None) -> Iterator[StepTimings]:
        """Yields the timings of the next steps, or of all that are left, unless they have no samples to count."""
        first, steps = len(self) - len(self._untimed), self._untimed[:length]
        self._untimed = self._untimed[len(steps) :]
        if not (steps and self.samples_by(first + len(steps)) > self.samples_by(first)):
            return
        if sum(map(_has_evaluation, steps)) > len(steps) / 2:
            self.evaluation_seconds += sum(map(_without_evaluation, steps))  # or no step would be left to time
        warmup, evaluates, saves = warmup_steps(len(self)), _evaluates(steps), _unusual(steps, "saves")
        paused = [first + n > 0 and (evaluates[n] or saves[n]) for n in range(len(steps))]
        steady = [
            first + n >= warmup and not (paused[n] or any(each["compiled"] for each in step))
            for n, step in enumerate(steps)
        ]
        by_rank = [[step[rank]["seconds"] for step in steps] for rank in range(len(self._unjoined))]
        totals = [_part_totals(list(itertools.compress(rows, steady))) for rows in by_rank]
        slowest = max(range(len(totals)), key=lambda rank: sum(totals[rank].values()))
        seconds = list(map(sum, by_rank[slowest]))
        self.steady_seconds += (timed := sum(totals[slowest].values()))
        for n in itertools.compress(range(len(steps)), paused):
            self._add_pause(steps[n], max(0.0, seconds[n] - timed / (sum(steady) or 1)), evaluates[n])
            seconds[n] = 0.0
        names = tuple(name for name in totals[0] if name != "data" or self.has_loader)
        lost, self._lost_seconds = max(self._lost_seconds), [0.0] * len(totals)
        yield StepTimings(
            first_step=first,
            seconds=tuple(seconds),
            samples=tuple(self._samples[first + n + 1] - self._samples[first + n] for n in range(len(steps))),
            steady=tuple(steady),
            part_names=names,
            parts=tuple(tuple(parts[name] for name in names) for parts in totals),
            lost_seconds=lost * timed / (sum(map(sum, by_rank[slowest])) or 1),
        )

    def _add_pause(self, step: JointStep, seconds: float, evaluates: bool) -> None:
        """Counts the `seconds` by which a step took longer than usual as evaluating, as saving, or as both."""
        saving = min(seconds, max(each["seconds"][_SAVING] for each in step)) if evaluates else seconds
        self.saving_seconds += saving
        self.evaluation_seconds += seconds - saving

    def _count(self, step: JointStep) -> float | None:
        """Adds one step to the counts, and returns its loss."""
        samples, first = sum(each["samples"] for each in step), step[0]
        self._samples.append(self._samples[-1] + samples)
        self._batches.append(self._batches[-1] + first["batches"])
        self.batch_sizes[samples] += 1
        self.micro_batches[first["batches"]] += 1
        self.syncing_often += first["synced"] > 1
        if len(self.rates) < MAX_RATES or max(first["rates"], default=0) > max(self.rates):
            self.rates.update(first["rates"])
        for name, found in (("inputs", self.same_inputs), ("weights", self.same_weights)):
            sums = [each["checksums"][name] for each in step if name in each["checksums"]]
            if len(sums) == len(step) > 1:
                found.append(math.isclose(min(sums), max(sums), rel_tol=1e-9))
        losses = [each["loss"] for each in step if each["loss"] is not None]
        if not losses:
            return None
        loss = sum(losses) / len(losses)
        self._first_loss = loss if self._first_loss is None and math.isfinite(loss) else self._first_loss
        self.blown_up = self.blown_up + 1 if has_blown_up(loss, self._first_loss or 0) else 0
        return loss


def _unusual(steps: Sequence[JointStep], name: str) -> list[bool]:
    """Returns for each step whether the count `name` is, on any rank, more than twice that of a typical step."""
    counts = [max(each[name] for each in step) for step in steps]  # type: ignore[literal-required]
    usual = statistics.median_low(counts)
    return [count > 2 * usual for count in counts]


def _evaluates(steps: Sequence[JointStep]) -> list[bool]:
    """Returns for each step whether it has an evaluation in it."""
    signs = _unusual(steps, "inferences"), _unusual(steps, "forwards"), map(_has_evaluation, steps)
    return list(map(any, zip(*signs, strict=True)))


def _has_evaluation(step: JointStep) -> bool:
    return any(each["seconds"][_EVALUATING] for each in step)


def _without_evaluation(step: JointStep) -> float:
    """Takes an evaluation out of a step's times, and out of the other ranks' waits for it. Returns its seconds."""
    longest = max(each["seconds"][_EVALUATING] for each in step)
    for seconds in (each["seconds"] for each in step):
        seconds[_ALLREDUCE] = max(0.0, seconds[_ALLREDUCE] - (longest - seconds[_EVALUATING]))
        seconds[_EVALUATING] = 0.0
    return longest


def _part_totals(rows: Sequence[Sequence[float]]) -> dict[str, float]:
    """Returns the seconds in each part of those steps. Saving that is on the clock is done at every step."""
    totals = {name: math.fsum(row[column] for row in rows) for column, name in enumerate(PARTS)}
    totals["other"] += totals.pop("saving") + totals.pop("evaluating")
    return totals
