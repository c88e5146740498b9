"""A program that was written against the release keeps working. Names may be added, and none may go."""

import dataclasses
import re

import pytest

import raydp
from raydp.core.identity import identify
from raydp.core.settings import Settings
from raydp.driver.resolved_job import resolve_job
from raydp.job.job import as_spec
from raydp.tracking.store import Store
from tests.release import surface
from tests.release.conftest import EXPECTED


def missing(expected, found):
    assert expected
    return [name for name in expected if name not in found]


def test_flags():
    lines = surface.flags()
    made_optional = [line.replace("default=None", "required") for line in lines]  # which breaks no caller
    takes_several = [line.replace("nargs=-1", "nargs=1") for line in lines]  # and so still takes one
    assert missing(EXPECTED["flags"], [*lines, *made_optional, *takes_several]) == []


def test_python_api():
    lines = surface.python_api()
    made_optional = [line.replace(", None)", ")") for line in lines]
    assert missing(EXPECTED["python"], [*lines, *made_optional]) == []


def test_settings_keep_their_names_and_defaults():
    now = dataclasses.asdict(Settings())
    assert {name: now[name] for name in EXPECTED["defaults"]} == EXPECTED["defaults"]


@pytest.mark.parametrize("case", EXPECTED["trial_keys"], ids=lambda case: str(case["job"]))
def test_trial_keys_and_names(project, case):
    job = resolve_job(as_spec(raydp.Job(**case["job"])))
    trials = [identify(each, job.spec.axes, job.source, timing) for each in job.spec.grid for timing in (False, True)]
    unmarked = [[trial.key, re.sub(r"(?<=\*\*\*) \(\w+\)", "", trial.name)] for trial in trials]
    assert unmarked == case["trials"]  # the release gave different secrets the same name


@pytest.mark.parametrize("name", surface.COMMANDS)
def test_json_keys(run_command, project, old_home, warm, name):
    document = run_command(*surface.COMMANDS[name].split(), "--json", status=None)
    assert missing(EXPECTED["json_keys"][name], surface.key_paths(document)) == []
    if name == "sweep":
        assert missing(EXPECTED["mlflow"], surface.names_in_mlflow(Store().client, document["sweep_id"])) == []
