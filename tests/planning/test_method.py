"""The real planner on made-up problems, whose best settings are known."""

import itertools
import math
import re

import pytest

from raydp.analysis.critical_batch import BatchCurve
from raydp.core.errors import InputError
from raydp.report.answer import answer
from raydp.report.summary import summary
from tests.support.records import report
from tests.support.simulation import Simulation, Textbook

COUNTS = [1, 2, 4, 8, 16]
LAYOUTS = list(itertools.product([2**power for power in range(4, 15)], COUNTS))


def planned(problem=None, axes=None, **keys):
    keys = {"target": 0.9, "evals_per_epoch": 200, "sweep": {"devices": COUNTS} | (axes or {})} | keys
    return Simulation(problem or Textbook(), **{key: value for key, value in keys.items() if value is not None})


def chosen(found):
    settings = found.recommended.trial.settings
    return settings.global_batch, settings.devices, settings.lr


@pytest.mark.parametrize("objective", ["time_to_target", "cost_to_target"])
@pytest.mark.parametrize(
    "problem",
    [
        Textbook(),
        Textbook(lr=2e-4, lr_exponent=0),
        Textbook(lr=20, critical=32),
        Textbook(lr_exponent=1, critical=2000),
    ],
    ids=["usual", "far lower and flat", "far higher", "linear"],
)
def test_it_finds_the_best_with_no_axes_and_confirms_it(problem, objective):
    found = planned(problem, objective=objective).run()
    batch, devices, lr = chosen(found)
    weight = {count: count if objective == "cost_to_target" else 1 for count in COUNTS}
    best = min(problem.seconds(*layout) * weight[layout[1]] for layout in LAYOUTS)
    assert problem.seconds(batch, devices, lr) * weight[devices] < 1.15 * best
    assert found.recommended_option.measured and "A real trial has confirmed it" in answer(found)[0]
    (critical,) = re.findall(r"critical batch size is about ([\d,]+)", " ".join(answer(found)))
    assert 0.5 < int(critical.replace(",", "")) / problem.critical < 2


def test_it_trains_on_a_cheap_layout_and_times_few():
    found = planned(Textbook(sync_seconds=0.01)).run()
    best = found.recommended.trial.settings
    elsewhere = [each for each in found.trials if each.trial.settings.devices == best.devices]
    assert best.devices == 16 and len(elsewhere) <= 2 < len(found.trials) / 5
    assert len(found.timings) < len(LAYOUTS) / 2
    assert all(each.samples_by(each.steps) < 600_000 for each in found.trials)  # of a million


def test_it_stops_a_trial_that_cannot_win():
    class Sharp(Textbook):
        def needed(self, batch, lr):
            return super().needed(batch, lr) * math.cosh(math.log(lr / self.best_lr(batch))) ** 4

    best, *trials = planned(Sharp(), {"seed": [0]}, batch_size=64).run().trials
    others = [each for each in trials if each.trial.settings.lr != best.trial.settings.lr]
    assert best.status == "finished" and [each.status for each in others] == ["pruned", "pruned"]
    assert all(1.5 <= each.steps / best.steps < 1.7 for each in others)  # they would need three times as many


def test_it_keeps_to_the_axes_that_the_job_gives_and_says_so():
    axes = {
        "lr": {"low": 0.001, "high": 0.02},
        "batch_size": {"low": 24, "high": 100},
        "devices": {"low": 2, "high": 6},
    }
    found = planned(axes=axes).run()
    tried = [each.trial.settings for each in found.records]
    assert all(0.001 <= each.lr <= 0.02 and 24 <= each.global_batch <= 100 and 2 <= each.devices <= 6 for each in tried)
    assert chosen(found)[2] == 0.02 and "a higher lr" in " ".join(answer(found))
    found = planned(Textbook(critical=5000), axes={"batch_size": [16, 32, 64]}).run()
    assert "critical batch size seems to lie above 64" in " ".join(answer(found))


