import dataclasses
import shlex

import pytest

from raydp.job.job import load_job
from raydp.job.rerun import rerun_command
from raydp.report.answer import answer, command
from tests.support.records import findings, trial


def said(found):
    return " ".join(answer(found))


def test_a_known_winner():
    found = findings(*(trial([value], lr=lr) for lr, value in ((0.01, 0.5), (0.1, 0.9), (1.0, 0.7))))
    assert answer(found)[0] == "Most accurate: devices=1 batch=100 lr=0.1, with test_accuracy 0.9000."
    assert "edge" not in said(found) and "one seed cannot show" in said(found)
    assert command(found) == "raydp sweep job.yaml lr=0.1"


def test_the_fastest_and_the_cheapest_way_to_the_target():
    records = [trial([0.5, 0.8, 0.9], seconds, devices=devices) for devices, seconds in ((1, 3600), (4, 1200))]
    found = findings(*records, target=0.8, price=2.0)
    fastest, cheapest, *_ = answer(found)
    assert fastest.startswith("Fastest to test_accuracy 0.8: devices=4") and "40.0 min" in fastest
    assert "$5.33" in fastest and cheapest.startswith("Cheapest: devices=1") and "$4.00" in cheapest
    assert found.metrics(records[1]).items() >= {"time_to_target": 2400, "device_seconds_to_target": 9600}.items()
    assert (found.device_seconds, found.cost) == (3 * (3600 + 4 * 1200), 14) and "($14.00)" in answer(found)[-1]
    assert findings(*records, target=0.8, objective="cost_to_target").recommended is records[0]


@pytest.mark.parametrize(("others", "tie"), [((0.79, 0.81, 0.83), True), ((0.70, 0.72, 0.74), False)])
def test_a_gap_within_the_seeds_spread_is_a_tie(others, tie):
    values = {0.1: (0.80, 0.82, 0.84), 0.2: others}
    found = findings(*(trial([each], lr=lr, seed=seed) for lr in values for seed, each in enumerate(values[lr])))
    assert "lr=0.1, with test_accuracy 0.8200 ± 0.0200 over 3 seeds" in said(found)
    assert ("It is a tie with devices=1 batch=100 lr=0.2" in said(found)) == tie
    assert found.recommended.trial.settings.seed == 1  # the median, not the luckiest


def test_a_gap_within_the_test_sets_noise_is_a_tie_and_the_same_training_is_not():
    assert "tie" in said(findings(trial([0.801], lr=0.1), trial([0.8], lr=0.2)))
    assert "tie" not in said(findings(trial([0.801]), trial([0.8], devices=2)))


@pytest.mark.parametrize(("best", "advice"), [(0.01, "try a lower lr"), (1.0, "try a higher lr")])
def test_a_best_value_at_the_edge(best, advice):
    found = findings(*(trial([0.9 if lr == best else 0.5], lr=lr) for lr in (0.01, 0.1, 1.0)))
    assert f"at the edge of the grid, so {advice}." in said(found)


def test_a_diverged_neighbour_is_no_edge_and_never_the_choice():
    found = findings(trial([0.5], lr=0.01), trial([0.8], lr=0.1), trial([0.99], status="diverged", lr=1.0), target=0.9)
    assert found.recommended.trial.settings.lr == 0.1 and "edge" not in said(found)


def test_a_target_that_nothing_reaches():
    found = findings(trial([0.5, 0.6], lr=0.1), trial([0.5, 0.7], lr=0.2), target=0.9)
    assert answer(found)[0] == "No finished trial reached the target, test_accuracy 0.9."
    assert answer(found)[1].startswith("Most accurate: devices=1 batch=100 lr=0.2")
    assert not any("time_to_target" in found.metrics(each) for each in found.trials)


