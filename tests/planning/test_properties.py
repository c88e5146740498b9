"""On seeded random problems, the planner ends, never overspends, and resumes to the same choice."""

import contextlib
import dataclasses
import math
import random

import pytest

from raydp.core.errors import InputError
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
    return lambda: Simulation(problem, sweep=axes, price_per_device_hour=2, budget=budget, **keys)


def outcome(simulation, **changes):
    """Returns the findings, or None if the budget is too small for a trial."""
    try:
        return simulation.run(**changes)
    except InputError as error:
        assert "too small for one trial" in str(error)


@pytest.mark.parametrize("curve", CURVES)
def test_it_ends_on_any_curve_without_a_budget(curve):
    for seed in range(2):
        found = random_sweep(curve, seed)().run(budget=None)
        assert found.info.ended and len(found.trials) <= 100 and summary(found)
        assert (found.recommended is None) == (curve == "all diverged")


@pytest.mark.parametrize("curve", CURVES)
def test_it_never_overspends(curve):
    """As the driver does, the simulation cuts a run where the budget ends. Only a trial with a target needs that."""
    for seed in range(6):
        simulation = random_sweep(curve, seed)()
        found, budget = outcome(simulation), simulation.job.budget
        held = [(each.wall_seconds or 0, each.device_seconds) for each in simulation.order]
        seconds, device_seconds = map(sum, zip(*held, strict=True))
        assert seconds <= budget.seconds * (1 + 1e-9) and device_seconds <= budget.device_seconds * (1 + 1e-9)
        assert not simulation.was_cut or ("target" in simulation.keys and found.info.auto.shortfall)
        assert sum(each.status == "interrupted" for each in simulation.order) <= 1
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
