import dataclasses

import numpy as np
import pytest

from raydp.analysis.best import best_trial
from raydp.analysis.scaling import scaling_curves
from raydp.analysis.speed import is_straggler, measure_speed
from raydp.core.events import StepTimings
from tests.support.records import record, started


def scaling(records):
    points = (point for curve in scaling_curves(records) for point in curve)
    return {key: point.scaling for point in points if point.scaling for key in point.keys}


def efficiencies(*records):
    found = scaling(records)
    return [round(found[each.trial.key].efficiency, 4) if each.trial.key in found else None for each in records]


def test_trials_that_differ_in_lr_or_seed_are_pooled():
    records = [record(9, lr=0.1), record(11, seed=1), record(6, devices=2, lr=0.3), record(6.5, devices=2)]
    assert efficiencies(*records) == [1, 1, 0.8, 0.8]
    result = scaling(records)[records[2].trial.key]
    assert result.speedup == pytest.approx(1.6) and result.interval[0] < 0.8 < result.interval[1]
    assert result.baseline_keys == (records[0].trial.key, records[1].trial.key)


def test_a_contended_timing_gives_way_to_an_undisturbed_one_of_the_same_speed():
    disturbed = record(25, lr=0.1, caveats=("contended",))
    assert efficiencies(disturbed, record(10), record(6.25, devices=2)) == [1, 1, 0.8]


def test_weak_scaling_and_a_baseline_of_several_devices():
    assert efficiencies(record(8, devices=2, batch_per_device=8), record(2.5, devices=8, batch_per_device=8)) == [
        1,
        0.8,
    ]


@pytest.mark.parametrize(
    "other",
    [
        {"batch_size": 64},
        {"precision": "bf16"},
        {"args": {"w": 1}},
        {"momentum": 0.9},
        {"device": "B"},
        {"status": "diverged"},
        {"caveats": ("contended",)},
    ],
)
def test_what_is_never_a_baseline(other):
    assert efficiencies(record(10, **other), record(6, devices=2))[1] is None


@pytest.mark.parametrize(("trials", "between"), [(1, 0.03), (2, 0.0), (2, 0.08), (4, 0.08)])
def test_the_interval_covers_the_truth(trials, between):
    noise, covered = np.random.default_rng(0), 0
    for _ in range(300):
        records = []
        for devices, truth in ((1, 10), (2, 6.25)):
            for seed in range(trials):
                repeats = tuple(truth * noise.normal(1, between) * noise.normal(1, 0.03, 3))
                records.append(record(np.mean(repeats), repeats=repeats, devices=devices, seed=seed))
        low, high = scaling(records)[records[-1].trial.key].interval
        covered += low <= 0.8 <= high
    assert covered / 300 >= 0.91 and high / low < 1.5 + 30 * between


def window(first, seconds, warm=0, parts=()):
    return StepTimings(
        first_step=first,
        seconds=tuple(seconds),
        samples=(100,) * len(seconds),
        steady=tuple(n >= warm for n in range(len(seconds))),
        parts=parts,
    )


def test_warm_up_is_left_out_and_its_samples_are_not():
    speed = measure_speed([window(0, [9, 4] + [1] * 8, warm=2), window(10, [1] * 10)], started())
    assert (speed.sec_per_epoch, speed.samples_per_sec, speed.warmup_seconds) == (10, 100, 13)
    assert speed.epoch_seconds == (10, 10)


def test_a_part_of_an_epoch_is_extrapolated_and_warm_up_alone_is_no_timing():
    speed = measure_speed([window(0, [9, 2, 2, 2], warm=1)], started())
    assert (speed.sec_per_epoch, speed.epoch_seconds) == (20, ())
    assert measure_speed([window(0, [9], warm=1)], started()) is None


def test_the_parts_are_those_of_the_rank_that_the_others_wait_for():
    speed = measure_speed([window(0, [1] * 10, parts=((0, 2, 0, 2, 6, 0, 0), (0, 7, 0, 2, 1, 0, 0)))], started())
    assert (speed.busiest_rank, speed.straggler_ms, speed.step_ms[1]["forward"]) == (1, 500, 700) and is_straggler(
        speed
    )


def test_best_trial():
    low, high = (record(scores={"test_accuracy": value, "test_loss": value}) for value in (0.2, 0.9))
    assert best_trial([low, high]) is high
    assert best_trial([low, dataclasses.replace(high, status="diverged")]) is low
    losses = [record(scores={"test_loss": value}) for value in (0.2, 0.9, float("nan"))]
    assert best_trial(losses) is losses[0]
    errors = [
        dataclasses.replace(record(scores={"test_score": value}), started=started(higher_is_better=False))
        for value in (3, 1)
    ]
    assert best_trial(errors) is errors[1]
    assert best_trial([record(data="synthetic")]) is None