def test_a_rival_with_the_same_time_is_not_called_faster():
    for seconds in (12.0825, 0.1, 0.7, 3.3, 7.77):  # the mean of three equal times may be off in its last bit
        sure = [trial([0.9], seconds, lr=0.1, seed=seed) for seed in range(3)]
        lucky = [trial([0.1 if seed else 0.9], seconds, lr=0.5, seed=seed) for seed in range(3)]
        assert "is faster" not in said(findings(*lucky, *sure, target=0.8))


def test_reaching_the_target_with_every_seed_beats_one_lucky_seed():
    lucky = [trial([0.9], lr=0.5, seed=0), trial([0.1], lr=0.5, seed=1)]
    found = findings(*lucky, *(trial([0.5, 0.5, 0.9], lr=0.1, seed=seed) for seed in (0, 1)), target=0.8)
    assert found.recommended.trial.settings.lr == 0.1 and "lr=0.5 is faster, but with only 1 of its 2" in said(found)


def test_the_recommended_seed_is_one_that_reached_the_target():
    found = findings(*(trial([value], seed=seed) for seed, value in enumerate((0.7, 0.75, 0.81))), target=0.8)
    assert found.recommended.trial.settings.seed == 2 and "missed the target with 2 of its 3 seeds" in said(found)


@pytest.mark.parametrize(("accuracy", "seconds", "devices"), [(0.9001, 90, 1), (0.8999, 11, 8), (0.95, 90, 8)])
def test_rounding_does_not_pick_the_device_count(accuracy, seconds, devices):
    found = findings(trial([0.9], 80), trial([accuracy], seconds, devices=8))
    assert found.recommended.trial.settings.devices == devices
    assert ("rounding alone takes the same training to 0.9000" in said(found)) == (accuracy == 0.95)


def test_nothing_to_recommend():
    found = findings(trial([0.9], status="failed"), trial([0.9], status="diverged", lr=9.0))
    assert found.recommended is None and command(found) is None and "nothing to recommend" in said(found)


@pytest.mark.parametrize(
    ("ranks", "cause"),
    [
        ([{"forward": 50, "allreduce": 40}] * 2, "the allreduce"),
        ([{"forward": 50, "data": 40}] * 2, "loading data"),
        ([{"forward": 85, "allreduce": 5}] * 2, "compute that does not shrink"),
        ([{"forward": 50, "allreduce": 40}, {"forward": 89, "allreduce": 1}], "waiting for a straggler"),
    ],
)
def test_what_limits_scaling(ranks, cause):
    found = findings(trial([0.9], 1.0, [{"forward": 100}]), trial([0.9], 0.9, ranks, devices=2))
    assert "is inefficient beyond 1 device: 2 are 1.11× as fast" in said(found)
    assert f"The main limit is {cause}" in said(found)


def test_where_scaling_becomes_inefficient():
    records = [trial([0.9], seconds, devices=devices) for devices, seconds in ((1, 80), (2, 42), (4, 25), (8, 20))]
    assert "is inefficient beyond 4 devices" in said(findings(*records))
    assert "is still efficient at 4 devices, the most that ran" in said(findings(*records[:3]))


def test_different_devices_have_no_cheapest():
    other = trial([0.9], 5, devices=2)
    other = dataclasses.replace(other, ranks=(dataclasses.replace(other.ranks[0], device="B"),) * 2)
    assert "one price cannot tell" in said(findings(trial([0.9]), other, target=0.8, price=1.0))


def test_the_command_gives_that_very_trial(tmp_path):
    path = tmp_path / "it's a job.yaml"
    axes = "args.note: ['a, b; $(c)', '1', 'true', [1, 2], null], env.X: ['a,b', '1'], micro_batch: [null, 4]"
    path.write_text(f"workload: lenet\nsweep: {{lr: [1e-5, 0.1], batch_per_device: [8, 16], {axes}}}\n")
    job = load_job(path, ["epochs=2", "devices=1,2"])
    for settings in job.grid:
        _, _, reference, *overrides = shlex.split(rerun_command(*job.without_axes(), job.axes, settings))
        assert load_job(reference, overrides).grid == [settings]
