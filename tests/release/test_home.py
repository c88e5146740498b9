"""A home that the release wrote, with a finished grid, a factored plan, a search, imported runs and a killed sweep."""

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

import raydp
from raydp.commands.import_logs import run_as_json
from raydp.tracking.comparable_runs import load_runs_by_id
from raydp.tracking.store import Store
from tests.release.conftest import EXPECTED
from tests.support.helpers import history


def leaves(document, path=""):
    if not isinstance(document, dict | list | tuple):
        return {path: document}
    members = document.items() if isinstance(document, dict) else enumerate(document)
    return {name: leaf for key, value in members for name, leaf in leaves(value, f"{path}.{key}").items()}


def assert_same_values(found, expected):
    """The answer's wording may change, and the home has moved."""
    kept = leaves({key: value for key, value in expected.items() if key not in ("answer", "report", "tracking_uri")})
    found = leaves(found)
    for name, value in kept.items():
        assert found[name] == (pytest.approx(value, rel=1e-9) if isinstance(value, float) else value), name


def steps_trained(project):
    return len((project / "steps.log").read_text().splitlines()) if (project / "steps.log").exists() else 0


def study_trials(path):
    study = optuna.load_study(study_name=None, storage=JournalStorage(JournalFileBackend(str(path))))
    fields = ("number", "state", "value", "params", "distributions", "intermediate_values", "user_attrs")
    return study.study_name, study.direction, [[getattr(trial, name) for name in fields] for trial in study.trials]


@pytest.mark.parametrize("name", ["grid", "factored", "search"])
def test_a_finished_sweep_reports_the_same_and_resumes_without_training(run_command, project, old_home, warm, name):
    assert_same_values(run_command("report", name, "--json"), EXPECTED["reports"][name])
    assert_same_values(run_command("sweep", f"{name}.yaml", "--resume", "--json"), EXPECTED["reports"][name])
    assert steps_trained(project) == 0


def test_a_search_goes_on_as_it_would_have_and_its_study_keeps_every_field(project, old_home, warm):
    (path,) = (old_home / "studies").glob("*.log")
    name, direction, before = study_trials(path)
    result = raydp.sweep(raydp.Job.load("search.yaml", "search.trials=8"), resume=True)
    assert [trial.params["lr"] for trial in result.trials] == EXPECTED["search_rates"]
    assert steps_trained(project) == 3 * 30 * 2  # three new trials, on two replicas
    *header, after = study_trials(path)
    assert (header, after[:5], len(before), len(after)) == ([name, direction], before, 5, 8)


def test_a_killed_sweep_delivers_its_outbox_and_goes_on_from_its_checkpoint(project, old_home, warm):
    assert list(old_home.glob("outbox/*/*.json")) and list(old_home.glob("checkpoints/*/*/*.ckpt"))
    trials = raydp.sweep("killed.yaml", resume=True).trials
    assert steps_trained(project) == 20 + 30  # the second trial from its checkpoint at step 10, and the third
    assert ["restarted" in trial.caveats for trial in trials] == [False, True, False]
    for trial, losses in zip(trials, EXPECTED["killed_losses"], strict=True):
        assert list(history(Store().client, trial.run_id).values()) == pytest.approx(losses, abs=1e-5)
    assert not list(old_home.glob("outbox/*/*.json")) and not (old_home / "undelivered").exists()


def test_imported_and_allreduce_runs(old_home):
    assert len(EXPECTED["imported"]) == 4
    for expected in EXPECTED["imported"]:
        (run,) = load_runs_by_id(Store(), expected["run_id"])
        assert_same_values(run_as_json(expected["run_id"], run), expected)
