import dataclasses
import shlex

import pytest

from raydp.job.job import load_job
from raydp.job.rerun import rerun_command
from raydp.report.answer import answer, command
from raydp.report.sweep_tables import configuration_table
from tests.support.records import checked, findings, judged_by, trial


def said(found):
    return " ".join(answer(found))


def test_a_known_winner():
    found = findings(*(trial([value], lr=lr) for lr, value in ((0.01, 0.5), (0.1, 0.9), (1.0, 0.7))))
    assert answer(found)[0] == "Most accurate: devices=1 batch=100 lr=0.1, with test_accuracy 0.9000 in one trial."
    assert "edge" not in said(found) and "one seed cannot show" in said(found)
    assert command(found) == "raydp sweep job.yaml lr=0.1"


def test_the_fastest_and_the_cheapest_way_to_the_target():
    records = [trial([0.5, 0.8, 0.9], seconds, devices=devices) for devices, seconds in ((1, 3600), (4, 1200))]
    found = findings(*records, target=0.8, price=2.0)
    fastest, cheapest, *_ = answer(found)
    assert fastest.startswith("Fastest to test_accuracy 0.8: devices=4") and "40.0 min" in fastest
    assert (
        "$5.33" in fastest and cheapest.startswith("Cheapest to test_accuracy 0.8: devices=1") and "$4.00" in cheapest
    )
    assert found.metrics(records[1]).items() >= {"time_to_target": 2400, "device_seconds_to_target": 9600}.items()
    assert (found.device_seconds, found.cost) == (3 * (3600 + 4 * 1200), 14) and "($14.00)" in answer(found)[-1]
    assert findings(*records, target=0.8, objective="cost_to_target").recommended is records[0]


@pytest.mark.parametrize(("others", "tie"), [((0.79, 0.81, 0.83), True), ((0.70, 0.72, 0.74), False)])
def test_a_gap_within_the_seeds_spread_is_a_tie(others, tie):
    values = {0.1: (0.80, 0.82, 0.84), 0.2: others}
    found = findings(*(trial([each], lr=lr, seed=seed) for lr in values for seed, each in enumerate(values[lr])))
    assert "lr=0.1, with test_accuracy 0.8200 ± 0.0200, pooled over 3 trials" in said(found)
    assert ("On score, it is a tie with devices=1 batch=100 lr=0.2" in said(found)) == tie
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
    assert (
        found.recommended.trial.settings.lr == 0.1
        and "lr=0.5 is faster, but reached the target in only 1 of 2" in said(found)
    )


def test_the_recommended_seed_is_one_that_reached_the_target():
    found = findings(*(trial([value], seed=seed) for seed, value in enumerate((0.7, 0.75, 0.81))), target=0.8)
    assert found.recommended.trial.settings.seed == 2 and "It got there in 1 of 3 trials" in said(found)


@pytest.mark.parametrize(("accuracy", "seconds", "devices"), [(0.9001, 90, 1), (0.8999, 11, 8), (0.95, 90, 1)])
def test_rounding_does_not_pick_the_device_count(accuracy, seconds, devices):
    found = findings(trial([0.9], 80), checked(trial([accuracy], seconds, devices=8)))
    assert found.recommended.trial.settings.devices == devices
    assert ("rounding alone takes the same training from 0.9000 to 0.9500" in said(found)) == (accuracy == 0.95)


def test_the_answer_and_its_row_have_the_same_pooled_time_and_an_honest_spread():
    found = findings(trial([0.9], 1.21, seed=0), trial([0.9], 0.85, seed=1), target=0.8)
    assert "in 1.03 s, for 1.03 s of device time (pooled over 2 timings and 2 trials)" in answer(found)[0]
    assert configuration_table(found).rows[0]["time to 0.8"] == "1.03 s ± 0.25 s"
    metrics = found.metrics(found.trials[0])
    assert (metrics["time_to_target"], metrics["pooled_time_to_target"]) == pytest.approx((1.21, 1.03))


@pytest.mark.parametrize(("step", "stored"), [(20, True), (10, False), (None, False)])
def test_a_score_that_did_not_hold(step, stored):
    record = dataclasses.replace(trial([0.7, 0.79, 0.72]), target_weights_step=step)
    found = findings(record, target=0.78, command=("job.yaml", "stop_at_target=false", "epochs=3"))
    assert "did not hold: the recommended trial reached the target after 20 steps, but ended at 0.7200" in said(found)
    assert command(found) == "raydp sweep job.yaml epochs=3 stop_at_target=true"
    assert ("weights_at_target.pt" in said(found), "No stored weights" in said(found)) == (stored, not stored)
    assert found.recommended_weights() == ((record, "weights_at_target.pt") if stored else None)
    assert "stop_at_target=True" in command(findings(record, target=0.78, command=(), job_keys={"workload": "lenet"}))


