"""Reads the events that MLPerf's benchmarks log, as `:::MLLOG {"key": ..., "value": ..., "time_ms": ...}`."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from raydp.core.comparable import ComparableRun, Points
from raydp.logs import figures, vocabulary
from raydp.logs.collector import Records, check_epoch_count
from raydp.logs.figures import Speed, speed
from raydp.logs.reader import Reader
from raydp.logs.runs import as_run, epoch_times
from raydp.logs.speeds import scaled
from raydp.logs.text import Line, SkipLine

_MARK = ":::MLLOG"
_CLOCK = speed(0, Speed("steps", seconds=1, covers="run so far"))  # which stops during an evaluation
_SETTINGS = {"global_batch_size", "train_samples", "number_of_ranks", "number_of_nodes", "accelerators_per_node"}
_CLOSING_SHARE = 0.05  # an evaluation that leaves less of its epoch than this has ended the epoch's training


@dataclass
class _RunState:
    """What a run's events say besides its losses and metrics. Times are in seconds."""

    settings: dict[str, float] = field(default_factory=dict)
    has_started: bool = False
    evaluating: float = 0.0  # so far
    evaluation: tuple[float, float] = (0.0, 0.0)  # when the last one began and ended
    epoch: tuple[float, float] | None = None  # the current one's number, and the training clock at its start
    ended_epoch: tuple[float, float] | None = None  # the last one's number and duration
    epoch_seconds: Points = field(default_factory=dict)
    first_step: tuple[int, float] | None = None  # with its time
    last_step: tuple[int, float] | None = None


class MlperfReader(Reader):
    """Reads the losses and evaluations, and works out the speed from the events' times."""

    kind, description = "mlperf", "MLPerf's events"
    cues = (_MARK,)

    def __init__(self, file_name: str) -> None:
        super().__init__(file_name)
        self._states: dict[Records, _RunState] = defaultdict(_RunState)

    def _state(self) -> _RunState:
        return self._states[self.collector.current()]

    def read(self, line: Line) -> bool:
        """Reads one event."""
        _, found, text = line.text.partition(_MARK)
        if not found:
            return False
        try:
            event = json.loads(text)
            key, now, metadata = str(event["key"]), float(event["time_ms"]) / 1000, dict(event.get("metadata") or {})
        except (ValueError, RecursionError, TypeError, KeyError):
            raise SkipLine("an event of MLPerf that is cut off or not valid") from None
        if key in ("init_start", "submission_benchmark") and self._state().has_started:
            self.collector.end_runs()
        state, value, epoch = self._state(), event.get("value"), _number(metadata.get("epoch_num"))
        step, values = _step(metadata, state), value if isinstance(value, dict) else {key: value}
        loss = _number(values.get("train_loss", values.get("reduced_train_loss")))
        if key in _SETTINGS and (setting := _number(value)) and 0 < setting < 2**62:
            state.settings[key] = setting
        elif loss is not None or (key in ("block_start", "block_stop") and step is not None):
            self._add_progress(step, now, {} if loss is None else {figures.LOSS: loss}, epoch, line.source)
        elif key.startswith("eval_") and (result := _number(value)) is not None:
            if figure := vocabulary.held_out_metric(key, any_name=False):
                self.collector.add_evaluation(step, {figure: result}, epoch if step is None else None, line.source)
        else:
            _follow_clock(state, key, now, epoch)
        return True

    def _add_progress(
        self, step: int | None, now: float, values: dict[figures.Figure, float], epoch: float | None, source: str
    ) -> None:
        state = self._state()
        if step is None:
            self.collector.add(None, values, epoch, source)
        elif values or not state.last_step or step > state.last_step[0]:
            is_new = not state.last_step or step != state.last_step[0]
            self.collector.add(step, values | ({_CLOCK: now - state.evaluating} if is_new else {}), source=source)
            if is_new:
                state = self._state()
                state.first_step, state.last_step = state.first_step or (step, now), (step, now)

    def runs(self) -> Iterator[ComparableRun]:
        """Yields the runs that measured anything."""
        runs = (_as_run(records, self._states[records]) for records in self.collector.runs)
        return (run for run in runs if run.losses or run.rates or run.curves)


def _number(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) else None


def _step(metadata: dict[str, Any], state: _RunState) -> int | None:
    """Returns the step of an event. Newer benchmarks count samples instead."""
    step = _number(metadata.get("step_num", metadata.get("step")))
    samples, batch = _number(metadata.get("samples_count")), state.settings.get("global_batch_size")
    if step is None and samples is not None and batch:
        step = samples / batch
    return int(step) if step is not None and step.is_integer() else None


def _follow_clock(state: _RunState, key: str, now: float, epoch: float | None) -> None:
    """Times the evaluations and epochs. Only the next epoch's start shows that one was whole, and that it is one.

    Some benchmarks put their count of samples in `epoch_num`, and the last epoch ends when the target is reached.
    """
    began, ended = state.evaluation
    if key == "run_start":
        state.has_started = True
    elif key == "eval_start":
        state.evaluation = now, math.inf
    elif key == "eval_stop" and ended == math.inf:
        state.evaluation, state.evaluating = (began, now), state.evaluating + now - began
    elif key == "epoch_stop" and state.epoch:
        seconds = now - state.evaluating - state.epoch[1]
        closing = now - ended if 0 <= now - ended < _CLOSING_SHARE * seconds else 0
        state.ended_epoch, state.epoch = (state.epoch[0], seconds - closing), None
    elif key == "epoch_start" and epoch is not None:
        if state.ended_epoch and state.ended_epoch[0] == epoch - 1 >= 0 and 0 < state.ended_epoch[1] < math.inf:
            check_epoch_count(len(state.epoch_seconds))
            state.epoch_seconds[int(epoch) - 1] = state.ended_epoch[1]
        state.epoch, state.ended_epoch = (epoch, now - state.evaluating), None


def _as_run(records: Records, state: _RunState) -> ComparableRun:
    """Returns the run, with its speed from its steps, or failing that from its epochs."""
    settings = state.settings
    devices = settings.get("number_of_nodes", 0) * settings.get("accelerators_per_node", 0)
    records.totals[figures.RANKS] = settings.get("number_of_ranks", devices)
    run, batch = as_run(records, MlperfReader.kind), settings.get("global_batch_size")
    if state.epoch_seconds:
        curves, metrics = {"epoch_seconds": state.epoch_seconds}, epoch_times(state.epoch_seconds)
        run = replace(run, curves=run.curves | curves, metrics=run.metrics | metrics)
    if batch:
        run = replace(run, facts=run.facts | {"batch_size": f"{batch:.0f}"})
    if run.rates and batch and state.first_step and state.last_step and state.last_step[1] > state.first_step[1]:
        (first, began), (last, ended) = state.first_step, state.last_step
        overall = {"wall_samples_per_sec": (last - first) * batch / (ended - began)}
        return replace(scaled(run, batch, "samples/s"), metrics=run.metrics | overall)
    if not run.rates and (samples := settings.get("train_samples")):
        return replace(run, rates={epoch: samples / seconds for epoch, seconds in state.epoch_seconds.items()})
    return run