def test_fixed_settings_stay_fixed_and_a_per_device_batch_ties_the_batch_to_the_devices():
    found = planned(lr=0.1, batch_per_device=32).run()
    assert {(each.trial.settings.lr, each.trial.settings.local_batch) for each in found.records} == {(0.1, 32)}
    assert chosen(found) == (*min(((32 * n, n) for n in COUNTS), key=lambda each: Textbook().seconds(*each, 0.1)), 0.1)


def test_a_batch_that_is_too_large_for_one_device_runs_on_more():
    found = planned(Textbook(memory=16)).run()
    assert chosen(found)[:2] == (256, 16) and all(each.status != "failed" for each in found.trials)
    with pytest.raises(InputError, match=r"found no layout that runs.*Out of memory"):
        planned(Textbook(memory=0.5)).run()


def test_close_rivals_get_more_seeds():
    found = planned(Textbook(noise=0.1), budget={"device_hours": 100}).run()
    seeds = sorted(len(training.by_seed) for training in {each.training for each in found.configurations})
    assert seeds[-2:] == [5, 5] and seeds[0] <= 1 and len(found.recommended_option.source.training.by_seed) == 5


def test_within_picks_among_the_trainings_that_fit():
    fastest = planned().run().recommended_option
    dollars = 0.6 * fastest.amount.device_seconds
    found = planned(within={"dollars": dollars}, price_per_device_hour=3600).run()
    option = found.recommended_option
    fitting = [Textbook().seconds(*each) for each in LAYOUTS if Textbook().seconds(*each) * each[1] < dollars]
    assert option.amount.device_seconds <= dollars and fastest.seconds < option.seconds < 1.3 * min(fitting)
    assert answer(found)[1].startswith("It fits within $") and "does not fit" in "\n".join(summary(found))
    cheapest = planned(objective="cost_to_target", within={"minutes": 0.5}).run().recommended_option
    assert cheapest.seconds <= 30 and 1 < cheapest.devices < fastest.devices


def test_if_nothing_fits_it_names_the_nearest():
    found = planned(within={"minutes": 0.01}).run()
    assert found.recommended_option.seconds == min(each.seconds for each in found.frontier.options)
    assert re.match(r"No training that was found fits within 0.01 min. This one is the nearest", answer(found)[1])


def test_without_a_target_it_takes_the_most_devices_that_keep_the_best_score():
    problem = Textbook(least_samples=500_000, critical=2000)
    found = planned(problem, target=None, evals_per_epoch=4).run()
    best, (batch, devices, _) = max(found.ranked, key=lambda each: each.training.score), chosen(found)
    assert best.training.score > 1 - 0.9 / (1 + 8 * 2) - 0.002
    assert found.recommended.scores["score"] > 0.995 * best.training.score
    assert devices == 16 and batch > best.settings.global_batch and found.recommended_option.measured


def test_without_a_target_within_limits_the_whole_training():
    found = planned(target=None, evals_per_epoch=4, within={"minutes": 1.6}).run()
    assert found.recommended_option.seconds <= 96 and chosen(found)[:2] == (1024, 16)


def test_a_budget_that_runs_out_says_what_more_would_buy_and_a_larger_one_goes_on():
    simulation = planned(budget={"device_hours": 0.25})
    found, early = simulation.run(), list(simulation.order)
    assert re.search(r"More would first try .* \(devices=\d+ batch=.*which takes about .*--resume", answer(found)[-1])
    found = simulation.run(budget={"device_hours": 50})
    assert not found.info.auto.shortfall and {each.trial.key for each in early} <= simulation.state.records.keys()
    keys = [each.trial.key for each in simulation.order]
    assert len(keys) == len(set(keys)) and chosen(found) == chosen(planned(budget={"device_hours": 50}).run())


@pytest.mark.parametrize("hours", [0.4, 0.5, 0.7])
def test_the_search_leaves_enough_of_the_budget_to_confirm_the_winner(hours):
    found = planned(Textbook(sync_seconds=0.01), budget={"device_hours": hours}).run()
    assert found.info.auto.shortfall and found.recommended_option.measured


