"""What the answer says about a sweep whose device count changes the training, or might."""

import dataclasses

import pytest

from raydp.analysis.best import best_trial
from raydp.report.answer import answer
from raydp.report.summary import summary
from raydp.report.sweep_tables import configuration_table
from tests.support.records import checked, findings, judged_by, started, timing_run, trial


def said(found):
    return " ".join(answer(found))


def pair(one, two, *causes, seconds=20, unchecked=None):
    """Returns a trial on one device at 10 s an epoch, and one on two."""
    return trial(one), checked(trial(two, seconds, devices=2), *causes, unchecked=unchecked)


def test_a_lucky_draw_wins_no_device_count_and_both_rows_show_the_pooled_score():
    found = findings(*pair([0.48], [0.68], "randomness"))
    assert answer(found)[0] == (
        "Most accurate: devices=1 batch=100 lr=0.01, with test_accuracy 0.5800 ± 0.1414, pooled over 2 trials. "
        "The recommended one scored 0.4800."
    )
    assert [row["accuracy"] for row in configuration_table(found).rows] == ["0.5800 ± 0.1414"] * 2
    assert "dropout or augmentation" in said(found) and "Set micro_batch=50" in said(found)
    assert "random draws take the same training from 0.4800 to 0.6800" in said(found) and "rounding" not in said(found)


def test_reaching_the_target_early_by_luck_wins_no_device_count():
    found = findings(*pair([0.5, 0.5, 0.9], [0.9, 0.9, 0.9], "randomness", seconds=12), target=0.8)
    assert answer(found)[0].startswith("Fastest to test_accuracy 0.8: devices=1 batch=100 lr=0.01, in 20.0 s")


def test_a_slower_layout_that_alone_reached_the_target_is_run_again_but_not_crowned():
    found = findings(*pair([0.79], [0.81], "randomness"), target=0.8)
    assert found.recommended.trial.settings.devices == 2 and "Fastest to" not in said(found)
    assert "also the cheapest" not in said(found) and "is the same training and is cheaper" in said(found)
    assert "That is luck" in said(found) and "devices=1 batch=100 lr=0.01 is the same training and is faster" in said(
        found
    )


def test_two_layouts_at_twice_the_time_are_no_tie_however_the_seeds_vary():
    curves = {0: [0.9, 0.9, 0.9], 1: [0.5, 0.5, 0.9]}
    records = [trial(curves[seed], 10 * devices, devices=devices, seed=seed) for devices in (1, 2) for seed in curves]
    found = findings(*map(checked, records), target=0.8)
    assert "tie" not in said(found) and "rule out" not in said(found) and not found.choice.recommended.ties
    close = [
        trial(curves[seed], 10 + devices / 100, devices=devices, seed=seed) for devices in (1, 2) for seed in curves
    ]
    assert "On time, it is a tie with devices=2" in said(findings(*map(checked, close), target=0.8))


def test_twice_the_time_is_no_tie_even_if_the_timings_are_too_noisy_to_prove_it():
    records = [trial([0.9], 10 * n, repeats=(2 * n, 10 * n, 18 * n), devices=n) for n in (1, 2)]
    text = said(findings(*map(checked, records), target=0.8))
    assert "tie" not in text and "the times vary too much to rule out devices=2" in text


@pytest.mark.parametrize("cause", ["loss", "batch_loss", "mixed_samples", "unknown"])
def test_an_easier_loss_wins_nothing(cause):
    one, two = (judged_by("test_loss", each) for each in pair([2.0], [1.3], cause, seconds=5))
    found = findings(one, two)
    assert (
        answer(found)[0].startswith("Best of those that can be compared: devices=1") and best_trial([one, two]) is one
    )
    assert "cannot say which count is best" in said(found) and configuration_table(found).rows[1]["loss"] == "(1.3000)"


def test_a_loss_that_compares_samples_is_easier_with_a_smaller_batch_too():
    records = [trial([size / devices], devices=devices, batch_size=size) for size in (50, 100) for devices in (1, 2)]
    found = findings(*(judged_by("test_loss", checked(each, "batch_loss")) for each in records))
    assert answer(found)[0].startswith(
        "Best of those that can be compared: devices=1 batch=100 "
    ) and "can judge neither" in said(found)
    assert "edge" not in said(found) and best_trial(found.trials) is found.recommended


def test_batch_norm_gives_real_scores_of_different_trainings():
    found = findings(*pair([0.7], [0.8], "batch_norm"))
    assert answer(found)[0] == "Most accurate: devices=2 batch=100 lr=0.01, with test_accuracy 0.8000 in one trial."
    assert "BatchNorm normalises" in said(found) and "The scores are real, but" in said(found)
    assert "The recommendation keeps 2 devices, because on 1 device the result was worse." in said(found)


