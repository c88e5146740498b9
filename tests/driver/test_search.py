import dataclasses
import json
import math
import threading

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

import raydp
from raydp.analysis.pruning import pruning_rule
from raydp.core.events import Evaluated
from raydp.core.plan import Listener
from raydp.driver import session as driver
from raydp.job.job import load_job
from raydp.training.stopping import Stopping
from tests.support.helpers import ROOT, history
from tests.support.models.bowl import BEST_LR
from tests.support.records import trial
from tests.support.scripted import ScriptedExecutor
from tests.support.servers import Running
from tests.support.slow_on_two import SlowOnTwo

BOWL = {"workload": f"{ROOT}/tests/support/models/bowl.py:build", "sweep": {"lr": {"low": 1e-4, "high": 10}}}


def study_of(client, sweep_id):
    path = client.download_artifacts(sweep_id, "study.log")
    return optuna.load_study(study_name=None, storage=JournalStorage(JournalFileBackend(path)))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_search_finds_the_known_best_learning_rate(sweep, client, seed):
    result = sweep(search={"trials": 25}, seed=seed, **BOWL)
    (best,) = (each for each in result.trials if each.run_id == result.recommendation.run_id)
    assert best.params["lr"] == pytest.approx(BEST_LR, rel=0.25)
    study = study_of(client, result.sweep_id)
    assert len(study.trials) == 25 and study.best_params == {"lr": best.params["lr"]}
    assert study.best_value == best.metrics["test_score"]


@pytest.mark.parametrize("sampler", [{}, {"sampler": "random"}], ids=["default", "random"])
def test_a_resumed_search_goes_on_as_if_it_had_not_stopped(sweep, client, sampler):
    """The default sampler draws four points at random. It stops after two guided ones, and goes on for three."""
    whole = sweep(name=f"whole search {sampler}", search=sampler | {"trials": 9}, **BOWL)
    first = sweep(search=sampler | {"trials": 6}, **BOWL)
    rest = sweep(search=sampler | {"trials": 9}, resume=True, **BOWL)
    assert [each.run_id for each in rest.trials[:6]] == [each.run_id for each in first.trials]
    assert [each.params["lr"] for each in rest.trials] == [each.params["lr"] for each in whole.trials]
    assert len({each.params["lr"] for each in study_of(client, rest.sweep_id).trials}) == 9


def test_a_trial_with_no_baseline_gets_a_timing_run_and_a_small_space_runs_out(sweep, capfd):
    result = sweep(devices=2, epochs=2, search={"trials": 9}, sweep={"lr": [0.1, 0.2], "batch_size": [8, 16]})
    assert len(result.trials) == 4 and "tried every point" in capfd.readouterr().err
    timings = {each.params["batch_size"]: each for each in result.timings}
    assert [each.params["devices"] for each in timings.values()] == [1, 1]
    for each in result.trials:
        assert each.baseline_run_ids == [timings[each.params["batch_size"]].run_id]
        assert each.metrics["scaling_efficiency"] > 0


class LargerEndsLast(ScriptedExecutor):
    smaller_ended = threading.Event()

    def run(self, spec, checkpoint):
        assert spec.settings.devices == 1 or self.smaller_ended.wait(60)
        yield from super().run(spec, checkpoint)


def test_a_baseline_that_was_drawn_later_but_ended_first_needs_no_timing_run(sweep, monkeypatch):
    listener = Listener()
    listener.on_end = lambda record: LargerEndsLast.smaller_ended.set()
    monkeypatch.setattr(driver, "_optional_listeners", lambda *_: [listener])
    result = sweep(executor=LargerEndsLast, max_concurrent=2, search={"trials": 2}, sweep={"devices": [1, 2]})
    assert [each.params["devices"] for each in result.trials] == [2, 1] and result.timings == []


@pytest.mark.parametrize(("executor", "seed", "drawn", "suited"), [(SlowOnTwo, 0, 2, 1), (ScriptedExecutor, 2, 1, 2)])
def test_a_search_takes_its_device_count_from_the_scaling_curve(sweep, client, executor, seed, drawn, suited):
    keys = {"executor": executor, "seed": seed, "search": {"trials": 1}, "sweep": {"devices": [1, 2]}}
    result = sweep(**keys)
    trained, derived = result.trials
    assert [each.params["devices"] for each in (trained, derived, *result.timings)] == [drawn, suited, suited]
    assert result.recommendation.run_id == derived.run_id and f"devices={suited}" in result.recommendation.command
    assert "derived" in derived.caveats and derived.metrics["bleu"] == trained.metrics["bleu"]
    assert len(study_of(client, result.sweep_id).trials) == 1
    again = sweep(resume=True, **keys)
    assert (again.trials, again.timings, again.answer) == (result.trials, result.timings, result.answer)


def test_a_point_that_was_drawn_with_a_slow_device_count_can_still_win(sweep):
    search, axes = {"trials": 2, "objective": "time_to_target"}, {"devices": [1, 2], "lr": [0.001, 0.002]}
    result = sweep(executor=SlowOnTwo, seed=8, target_accuracy=0.3, search=search, sweep=axes)
    *drawn, derived = ((each.params["devices"], each.params["lr"]) for each in result.trials)
    assert (sorted(drawn), derived) == ([(1, 0.001), (2, 0.002)], (1, 0.002))
    assert result.recommendation.run_id == result.trials[-1].run_id


