import csv
from pathlib import Path

import pytest

import raydp
from tests.support.helpers import history

GRID = {"epochs": 6, "sweep": {"devices": [1, 2], "batch_size": [16, 32], "lr": [0.01, 0.3]}}


def test_each_training_runs_once_and_the_rest_is_derived(sweep, client):
    result = sweep(plan="factored", target_accuracy=0.8, **GRID)
    derived = [each for each in result.trials if "derived" in each.caveats]
    assert (len(result.trials), len(derived), len(result.timings)) == (8, 4, 4)
    for each in derived:
        run = client.get_run(each.run_id)
        training, timing = map(client.get_run, run.data.tags["derived_from"].split(","))
        assert run.data.tags["derived"] == "true" and "(derived)" in run.info.run_name
        assert each.metrics["test_accuracy"] == training.data.metrics["test_accuracy"]
        assert each.metrics["sec_per_epoch"] == timing.data.metrics["sec_per_epoch"]
        assert timing.data.params["devices"] == run.data.params["devices"] != training.data.params["devices"]
        assert not history(client, each.run_id) and "scaling_efficiency" in each.metrics
    with Path(result.report).with_name("trials.csv").open() as file:
        assert sum("derived" in row["caveats"] for row in csv.DictReader(file)) == 4
    assert sweep(plan="factored", target_accuracy=0.8, resume=True, **GRID) == result

    full = sweep(target_accuracy=0.8, resume=True, **GRID)  # trains the cells that were derived
    assert len({each.run_id for each in full.trials} & {each.run_id for each in result.trials}) == 4
    assert {each.run_id for each in full.timings} == {each.run_id for each in result.timings}
    for trained, filled in zip(full.trials, result.trials, strict=True):
        assert trained.metrics["test_loss"] == pytest.approx(filled.metrics["test_loss"], abs=1e-4)


def test_batch_norm_needs_micro_batch(sweep, client, request):
    keys = {"plan": "factored", "args": {"batch_norm": True}, "sweep": {"devices": [1, 2]}}
    with pytest.raises(raydp.InputError, match=r"plan: .*BatchNorm.*micro_batch"):
        sweep(**keys)
    assert client.get_experiment_by_name(request.node.name) is None
    sweep(args=keys["args"])
    with pytest.raises(raydp.InputError, match="BatchNorm"):
        sweep(resume=True, **keys)
    assert sum("derived" in each.caveats for each in sweep(micro_batch=8, **keys).trials) == 1


def test_a_failed_training_fails_what_would_be_derived_from_it(sweep):
    result = sweep(plan="factored", epochs=9, args={"fault": "raise", "at_step": 80}, sweep={"devices": [1, 2]})
    assert [each.status for each in result.trials] == ["failed"] * 2 and result.recommendation is None