def test_noise_between_different_trainings_wins_no_device_count():
    assert answer(findings(*pair([0.8], [0.801], "batch_norm")))[0] == (
        "Recommended: devices=1 batch=100 lr=0.01, with test_accuracy 0.8000 in one trial. "
        "devices=2 batch=100 lr=0.01 scored 0.8010, but that gap is within the noise, so the timings decide."
    )


def test_the_timings_never_decide_for_a_row_that_another_beats_in_every_way():
    found = findings(*pair([0.8], [0.802], "batch_norm"), trial([0.801], 5, batch_size=50))
    assert found.recommended.trial.settings.batch_size == 50


def test_a_check_that_could_not_run_is_named_and_nothing_is_pooled():
    found = findings(*pair([0.7], [0.8], unchecked="The model has no float64 kernel.\nMore."))
    assert "The check could not run: The model has no float64 kernel." in said(found)
    assert "same training" not in said(found) and [row.figures["test_accuracy"] for row in found.rows] == [0.7, 0.8]


def test_rounding_is_blamed_only_after_a_check_that_passed():
    assert "rounding alone takes the same training from 0.7000 to 0.8000" in said(findings(*pair([0.7], [0.8])))
    older = said(findings(trial([0.7]), trial([0.8], devices=2)))
    assert "rounding" not in older and "no check has shown that they train alike" in older


def test_an_older_record_with_batch_norm_is_another_training():
    records = [dataclasses.replace(trial([n / 4], devices=n), started=started(batch_norm=True)) for n in (1, 2)]
    assert "BatchNorm normalises" in said(findings(*records)) and "pooled over" not in said(findings(*records))


def test_a_count_that_scales_badly_is_not_recommended_in_silence_and_its_baseline_is_shown():
    found = findings(trial([0.9], 30, devices=2), timing_run(10), objective="accuracy")
    assert "2 are 0.33× as fast as 1" in said(found) and "were not trained on 1 device. Try devices=1." in said(found)
    baseline = configuration_table(found).rows[1]
    assert (baseline["devices"], baseline["lr"], baseline["notes"]) == ("1", "", "timing only, extrapolated")
    assert baseline["sec/epoch"].startswith("10.0")


def test_a_dip_in_the_curve_does_not_contradict_the_recommendation():
    found = findings(*(checked(trial([0.9], seconds, devices=n)) for n, seconds in ((1, 80), (2, 70), (4, 22))))
    assert found.recommended.trial.settings.devices == 4 and "is still efficient at 4 devices" in said(found)


@pytest.mark.parametrize(
    ("easier", "harder"),
    [
        ({"micro_batch": 4}, {"micro_batch": 64}),
        ({"micro_batch": 64, "batch_size": 8}, {"micro_batch": 64, "batch_size": 64}),
        ({"devices": 2}, {}),
    ],
)
def test_a_loss_that_sees_fewer_samples_wins_nothing_whatever_the_reason(easier, harder):
    records = checked(trial([1.0], **easier), unchecked="No memory."), trial([2.0], **harder)
    found = findings(*(judged_by("test_loss", each, loss_depends_on_batch=True) for each in records))
    assert found.recommended.scores == {"test_loss": 2.0} and "only the trials with the most are ranked" in said(found)


def test_a_weighted_mean_can_still_judge_the_batch_size():
    records = [trial([size / 25], devices=devices, batch_size=size) for size in (50, 100) for devices in (1, 2)]
    chosen = findings(*(judged_by("test_loss", checked(each, "loss")) for each in records)).recommended.trial.settings
    assert (chosen.devices, chosen.batch_size) == (1, 50)


def test_a_lost_trial_does_not_count_against_its_layout():
    records = [trial([0.9], seed=0), trial([0.9], seed=1), trial([0.9], 4, devices=2, seed=0)]
    found = findings(*map(checked, [*records, trial([], status="failed", devices=2, seed=1)]), target=0.8)
    assert found.recommended.trial.settings.devices == 2 and "1 trial gave no result" in said(found)


def test_a_count_that_is_efficient_but_no_faster_is_not_called_inefficient():
    found = findings(*(checked(trial([0.9], seconds, devices=n)) for n, seconds in ((1, 90), (3, 30), (4, 31))))
    assert "Scaling gains nothing beyond 3 devices" in said(found)


@pytest.mark.parametrize(
    ("settings", "is_noted"),
    [
        ({"accelerator": "cuda"}, True),
        ({"accelerator": "xla", "collective": "xla"}, True),
        ({"accelerator": "cuda", "precision": "stock"}, False),
        ({"accelerator": "cpu"}, False),
    ],
)
def test_a_timing_at_more_precision_than_pytorchs_own_is_noted(settings, is_noted):
    assert ("precision: stock" in "\n".join(summary(findings(trial([0.5], **settings))))) == is_noted
