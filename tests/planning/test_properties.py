"""On seeded random problems, the planner ends, never overspends, and resumes to the same choice."""

import contextlib
import dataclasses
import math
import random

import pytest

from raydp.core.budget import Amount
from raydp.core.errors import InputError
from raydp.planners.auto.space import Space
from raydp.report.summary import summary
from tests.support.simulation import Simulation, Textbook

CURVES = {
    "textbook": Textbook.score,
    "flat": lambda *_: 0.5,
    "at chance": lambda *_: 0.1,
    "at the target": lambda *_: 0.95,
    "noise": lambda _, settings, samples, luck: random.Random(f"{luck} {samples}").uniform(0.3, 0.92),
    "all diverged": lambda *_: math.nan,
    "some seeds diverge": lambda self, settings, *rest: (
        math.nan if settings.seed % 2 else Textbook.score(self, settings, *rest)
    ),
    "no edge": lambda _, settings, *rest: 0.5 + 0.01 * math.log(settings.global_batch / settings.lr),
}


def random_sweep(curve, seed):
    """Returns a function that makes the same new simulation each time."""
    draw = random.Random(f"{curve} {seed}")
    problem = type("Random", (Textbook,), {"score": CURVES[curve]})(
        critical=2 ** draw.uniform(3, 12),
        lr=10 ** draw.uniform(-3, 0),
        lr_exponent=draw.random(),
        noise=draw.uniform(0.01, 0.4),
        memory=draw.choice([math.inf, 128]),
        start_seconds=draw.choice([0, 5]),
    )
    axes = {"devices": draw.choice([[1], [1, 2, 8], [3, 24]])}
    axes |= draw.choice([{}, {"lr": [0.01, 0.1]}, {"lr": {"low": 1e-4, "high": 1}}])
    axes |= draw.choice([{}, {"batch_size": [32, 100]}, {"batch_size": {"low": 32, "high": 4096}}])
    keys = draw.choice([{}, {"target": 0.9}, {"target": 0.9, "objective": "cost_to_target"}])
    keys |= draw.choice([{}, {}, {"within": {"minutes": 10 ** draw.uniform(-1, 1.5)}}])
    hours = 10 ** draw.uniform(-1, 1)
    budget = draw.choice([{"device_hours": hours}, {"minutes": 60 * hours}, {"dollars": 2 * hours, "minutes": 90}])
    if draw.random() < 0.3:
        reasons = ["Out of memory.", "It broke.", *[None] * 10]
        problem.failure = lambda on: random.Random(f"{on.global_batch} {on.devices} {on.lr} {on.seed}").choice(reasons)
    return lambda: Simulation(problem, sweep=axes, price_per_device_hour=2, budget=budget, **keys)


def outcome(simulation):
    """Returns the findings, or None if the budget is refused. Then no trial may fit in half of it."""
    try:
        return simulation.run()
    except InputError as error:
        assert "too small for one trial" in str(error)
    problem, space = simulation.problem, Space(simulation.job)
    samples = problem.train_samples / (20 if "target" in simulation.keys else 1)
    for batch, devices in ((batch, n) for batch, counts in space.layouts.items() for n in counts if batch <= 4096):
        if batch / devices <= problem.memory:
            needs = Amount.on(devices, samples / batch * problem.step_seconds(batch, devices))
            assert (needs + simulation.state.spent).fraction_of(simulation.job.budget) > 0.5
    return None


@pytest.mark.parametrize("curve", CURVES)
def test_it_ends_on_any_curve_without_a_budget(curve):
    for seed in range(2):
        found = random_sweep(curve, seed)().run(budget=None)
        assert found.info.ended and len(found.trials) <= 100 and summary(found)
        assert (found.recommended is None) == (curve == "all diverged")


@pytest.mark.parametrize("curve", CURVES)
def test_it_never_overspends(curve):
    """The simulation would cut a run where the budget ends, as the driver does. The planner needs that only for a
    trial on its way to a target, whose length it cannot know.
    """
    for seed in range(6):
        simulation = random_sweep(curve, seed)()
        found, budget = outcome(simulation), simulation.job.budget
        held = [(each.wall_seconds or 0, each.device_seconds) for each in simulation.order]
        seconds, device_seconds = map(sum, zip(*held, strict=True))
        assert seconds <= budget.seconds * (1 + 1e-9) and device_seconds <= budget.device_seconds * (1 + 1e-9)
        cut = [index for index, each in enumerate(simulation.order) if each.status == "interrupted"]
        assert not cut or ("target" in simulation.keys and found.info.auto.shortfall)
        assert all(each.sources for index in cut for each in simulation.order[index + 1 :])  # nothing runs after it
        assert not found or summary(found)


@pytest.mark.parametrize("curve", CURVES)
def test_it_resumes_to_the_same_choice(curve):
    for seed in range(3):
        new = random_sweep(curve, seed)
        whole, broken = (dataclasses.replace(new().problem, memory=math.inf) for _ in range(2))
        first, second = new(), new()
        first.problem, second.problem = whole, broken  # a run that failed is tried again, at a cost
        expected = outcome(first)
        with contextlib.suppress(InputError):
            second.run(runs=random.Random(seed).randrange(len(first.order)))
        second.state.records = dict(reversed(second.state.records.items()))  # as a store returns them
        found = outcome(second)
        assert [each.trial.key for each in second.order] == [each.trial.key for each in first.order]
        assert (found and summary(found)) == (expected and summary(expected))
