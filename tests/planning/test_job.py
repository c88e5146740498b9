"""What a job with `plan: auto` may say, and what it fills in."""

import shlex

import pytest
import yaml

import raydp
from raydp.job.job import as_spec, load_job

SCRIPT = {"workload": None, "command": "train.py --lr {lr}", "metric": "val loss"}


def job(**keys):
    keys = {"workload": "lenet", "plan": "auto"} | keys
    return as_spec(raydp.Job(**{key: value for key, value in keys.items() if value is not None}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"budget": {"dollars": 5}}, "budget.dollars: needs a price"),
        ({"within": {"dollars": 5}}, "within.dollars: needs a price"),
        ({"budget": {"minutes": 0.05}}, "budget: lasts for 3 s, which is too little for one trial"),
        ({"budget": {"device_hours": 0.01}, "devices": 8}, "budget: lasts for 4.5 s"),
        ({"budget": {"dollars": 0.001}, "price_per_device_hour": 3}, "budget: lasts for 1.2 s"),
        ({"budget": 50}, "budget: 50 needs a unit"),
        ({"budget": {"hours": 1}}, "budget.hours: unknown key. Give minutes of wall time"),
        ({"budget": {"minutes": 0}}, "budget.minutes: 0 should be greater than 0"),
        ({"within": {"minutes": True}}, "within.minutes: True should be a number"),
        ({"budget.minutes": 5}, "goes under `budget:`"),
        ({"budget": {"minutes": 5}, "plan": "full"}, "budget: applies to plan: auto alone"),
        ({"objective": "cost_to_target"}, "objective: cost_to_target needs a target"),
        ({"search": {"trials": 3}}, "plan: auto and a search both choose"),
        ({"sweep": {"momentum": [0, 0.9]}}, "sweep.momentum: plan: auto varies only"),
        ({"sweep": {"seed": {"low": 0, "high": 5}}}, "sweep.seed: cannot be a range"),
        ({"sweep": {"lr": {"min": 0.1, "max": 1}}}, "a range has low and high"),
        ({"batch_size": "auto"}, "To have it chosen, leave it out"),
        ({"max_concurrent": 2}, "max_concurrent: plan: auto chooses each trial"),
        ({"data": "synthetic"}, "plan: auto goes by scores"),
        (SCRIPT | {"metric": None}, "plan: auto needs a metric"),
    ],
)
def test_what_is_refused(keys, message):
    with pytest.raises(raydp.InputError, match=message):
        job(**keys)


def test_only_what_the_job_leaves_out_is_open():
    assert job().auto.open_axes == ("devices", "batch_size", "lr")
    assert job(lr=0.1, batch_per_device=8, sweep={"devices": [1, 2]}).auto.open_axes == ()
    assert job(**SCRIPT).axes.keys() == {"devices", "lr"}
    assert job(**SCRIPT | {"command": "a.py {batch_per_device} {seed}"}).axes.keys() == {
        "devices",
        "batch_size",
        "seed",
    }


def test_a_target_brings_stopping_and_evaluations_unless_the_job_sets_them():
    def first(**keys):
        settings = job(**keys).grid[0]
        return settings.stop_at_target, settings.evals_per_epoch, settings.eval_steps

    assert first() == (False, 1, None) and first(target=0.8, epochs=5) == (True, 4, None)
    assert first(target=0.8, steps=1000) == (True, 1, 50)
    assert first(target=0.8, stop_at_target=False, eval_steps=7) == (False, 1, 7)


def test_the_stored_job_is_the_same_job():
    spec = job(target=0.8, seed=7, budget={"minutes": 5}, sweep={"lr": {"low": 0.01, "high": 1}})
    again = as_spec(raydp.Job(**yaml.safe_load(spec.resolved_yaml())))
    assert (again.auto, again.axes, again.grid) == (spec.auto, spec.axes, spec.grid)


def test_overrides_change_one_limit_and_the_command_turns_the_plan_off(run_command):
    spec = load_job("lenet-auto", ["budget.device_hours=2", "within.minutes=9"])
    assert (spec.budget.seconds, spec.budget.device_seconds, spec.auto.within.minutes) == (180, 7200, 9)
    words, _ = spec.without_axes()
    assert shlex.join(words) == "lenet-auto plan=full budget=null stop_at_target=true evals_per_epoch=20"
    assert load_job(words[0], words[1:]).auto is None
    listing = run_command("sweep", "lenet-auto", "--dry-run")
    assert "lr: any, starting from 0.03" in listing and "It spends at most 3 min." in listing
