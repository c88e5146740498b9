"""A toy of a few lines stands in for each of the driver's extension points: planner, executor and listener."""

import csv
import dataclasses
import logging
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from raydp.core.events import Checkpointed, Evaluated, Progress, StepTimings, TrialFailed
from raydp.core.history import History, fold
from raydp.core.plan import Listener, Plan
from raydp.driver import session as driver
from raydp.job.schema import _JOB_RULES
from raydp.planners import PLANNERS, Planner
from tests.support.helpers import history
from tests.support.scripted import ScriptedExecutor


class Doubling(Planner):
    """Doubles the learning rate until a trial scores above 300."""

    def ask(self, state):
        trials = [self.grid[0]]
        while (record := state.records.get(trials[-1].key)) and (record.quality or 0) < 300:
            trials.append(self.resolve(dataclasses.replace(trials[-1].settings, lr=2 * trials[-1].settings.lr)))
        return Plan(trials=trials)


class NoneLeft(ScriptedExecutor):
    def run(self, spec, checkpoint):
        pytest.fail(f"{spec.trial.name} ran again")


def test_a_planner_is_one_method_and_resumes_with_no_code_of_its_own(sweep, monkeypatch):
    monkeypatch.setitem(PLANNERS, "full", Doubling)
    result = sweep(executor=ScriptedExecutor)
    assert [(each.params["lr"], each.metrics["bleu"]) for each in result.trials] == [(0.1, 80), (0.2, 160), (0.4, 320)]
    assert result.recommendation.run_id == result.trials[2].run_id
    assert sweep(executor=NoneLeft, resume=True) == result


def test_the_job_file_offers_every_planner():
    assert {*get_args(_JOB_RULES["plan"]), "search"} == PLANNERS.keys()


def test_an_executor_needs_no_epochs_and_brings_its_own_metric(sweep, client):
    result = sweep(executor=ScriptedExecutor, sweep={"devices": [1, 2], "lr": [0.1, 0.2]})
    trials = {(each.params["devices"], each.params["lr"]): each for each in result.trials}
    stored = client.get_run(trials[2, 0.2].run_id).data.metrics
    expected = {"bleu": 160, "samples_per_sec": 51.2, "speedup": 1.6, "scaling_efficiency": 0.8}
    assert {name: stored[name] for name in expected} == pytest.approx(expected) and "sec_per_epoch" not in stored
    assert history(client, trials[1, 0.1].run_id, "bleu") == {2: 20, 4: 40, 6: 60, 8: 80}
    assert result.recommendation.run_id in (trials[1, 0.2].run_id, trials[2, 0.2].run_id) and "bleu" in result.answer[0]
    with Path(result.report).with_name("trials.csv").open() as file:
        assert sorted(float(row["bleu"]) for row in csv.DictReader(file)) == [80, 80, 160, 160]
    assert "bleu" in Path(result.report).read_text() and "sec/epoch" not in Path(result.report).read_text()


class LostOnce(ScriptedExecutor):
    """Saves at step 4. Its first attempt then takes an hour for a step, and is lost."""

    def run(self, spec, checkpoint):
        for event in super().run(spec, checkpoint):
            yield event
            if isinstance(event, Evaluated) and event.step == 4:
                yield Checkpointed(step=4, state=b"4")
                yield StepTimings(first_step=4, seconds=(3600.0,), samples=(16,), steady=(True,))
                yield TrialFailed(reason="the node went away", retryable=True)
                return


def test_the_driver_restarts_any_executor_and_forgets_what_followed_the_checkpoint(sweep, client):
    (trial,) = sweep(executor=LostOnce).trials
    assert (trial.status, trial.metrics["restarts"], trial.metrics["samples_per_sec"]) == ("finished", 1, 32)
    assert list(history(client, trial.run_id).values()) == [9, 8, 7, 6, 5, 4, 3, 2]


def test_a_trial_is_only_interrupted_between_a_lost_attempt_and_the_next(sweep, client, monkeypatch):
    def press_ctrl_c(record):
        if "Restarting" in record.getMessage():
            raise KeyboardInterrupt

    handler, ended = logging.Handler(), Diary()
    handler.emit = press_ctrl_c
    monkeypatch.setattr(logging.getLogger("raydp"), "handlers", [handler])
    monkeypatch.setattr(driver, "_optional_listeners", lambda *_: [ended])
    with pytest.raises(KeyboardInterrupt):
        sweep(executor=LostOnce)
    assert ended.lines[-1] == "interrupted"


def test_skipped_trials_are_recorded_without_asking_the_planner_for_each(sweep, monkeypatch):
    plans, listener = [], Listener()
    listener.on_plan = lambda plan, state: plans.append(plan)
    monkeypatch.setattr(driver, "_optional_listeners", lambda *_: [listener])
    result = sweep(executor=ScriptedExecutor, sweep={"devices": [1, *range(100, 120)]})
    assert [each.status for each in result.trials].count("skipped") == 20 and len(plans) < 5


class Diary(Listener):
    def __init__(self):
        self.lines = []

    def on_events(self, trial, *events):
        self.lines += [f"{trial.name} at {event.step}" for event in events if isinstance(event, Evaluated)]

    def on_end(self, record):
        self.lines.append(record.status)

    def files(self):
        return {"diary.txt": "\n".join(self.lines).encode()}


def test_a_listener_follows_the_trials_and_adds_a_file(sweep, client, monkeypatch):
    monkeypatch.setattr(driver, "_optional_listeners", lambda *_: [Diary()])
    result = sweep(executor=ScriptedExecutor)
    lines = Path(client.download_artifacts(result.sweep_id, "diary.txt")).read_text().splitlines()
    assert lines == [*(f"devices=1 batch=16 lr=0.1 at {step}" for step in (2, 4, 6, 8)), "finished"]


def test_fold_leaves_the_earlier_history_as_it_was():
    window = StepTimings(first_step=0, seconds=(1.0, 1.0), samples=(4, 4), steady=(False, True))
    before = fold(fold(History(), Progress(first_step=0, losses=(2.0, 1.0)), 1.5), window, 2.0)
    after = fold(before, Evaluated(step=2, metrics={"bleu": 7.0}), 2.25)
    assert (before.steps, before.timing_windows, before.evaluations, before.wall_seconds) == (2, (window,), (), 2.0)
    assert [(each.step, each.metrics, each.seconds) for each in after.evaluations] == [(2, {"bleu": 7.0}, 0.25)]


def test_a_programs_own_handler_gets_the_messages(sweep, monkeypatch, capfd):
    handler, messages = logging.Handler(), []
    handler.emit = lambda record: messages.append((record.levelname, record.getMessage()))
    monkeypatch.setattr(logging.getLogger("raydp"), "handlers", [handler])
    sweep(executor=LostOnce)
    assert ("WARNING", "devices=1 batch=16 lr=0.1: the node went away\nRestarting (1 of 3).") in messages
    assert "went away" not in capfd.readouterr().err


def test_importing_raydp_leaves_logging_alone():
    script = "import logging, raydp, raydp.cli\nassert not logging.root.handlers + logging.getLogger('raydp').handlers"
    subprocess.run([sys.executable, "-c", script], check=True)
