import math
from collections import Counter

import numpy as np
import pytest

from raydp.analysis.comparison import compare_losses, compare_speeds
from raydp.analysis.pairing import align_steps
from raydp.core.comparable import ComparableRun
from raydp.core.errors import InputError

ALL = range(2**62)
FALLING = {step: 2 / (1 + step / 20) for step in range(100)}


def test_losses():
    drifting = {step: loss * (1 + step * 3e-4) for step, loss in FALLING.items()}
    result = compare_losses(FALLING, drifting, 0.01, ALL)
    assert (result.verdict, result.first_step_over, result.max_step) == ("differ", 34, 99)
    assert (result.max_rel_diff, result.drift) == pytest.approx((0.0297, 0.0225))
    assert compare_losses(FALLING, drifting, 0.01, range(30)).verdict == "match"
    assert compare_losses(FALLING, FALLING | {50: math.nan}, 0.01, ALL).first_step_over == 50


def test_a_flat_loss_proves_nothing_and_no_common_step_is_an_error():
    flat = {step: 2.3 + step * 1e-4 for step in range(100)}
    assert compare_losses(flat, flat, 0.01, ALL).verdict == "inconclusive"
    with pytest.raises(InputError, match="no step in common"):
        compare_losses({1: 1.0}, {2: 1.0}, 0.01, ALL)


def series(noise, level=1.0, points=100, spread=0.03, warmup=()):
    """With a lag-1 correlation of 0.6."""
    values = [noise.normal()]
    while len(values) < points:
        values.append(0.6 * values[-1] + 0.8 * noise.normal())
    return ComparableRun("", "loss", rates=dict(enumerate([*warmup, *(level * (1 + spread * np.array(values)))])))


def test_false_alarms_power_and_coverage(capsys):
    noise = np.random.default_rng(0)
    same, slow = (
        [compare_speeds([series(noise)], [series(noise, level)], 0.02) for _ in range(1000)] for level in (1, 0.94)
    )
    alarms, caught = (Counter(each.verdict for each in results)["slower"] / 1000 for results in (same, slow))
    covered = sum(each.interval[0] <= 0.94 <= each.interval[1] for each in slow) / 1000
    print(f"false alarms {alarms}, caught {caught}, covered {covered}")
    assert alarms <= 0.05 and caught >= 0.9 and covered >= 0.93


def test_warm_up_is_found_and_left_out():
    noise = np.random.default_rng(0)
    result = compare_speeds(
        [series(noise, spread=0.002)], [series(noise, spread=0.002, warmup=[0.01, 0.3, 0.7, 0.9])], 0.02
    )
    assert (result.verdict, result.warmup_steps) == ("same", (0, 4))


def test_a_few_rates_give_a_verdict_only_if_they_have_settled_and_lie_far_apart():
    def run(level, rates=(1.01, 0.98, 1.02, 0.99, 1.0, 0.97)):
        return ComparableRun("", "loss", rates={step: level * rate for step, rate in enumerate(rates)})

    for level, verdict in ((0.5, "slower"), (0.85, "inconclusive"), (1.94, "faster")):
        few = compare_speeds([run(1)], [run(level)], 0.02)
        assert (few.verdict, few.interval) == (verdict, None)
    still_rising = run(0.5, (0.9, 0.92, 0.94, 0.96, 0.98, 1.0))
    assert compare_speeds([run(1)], [still_rising], 0.02).verdict == "inconclusive"


def test_too_little_or_too_noisy():
    noise = np.random.default_rng(1)
    assert compare_speeds([series(noise, points=6)], [series(noise, 0.9, points=6)], 0.02).verdict == "inconclusive"
    assert compare_speeds([series(noise, spread=0.2)], [series(noise, spread=0.2)], 0.02).verdict == "inconclusive"


def test_repeats_see_the_noise_between_runs_and_pairs_cancel_drift():
    noise = np.random.default_rng(0)

    def runs(*levels):
        return [series(noise, level, spread=0.002) for level in levels]

    assert compare_speeds(runs(1.0), runs(0.9), 0.02).verdict == "slower"
    assert compare_speeds(runs(1.0, 0.8, 1.2), runs(0.9, 1.1, 0.75), 0.02).verdict == "inconclusive"
    assert compare_speeds(runs(1.0, 0.6, 1.4, 0.8), runs(0.9, 0.54, 1.26, 0.72), 0.02).verdict == "slower"


def test_a_run_that_sinks_is_slower_and_one_that_stalls_is_never_the_same():
    steady = series(np.random.default_rng(0), spread=0.002)
    for rates, verdict in (
        ([1] * 60 + [0.7] * 40, "slower"),
        (np.linspace(0.9, 0.6, 100), "slower"),
        ([1, 1, 0] * 30, "inconclusive"),
    ):
        assert (
            compare_speeds([steady], [ComparableRun("", "loss", rates=dict(enumerate(rates)))], 0.02).verdict == verdict
        )


def test_a_spike_loosens_nothing_and_losses_that_are_not_finite_never_match():
    assert compare_losses(FALLING | {0: 5e6}, FALLING | {0: 5e6, 50: 1.0}, 0.01, ALL).verdict == "differ"
    assert compare_losses(FALLING, FALLING | {100: math.nan}, 0.01, ALL).verdict == "inconclusive"


def test_steps_that_restart_with_each_epoch_are_aligned_by_epoch():
    def logged(every, length):
        losses = {
            epoch * length + step: 1 / (1 + epoch * 95 + step) for epoch in range(3) for step in range(0, 95, every)
        }
        return ComparableRun("", "loss", losses=losses, epoch_starts={epoch: epoch * length for epoch in range(3)})

    one = logged(10, 100)
    other = align_steps(one, logged(1, 95))
    result = compare_losses(one.losses, other.losses, 0.01, ALL)
    assert (result.steps, result.max_rel_diff) == (30, 0)