def test_a_winner_that_the_budget_cannot_confirm_is_marked_as_predicted():
    found = planned(Textbook(sync_seconds=0.01), lr=0.1, batch_size=256, budget={"device_hours": 0.06}).run()
    assert found.recommended.sources and not found.recommended_option.measured
    assert "That is a prediction" in answer(found)[0] and "confirm the best on its own devices" in answer(found)[-1]
    files = report(found)
    assert "predicted, recommended" in files["report.html"] and "measured" in files["frontier.svg"]


def test_a_budget_too_small_for_one_trial_trains_nothing():
    simulation = planned(target=None, budget={"minutes": 0.5})
    with pytest.raises(InputError, match="budget: is too small for one trial, so none was started"):
        simulation.run()
    assert all(each.trial.timing for each in simulation.order)


def test_the_frontier_has_what_nothing_beats():
    frontier = planned().run().frontier
    points = frontier.points()
    for each in frontier.options:
        others = (other for other in frontier.options if other is not each)
        beaten = any(
            o.seconds <= each.seconds and o.amount.device_seconds <= each.amount.device_seconds for o in others
        )
        assert beaten or each in points
    assert all(
        a.seconds < b.seconds and a.amount.device_seconds > b.amount.device_seconds
        for a, b in itertools.pairwise(points)
    )
    assert {each.measured for each in points} == {True, False}
    assert all(each.interval[0] < each.seconds < each.interval[1] for each in points)


def test_the_curve_of_samples_over_batch():
    curve = BatchCurve({batch: 1e4 * (1 + batch / 300) for batch in (32, 128, 512, 2048)}, {}, guess=2048)
    assert curve.is_bracketed and curve.critical(0.05) < 300 < curve.critical(0.95) < 3 * curve.critical(0.05)
    assert curve.samples(1024) == pytest.approx(1e4 * (1 + 1024 / 300), rel=0.05)
    flat = BatchCurve({32: 1e4, 128: 1e4}, {}, guess=128)
    assert not flat.is_bracketed and BatchCurve(flat.needed, {512: 5e4}, guess=128).critical() < flat.critical() / 2
    assert math.isfinite(BatchCurve({}, {}, guess=64).samples(1))


def test_an_hour_and_fifty_dollars_buy_an_answer_where_one_device_would_take_longer():
    problem = Textbook(least_samples=2e6, train_samples=40_000_000)
    found = planned(problem, budget={"minutes": 60, "dollars": 50}, price_per_device_hour=2).run()
    assert found.recommended_option.measured and len(found.trials) > 3
    assert planned(target=None, budget={"minutes": 5}).run().recommended  # one device would take 18 minutes


def test_a_first_trial_that_was_cut_gets_no_estimate():
    found = planned(Textbook(least_samples=2e5), budget={"device_hours": 0.1}).run()
    assert found.trials[-1].status == "interrupted" and "which takes" not in answer(found)[-1]


def test_a_layout_on_which_only_a_trial_runs_out_of_memory_is_given_up():
    problem = Textbook()
    problem.failure = lambda settings: "Out of memory." if settings.local_batch > 32 else None
    found = planned(problem, objective="cost_to_target", batch_size=64).run()
    assert chosen(found) == (64, 2, 0.1) and all(each.devices > 1 for each in found.frontier.options)


def test_the_critical_batch_at_a_fixed_rate_is_not_given_as_the_models():
    (paragraph,) = (each for each in answer(planned(lr=0.02).run()) if "critical" in each)
    assert "90%" not in paragraph and "was not bracketed" in paragraph


def test_a_small_budget_goes_into_a_trial_and_not_into_starting_more_replicas():
    problem = Textbook(least_samples=500, train_samples=4000)
    found = planned(problem, evals_per_epoch=20, budget={"minutes": 0.18}).run()
    assert found.recommended and {each.trial.settings.devices for each in found.records} == {1}


def test_a_target_that_is_out_of_reach_recommends_nothing_for_it():
    found = planned(target=0.9999, evals_per_epoch=4, within={"minutes": 60}).run()
    missed, nearest, advice, *_ = answer(found)
    assert "No finished trial reached" in missed and nearest.startswith("Nearest to it") and "for longer" in advice
    assert not found.frontier.fits(found.recommended_option)
