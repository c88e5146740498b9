"""What is timed, and where it is counted. The clock moves only when a test moves it, so every figure is exact."""

import os
import subprocess
import sys
import time
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from raydp.analysis.speed import lost_its_cores, measure_speed
from raydp.collectives.protocol import SingleProcess, gather
from raydp.core.events import STEP_PARTS, StepTimings
from raydp.core.settings import Settings
from raydp.training.contention import core_usage, lost_seconds
from raydp.training.devices import Device
from raydp.training.gradient_sync import BucketedSync
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.loader_workers import MicroBatches, WorkerWatch
from raydp.training.loop import train
from raydp.training.timer import StepTimer
from raydp.training.trainer import Trainer
from tests.training import contract
from tests.training.groups import on_replicas


class ManualClock(Device):
    now = 0.0

    def mark(self):
        return self.now


def speed_with(collective, first_step=0.0, evaluation=0.0, **seconds):
    """Trains 2 epochs of 10 steps of 8 samples. Each part of a step takes its `seconds`, and all others take none."""
    clock, steps = ManualClock(1), []

    def spend(part, result=None):
        clock.now += seconds.get(part, 0.0)
        return result

    class Model(nn.Linear):
        def forward(self, inputs):
            if self.training:
                clock.now += 0.0 if steps else first_step
                steps.append(spend("forward"))
            else:
                clock.now += evaluation
            outputs = super().forward(inputs)
            if outputs.requires_grad:
                outputs.register_hook(lambda _: spend("backward"))
            return outputs

    class WaitsForTheSlowest(BucketedSync):
        def wait(self, totals):
            clock.now = float(gather(collective, [clock.now]).max())
            return spend("allreduce", super().wait(totals))

    def seed(_):
        spend("other")

    def optimizer(model, lr):
        (sgd := torch.optim.SGD(model.parameters(), lr)).register_step_post_hook(lambda *_: spend("optimizer"))
        return sgd

    torch.manual_seed(1)
    clock.seed = seed
    work = contract.workload(
        lambda: Model(6, 3),
        contract.classes(80),
        lambda outputs, targets: spend("loss", F.cross_entropy(outputs, targets)),
        augment=lambda inputs: spend("data", inputs),
        optimizer=optimizer,
    )
    settings = Settings(batch_size=8, epochs=2, devices=collective.size)
    started, *events = train(Trainer(LoadedWorkload(work, clock), settings, collective, sync=WaitsForTheSlowest))
    return measure_speed([event for event in events if isinstance(event, StepTimings)], started)


def test_warm_up_and_evaluation_are_left_out_of_an_epoch():
    speed = speed_with(SingleProcess(), forward=0.25, first_step=60, evaluation=7)
    assert (speed.sec_per_epoch, speed.epoch_seconds, speed.samples_per_sec) == (2.5, (2.5, 2.5), 32)
    assert speed.warmup_seconds == 61.25  # a quarter of the 20 steps


@pytest.mark.parametrize("part", STEP_PARTS)
def test_a_delay_shows_in_its_own_part_alone(part):
    speed = speed_with(SingleProcess(), **{part: 0.125})
    assert speed.step_ms == (dict.fromkeys(STEP_PARTS, 0) | {part: 125},) and speed.sec_per_epoch == 1.25


def with_a_slow_rank(collective, _):
    speed = speed_with(collective, forward=(0.125, 0.5)[collective.rank])
    assert (speed.busiest_rank, speed.straggler_ms, speed.sec_per_epoch) == (1, 375, 5)
    assert [(rank["forward"], rank["allreduce"]) for rank in speed.step_ms] == [(125, 375), (500, 0)]


def test_the_slowest_rank_counts_and_the_others_wait_in_the_allreduce(pool):
    assert not (failures := on_replicas(pool, 2, "gloo", with_a_slow_rank)), failures[0]


class Queueing(ManualClock):
    """Like a TPU: a launch returns at once, and its work shows only in the next wait."""

    lazy, tunes_per_shape, is_host, fused_dtypes = True, True, False, ()
    deadline = 0.0

    def launch(self):
        self.deadline = max(self.deadline, self.now) + 0.0625

    def synchronize(self):
        self.now = max(self.now, self.deadline)


