"""What is timed, and where it is counted. The clock moves only when a test moves it, so every figure is exact."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from raydp.analysis.speed import measure_speed
from raydp.collectives.protocol import SingleProcess, gather
from raydp.core.events import STEP_PARTS, StepTimings
from raydp.core.settings import Settings
from raydp.training.devices import Device
from raydp.training.gradient_sync import BucketedSync
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.loop import train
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
        def wait(self, values, flag):
            clock.now = float(gather(collective, [clock.now]).max())
            return spend("allreduce", super().wait(values, flag))

    def optimizer(model, lr):
        (sgd := torch.optim.SGD(model.parameters(), lr)).register_step_post_hook(lambda *_: spend("optimizer"))
        return sgd

    torch.manual_seed(1)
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
