"""The length of a trial, its learning rates, and the options of its optimizer."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from raydp.collectives.protocol import SingleProcess
from raydp.core.errors import InputError
from raydp.core.events import Checkpointed, Evaluated, Progress
from raydp.core.settings import Settings
from raydp.training.devices import Device
from raydp.training.schedules import rate_factors
from tests.training import contract


def run(work=None, checkpoint=None, **settings):
    torch.manual_seed(1)
    settings = Settings(**{"lr": 0.1, "batch_size": 10} | settings)
    return contract.run(SingleProcess(), Device(1), work or contract.workload(), settings, checkpoint)


def rates(events):
    return [rate for event in events if isinstance(event, Progress) for rate in event.learning_rates]


@pytest.mark.parametrize(
    ("length", "steps"),
    [({"steps": 12}, 12), ({"samples": 47}, 5), ({"samples": 48}, 6), ({"samples": 1}, 1), ({"epochs": 1.5}, 8)],
)
def test_the_schedule_spans_the_length_in_any_unit(length, steps):
    _, events = run(schedule="linear", **length)
    assert rates(events) == pytest.approx([0.1 * (1 - step / steps) for step in range(steps)])
    assert contract.last(events, Evaluated).step == steps


def test_rounding_adds_no_step_to_a_fraction_of_epochs():
    assert Settings(epochs=1.1, batch_size=1).total_steps(50) == 55


def test_warm_up_and_floor():
    def factors(**settings):
        return [rate_factors(Settings(steps=6, **settings), None)(step) for step in range(6)]

    assert factors(warmup_steps=2) == factors(warmup_ratio=0.2) == [0, 0.5, 1, 1, 1, 1]
    assert factors(warmup_steps=2, schedule="linear", min_lr_ratio=0.2) == pytest.approx([0, 0.5, 1, 0.8, 0.6, 0.4])
    assert factors(schedule="cosine", min_lr_ratio=0.2)[3] == pytest.approx(0.6)
    assert factors(schedule="step", min_lr_ratio=0.05) == pytest.approx([1, 1, 1, 0.1, 0.1, 0.05])


def test_eval_steps():
    assert [each.step for each in run(steps=11, eval_steps=4)[1] if isinstance(each, Evaluated)] == [4, 8, 11]


def test_adams_options_and_no_decay():
    work = contract.workload(lambda: nn.Sequential(nn.Linear(6, 4), nn.LayerNorm(4), nn.PReLU(), nn.Linear(4, 3)))
    trainer, _ = run(work, optimizer="adamw", weight_decay=0.1, no_decay=True, betas=[0.8, 0.9], eps=1e-5)
    names = {parameter: name for name, parameter in trainer.model.named_parameters()}
    groups = trainer.optimizer.param_groups
    assert {each["weight_decay"]: [names[parameter] for parameter in each["params"]] for each in groups} == {
        0.1: ["0.weight", "2.weight", "3.weight"],
        0.0: ["0.bias", "1.weight", "1.bias", "3.bias"],
    }
    assert {(each["betas"], each["eps"]) for each in groups} == {((0.8, 0.9), 1e-5)}


def sequential(optimizer, steps):
    warm_up, decay = lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.ExponentialLR(optimizer, 0.9)
    return lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [3])


SCHEDULERS = {
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.3, steps),
    "with NumPy": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / steps)),
    "restarts": lambda optimizer, steps: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3, 2),
    "sequential": sequential,
    "plateau": lambda optimizer, steps: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.5),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_is_stepped_as_in_a_plain_loop_and_resumes(name):
    work = contract.workload(scheduler=SCHEDULERS[name])
    _, whole = run(work, epochs=6, momentum=0.9)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1, momentum=0.9)
    scheduler, expected = SCHEDULERS[name](optimizer, 30), []
    losses = {each.step: each.metrics["test_loss"] for each in whole if isinstance(each, Evaluated)}
    for step in range(1, 31):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if name != "plateau":
            scheduler.step()
        elif step in losses:
            scheduler.step(losses[step])
    assert rates(whole) == expected and len(set(expected)) > 2
    assert whole[0].own_settings == {"schedule": type(scheduler).__name__}
    for checkpoint in (each for each in whole if isinstance(each, Checkpointed)):
        _, rest = run(work, checkpoint.state, epochs=6, momentum=0.9)
        assert rates(rest) == expected[checkpoint.step :]
        assert torch.equal(contract.losses_of(rest), contract.losses_of(whole)[checkpoint.step :])


def test_a_scheduler_that_cannot_work_is_refused():
    work = contract.workload(scheduler=SCHEDULERS["one cycle"])
    with pytest.raises(InputError, match="warmup_ratio: has no effect"):
        run(work, warmup_ratio=0.1)
    with pytest.raises(InputError, match="returned float, not an LRScheduler"):
        run(dataclasses.replace(work, scheduler=lambda optimizer, steps: 0.5))


def test_a_trial_that_ends_in_its_warm_up_says_so():
    assert any("never reaches" in note for note in run(warmup_steps=500)[1][0].notes)


def test_only_a_scheduler_that_ignores_the_jobs_rate_gets_a_note():
    notes = {name: run(contract.workload(scheduler=each), steps=4)[1][0].notes for name, each in SCHEDULERS.items()}
    assert [name for name, found in notes.items() if any("ignores the job's lr" in note for note in found)] == [
        "one cycle"
    ]