@pytest.mark.parametrize("samples", [320, 316, 92], ids=["full batches", "a short last batch", "12 steps"])
def test_steps_that_a_device_has_queued_share_its_time(samples):
    work = contract.workload(data=contract.classes(samples))
    started, *events = contract.run(SingleProcess(), Queueing(1), work, Settings(batch_size=8))[1]
    speed = measure_speed([event for event in events if isinstance(event, StepTimings)], started)
    assert speed.samples_per_sec == 128 and set(speed.block_rates) == {128}
    assert speed.repeats == pytest.approx([samples / 128] * 5)


def test_a_recompile_is_warm_up():
    """The backend is where compiling takes its time. The sequences get longer from the twelfth step on."""
    clock, steps = ManualClock(1), []

    def backend(graph, _):
        clock.now += 100
        return graph

    class Growing(nn.Linear):
        def __init__(self):
            super().__init__(6, 3)
            self.compiled = torch.compile(lambda inputs: inputs.mean(1), backend=backend, dynamic=False)

        def forward(self, inputs):
            steps.extend([0] if self.training else [])
            clock.now += 0.25
            return super().forward(self.compiled(inputs[:, None].repeat(1, 2 if len(steps) < 12 else 3, 1)))

    trainer = Trainer(
        LoadedWorkload(contract.workload(Growing, contract.classes(80)), clock),
        Settings(batch_size=8, epochs=2),
        SingleProcess(),
    )
    started, *events = train(trainer)
    speed = measure_speed([event for event in events if isinstance(event, StepTimings)], started)
    assert (speed.sec_per_epoch, speed.warmup_seconds) == (2.5, 201.5) and "compiled again" in events[-1].notes[0]


@pytest.mark.parametrize(("loading", "expected"), [(1.0, 1.0), (0.125, 0.25)])
def test_batches_that_were_prefetched_do_not_hide_a_slow_loader(loading, expected):
    clock, loader = ManualClock(1), types.SimpleNamespace(busy_seconds=0.0, workers=types.SimpleNamespace(pids=[]))
    timer = StepTimer(clock, loader)
    for step in range(8):
        timer.begin_step(8)
        loader.busy_seconds += loading
        clock.now += 0 if step < 6 else max(0, loading - 0.25)  # six batches were waiting
        timer.lap("data")
        clock.now += 0.25
        timer.lap("forward")
        timer.end_step(steady=step >= 4)
    window = timer.stop(SingleProcess())
    assert sum(window.seconds[4:]) == 4 * expected and window.parts[0][:2] == (4 * expected - 1, 1)


def test_a_loader_workers_first_batch_is_its_warm_up():
    batches = MicroBatches([1, 2], list, WorkerWatch(0))
    first, second = batches[0, [0]], batches[0, [1]]
    assert (first, second.batch) == (([1], 0), [2]) and second.seconds > 0


def test_waiting_for_a_replicas_own_workers_is_no_contention():
    before = {"thread-self": (5.0, 1.0)}
    assert lost_seconds(before, {"thread-self": (10.0, 5.0), "7": (4.0, 4.0)}) == 0
    assert lost_seconds(before, {"thread-self": (6.0, 1.5), "7": (2.0, 7.0)}) == 6
    window = {"first_step": 0, "seconds": (4.0,), "samples": (8,), "steady": (True,)}
    assert [lost_its_cores([StepTimings(**window, lost_seconds=lost)]) for lost in (0.5, 2)] == [False, True]


@pytest.mark.skipif(not core_usage([]), reason="only Linux tells how long a process has waited for a core")
def test_a_process_on_the_same_core_is_noticed():
    def spinning(outputs, targets):
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            pass
        return F.cross_entropy(outputs, targets)

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        _, events = contract.run(SingleProcess(), Device(1), contract.workload(loss=spinning), Settings(batch_size=6))
    finally:
        os.sched_setaffinity(0, cores)
        for other in others:
            other.kill(), other.wait()
    assert lost_its_cores([event for event in events if isinstance(event, StepTimings)])