@pytest.mark.parametrize(
    ("objective", "first", "also"), [(None, "Fastest", "cheapest"), ("cost_to_target", "Cheapest", "fastest")]
)
def test_a_configuration_that_wins_twice_is_named_once(objective, first, also):
    found = findings(trial([0.9], 10), trial([0.9], 20, devices=2), target=0.8, objective=objective)
    assert answer(found)[0].startswith(first) and answer(found)[0].endswith(f"It is also the {also}.")
    assert said(found).count("devices=1") == 1


def test_a_search_for_accuracy_promises_the_final_score_and_so_does_not_stop_early():
    found = findings(trial([0.7, 0.79, 0.72]), target=0.78, objective="accuracy")
    assert "stop_at_target" not in command(found) and found.recommended_weights()[1] == "weights.pt"


@pytest.mark.parametrize(
    ("metric", "chance", "score", "flagged"),
    [
        *(("test_accuracy", 0.5, score, score < 0.51) for score in (0.3, 0.509, 0.511)),  # of 10,000 samples
        *(("test_loss", 2.0, score, score > 1.99) for score in (2.5, 1.995, 1.98)),
        *(("test_score", -2.0, score, score < -1.99) for score in (-1.995, -1.98)),
    ],
)
def test_a_best_score_that_is_no_better_than_chance(metric, chance, score, flagged):
    found = findings(dataclasses.replace(judged_by(metric, trial([score])), chance=chance))
    floor = "chance" if metric == "test_accuracy" else "no training at all"
    assert (f"scores {chance:.4f}, so this is no better than {floor}" in answer(found)[1]) == flagged


def test_a_target_that_is_no_better_than_chance():
    found = findings(dataclasses.replace(trial([0.9, 0.95]), chance=0.9), target=0.85)
    assert "the target is no better than chance" in answer(found)[1]


def test_a_better_score_that_diverges_with_another_seed_is_explained():
    risky = trial([0.95], lr=1.0, seed=0), trial([0.1], status="diverged", lr=1.0, seed=1)
    found = findings(*risky, *(trial([0.8], lr=0.1, seed=seed) for seed in (0, 1)))
    assert "lr=1.0 scored better, but diverged in 1 of 2 trials" in said(found)
    assert [row["accuracy"] for row in configuration_table(found).rows] == ["0.8000", "(0.9500)"]


def test_nothing_to_recommend():
    found = findings(trial([0.9], status="failed"), trial([0.9], status="diverged", lr=9.0))
    assert found.recommended is None and command(found) is None and "nothing to recommend" in said(found)


@pytest.mark.parametrize(
    ("ranks", "cause", "remedy"),
    [
        ([{"forward": 50, "allreduce": 40}] * 2, "the allreduce", "larger batch_size"),
        ([{"forward": 50, "data": 40}] * 2, "loading data", "loader_workers"),
        ([{"forward": 85, "allreduce": 5}] * 2, "the forward pass", "larger batch_size"),
        ([{"forward": 50, "backward": 40}] * 2, "the backward pass", "larger batch_size"),
        ([{"forward": 50, "loss": 40}] * 2, "computing the loss", "larger batch_size"),
        ([{"forward": 55, "optimizer": 35}] * 2, "the optimizer's update", "fewer updates"),
        (
            [{"forward": 50, "allreduce": 40}, {"forward": 89, "allreduce": 1}],
            "waiting for a straggler",
            "slower device",
        ),
    ],
)
def test_what_limits_scaling(ranks, cause, remedy):
    found = findings(trial([0.9], 1.0, [{"forward": 100}]), trial([0.9], 0.9, ranks, devices=2))
    assert "is inefficient beyond 1 device: 2 are 1.11× as fast" in said(found)
    assert f"The main limit is {cause}" in said(found) and remedy in said(found)


def test_where_scaling_becomes_inefficient():
    records = [trial([0.9], seconds, devices=devices) for devices, seconds in ((1, 80), (2, 42), (4, 25), (8, 20))]
    assert "is inefficient beyond 4 devices" in said(findings(*records))
    assert "is still efficient at 4 devices, the most that were timed" in said(findings(*records[:3]))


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


def test_a_noisy_configuration_does_not_tie_from_below_one_that_lost():
    scores = {0.1: (0.90, 0.91), 0.2: (0.70, 0.71), 0.3: (0.30, 0.89)}
    found = findings(*(trial([pair[seed]], lr=lr, seed=seed) for lr, pair in scores.items() for seed in (0, 1)))
    assert "tie" not in answer(found)[0]


def test_a_sweep_in_which_every_trial_diverged_says_what_to_try():
    assert answer(findings(trial([0.1], status="diverged")))[0].endswith("Every trial diverged, so try a lower lr.")