def test_a_search_derives_nothing_if_the_device_count_changes_the_training(sweep):
    result = sweep(executor=SlowOnTwo, args={"batch_norm": True}, search={"trials": 1}, sweep={"devices": [1, 2]})
    assert [each.params["devices"] for each in result.trials] == [2] and "Try devices=1." in " ".join(result.answer)


def test_only_the_first_few_points_that_cannot_run_are_mentioned(sweep, capfd):
    axes = {"batch_size": {"low": 1, "high": 300}}
    search = {"sampler": "random", "trials": 12}
    assert len(sweep(executor=ScriptedExecutor, devices=2, micro_batch=200, search=search, sweep=axes).trials) == 12
    assert capfd.readouterr().err.count("passes over a point") == 5


def test_a_budget_of_time(sweep):
    assert len(sweep(search={"minutes": 1e-6}, **BOWL).trials) == 1


def test_hopeless_trials_are_pruned_and_never_chosen(sweep, client):
    rates = [1e-7, 2e-7, 3e-7, 4e-7, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45]
    result = sweep(epochs=6, search={"sampler": "random", "trials": 10, "prune": True}, sweep={"lr": rates})
    pruned = [each for each in result.trials if each.status == "pruned"]
    assert pruned and all(each.params["lr"] < 1e-6 and len(history(client, each.run_id)) < 60 for each in pruned)
    states = [each.state.name for each in study_of(client, result.sweep_id).trials]
    assert states.count("PRUNED") == len(pruned)


@pytest.mark.parametrize("samples", [100, 1000, 10_000])
@pytest.mark.parametrize(
    ("accuracies", "pruned_at"),
    [([0.1, 0.5, 0.75, 0.8], None), ([0.09, 0.1, 0.6, 0.8], None), ([0.1, 0.1, 0.1, 0.1], 30)],
)
def test_pruning_waits_out_a_plateau_of_one_epoch_whatever_its_length(accuracies, pruned_at, samples):
    finished = [trial([0.1, 0.6, 0.75, 0.8], lr=lr) for lr in (0.1, 0.2, 0.3)]
    started = dataclasses.replace(finished[0].started, total_steps=40, train_samples=samples)
    settings = dataclasses.replace(finished[0].trial.settings, batch_size=samples // 10)
    stopping, stopped = Stopping(settings, started, pruning_rule(finished, "accuracy", None, 1)), None
    for step, accuracy in zip((10, 20, 30, 40), accuracies, strict=True):
        stopping.evaluated(Evaluated(step=step, metrics={"test_accuracy": accuracy}), is_last=step == 40)
        stopped = stopped or (step if stopping.pruned else None)
    assert stopped == pruned_at


def test_a_search_for_cost(sweep, client):
    keys = {"target_accuracy": 0.8, "price_per_device_hour": 2, "epochs": 4}
    result = sweep(search={"objective": "cost_to_target"}, sweep={"lr": [1e-6, 0.5]}, **keys)
    values = {each.params["lr"]: each.value for each in study_of(client, result.sweep_id).trials}
    (best,) = (each for each in result.trials if each.run_id == result.recommendation.run_id)
    assert values == {1e-6: math.inf, 0.5: best.metrics["cost_to_target"]}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sweep": {"lr": {"low": 0.1, "high": 1}}}, "a range needs a search"),
        ({"search": {}, "sweep": {"lr": {"low": 1, "high": 0.1}}}, "has to be below"),
        ({"search": {}, "sweep": {"momentum": {"low": 0, "high": 0.9, "log": True}}}, "cannot start at 0"),
        ({"search": {"n_trials": 3}}, "Did you mean trials"),
        ({"search": {"objective": "time_to_target"}}, "needs a target"),
        ({"search": {}, "plan": "factored"}, "Keep one"),
        ({"search": {}, "sweep": {"seed": [1, 2], "lr": [1, 2]}}, "luckiest seed"),
        ({"stop_at_target": True}, "needs a target"),
    ],
)
def test_a_bad_search(keys, message):
    with pytest.raises(raydp.InputError, match=message):
        raydp.Job(workload="lenet", **keys)


def test_a_searchs_choice_can_be_run_over_seeds():
    job = load_job("lenet-search", ["devices=1", "batch_size=64", "lr=0.1", "seed=0,1,2"])
    assert job.search is None and len(job.grid) == 3


@pytest.mark.slow
def test_the_lenet_search_resumes_after_a_kill(cluster, warm, client):
    short = ["search.trials=4", "max_steps=60", "test_samples=500", "accelerator=cpu"]
    running = Running("sweep", "lenet-search", *short, RAY_ADDRESS=cluster)
    running.until(lambda: "[2/4]" in running.messages)
    running.process.kill()
    running.process.wait()
    result = raydp.sweep(raydp.Job.load("lenet-search", *short), resume=True)
    searched = [each for each in result.trials if "derived" not in each.caveats]
    names = [client.get_run(each.run_id).info.run_name for each in searched]
    assert len(set(names)) == 4 and all(f"[{n + 1}/4] {names[n]}:" in running.messages for n in (0, 1))
    runs = client.search_runs([client.get_experiment_by_name("lenet-search").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * (1 + len(result.trials) + len(result.timings))
    points = [json.loads(client.get_run(each.run_id).data.tags["raydp.point"])["params"] for each in searched]
    assert [each.params for each in study_of(client, result.sweep_id).trials] == points
