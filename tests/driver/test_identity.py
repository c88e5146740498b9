"""Sweeps with hidden values, with modules of one package, and with the wrong sweep to resume."""

import contextlib
import json
from pathlib import Path
from unittest import mock

import pytest

import raydp
from raydp.core import identity
from raydp.core.secrets import redacted_by_first_rule
from raydp.core.settings import Settings
from raydp.job.job import JobSpec
from raydp.planners import search_space
from raydp.workloads.source import find_source
from tests.support.helpers import TOY
from tests.support.scripted import ScriptedExecutor

MIXERS = {"args.token_mixer": ["attention", "pooling"]}


@pytest.fixture
def scripted(sweep):
    """Sweeps without training, and sets its own `count` to the number of trials that had to run."""

    class Counting(ScriptedExecutor):
        def run(self, spec, checkpoint):
            run.count += 1
            return super().run(spec, checkpoint)

    def run(**keys):
        run.count = 0
        return sweep(executor=Counting, **keys)

    return run


@contextlib.contextmanager
def as_first_released():
    """Makes sweeps get the keys and the hidden values that the first releases stored."""
    hide, labelled = redacted_by_first_rule, search_space._labelled
    with (
        mock.patch.object(identity, "_trial_key", identity._first_trial_key),
        mock.patch.object(identity, "shown_settings", lambda settings, _: Settings(**hide(vars(settings)))),
        mock.patch.object(JobSpec, "shown_axes", lambda job: hide(job.axes)),
        mock.patch.object(search_space, "_labelled", lambda axis, values, *_: labelled(axis, values, hide)),
    ):
        yield


def values(trials, name="args.token_mixer"):
    return [(trial["params"] if isinstance(trial, dict) else trial.params)[name] for trial in trials]


def test_hidden_values_stay_apart_when_their_axis_is_edited(scripted, run_command):
    first = scripted(args={"api_key": "w0rd-a"})
    result = scripted(resume=True, sweep={"args.api_key": ["w0rd-b", "w0rd-a"], "seed": [0, 1]})
    b, b_again, a, a_again = shown = values(result.trials, "args.api_key")
    assert scripted.count == 3 and result.trials[2].run_id == first.trials[0].run_id
    assert a == a_again != b == b_again and "w0rd" not in repr(result)
    assert values(run_command("report", result.sweep_id, "--json")["trials"], "args.api_key") == shown


def test_an_old_grid_is_told_apart_and_gets_its_values_back_on_resuming(scripted, run_command):
    keys = {"sweep": MIXERS | {"devices": [1, 2]}, "args": {"password": "w0rd"}}
    with as_first_released():
        old = scripted(**keys)
    assert values(old.trials) == ["***"] * 4
    report = run_command("report", old.sweep_id, "--json")
    assert values(report["trials"]) == ["*** (1)"] * 2 + ["*** (2)"] * 2 and "seeds" not in str(report["answer"])
    resumed = scripted(resume=True, **keys)
    assert scripted.count == 0 and values(resumed.trials) == ["attention"] * 2 + ["pooling"] * 2
    assert values(run_command("report", old.sweep_id, "--json")["trials"]) == values(resumed.trials)


def test_an_old_key_without_an_ordinary_variable_matches_until_its_value_is_known():
    source, settings = find_source("lenet", Path()), Settings(env={"SORT_KEY": "length"})
    with as_first_released():
        old = identity.identify(settings, (), source)
    resumed = identity.identify(settings, (), source, earlier={old.key: old.settings})
    edited = identity.identify(Settings(env={"SORT_KEY": "name"}), (), source, earlier={old.key: resumed.settings})
    assert old.key == resumed.key != edited.key


def test_an_old_search_over_a_name_that_was_hidden_goes_on(scripted, run_command):
    axes = MIXERS | {"lr": {"low": 0.01, "high": 1}}
    with as_first_released():
        old = scripted(sweep=axes, search={"trials": 4})
    numbers = values(run_command("report", old.sweep_id, "--json")["trials"])
    resumed = scripted(resume=True, sweep=axes, search={"trials": 5})
    assert scripted.count == 1 and len(set(numbers)) == 2
    assert values(resumed.trials)[:4] == [{"*** (1)": "attention", "*** (2)": "pooling"}[each] for each in numbers]


@pytest.mark.parametrize("release", [contextlib.nullcontext, as_first_released])
def test_two_modules_of_a_package_never_share_a_result(scripted, tmp_path, monkeypatch, release):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pkg").mkdir()
    for name in ("__init__", "a", "b"):
        (tmp_path / f"pkg/{name}.py").write_text("from tests.support.models.toy import build\n")
    with release():
        (a,) = scripted(workload="pkg/a.py:build").trials
    (b,) = scripted(resume=True, workload="pkg/b.py:build").trials
    assert scripted.count == 1 and a.run_id != b.run_id
    for same in ("pkg.a:build", f"{tmp_path}/pkg/a.py:build"):
        assert scripted(resume=True, workload=same).trials[0].run_id == a.run_id and scripted.count == 0


def test_modules_that_import_each_other_have_different_keys(tmp_path):
    for name, other in ("ab", "ba"):
        (tmp_path / f"{name}.py").write_text(f"import {other}\ndef build(): ...\n")
    one, other = (find_source(f"{name}.py:build", tmp_path) for name in "ab")
    assert identity.identify(Settings(), (), one).key != identity.identify(Settings(), (), other).key


def test_another_jobs_sweep_is_refused_and_left_as_it_was(scripted, client, home):
    theirs = scripted(name="their job")

    def stored():
        files = {path: path.read_bytes() for path in home.rglob(f"{theirs.sweep_id}/**/*.*")}
        return client.get_run(theirs.sweep_id).to_dictionary(), files

    before = stored()
    with pytest.raises(raydp.InputError, match="belongs to the job their job, and this job is our job"):
        scripted(name="our job", resume=theirs.sweep_id)
    assert stored() == before


def test_a_resume_passes_over_reruns_of_one_configuration(scripted):
    whole = scripted(sweep={"lr": [0.1, 0.2]})
    scripted(lr=0.2)
    seeds = scripted(lr=0.2, sweep={"seed": [0, 1]})
    assert scripted(resume=True, sweep={"lr": [0.1, 0.2]}).sweep_id == whole.sweep_id and scripted.count == 0
    assert scripted(resume=True, lr=0.2, sweep={"seed": [0, 1, 2]}).sweep_id == seeds.sweep_id


def test_job_files_with_one_name_resume_their_own_sweeps(warm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "model.py").write_text(f"from tests.support.models.toy import build  # {folder}\n")
        (tmp_path / folder / "twin.yaml").write_text(json.dumps({"workload": "model.py:build", "max_steps": 2}))
    a, b = (raydp.sweep(f"{folder}/twin.yaml").sweep_id for folder in "ab")
    with pytest.raises(raydp.InputError, match=r"belongs to b/twin\.yaml"):
        raydp.sweep("a/twin.yaml", resume=b)
    monkeypatch.chdir("a")
    assert raydp.sweep(raydp.Job.load("../a/twin.yaml", f"workload={TOY}"), resume=True).sweep_id == a
