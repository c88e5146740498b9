"""Whole sweeps that are judged by a named metric, or that train on a stream."""

import pytest

import raydp
from tests.support.helpers import ROOT, history

STREAMS = f"{ROOT}/tests/support/models/streams.py:build"


def test_the_loss_can_judge_and_have_a_target(sweep, client):
    result = sweep(metric="Loss", target=0.8, steps=40, eval_steps=5, sweep={"lr": [1e-5, 0.3]})
    slow, fast = result.trials
    assert result.recommendation.run_id == fast.run_id and "to test_loss 0.8" in result.answer[0]
    first = min(step for step, loss in history(client, fast.run_id, "test_loss").items() if loss <= 0.8)
    assert fast.metrics["steps_to_target"] == first and "steps_to_target" not in slow.metrics
    assert "epochs" not in fast.params and fast.params["metric"] == "loss"


def test_another_metric_reuses_no_result(sweep):
    first = sweep(metric="loss")
    second = sweep(metric="accuracy", resume=True)
    assert second.trials[0].run_id != first.trials[0].run_id and "test_accuracy" in second.answer[0]


@pytest.mark.slow
def test_a_search_prunes_by_perplexity(sweep):
    rates = [0.3, 0.35, 0.4, 0.45, 0.5, 1e-6, 2e-6, 3e-6]
    keys = {"search": {"trials": 8, "sampler": "random", "prune": True}, "sweep": {"lr": rates}}
    result = sweep(workload=STREAMS, metric="perplexity", steps=40, eval_steps=4, **keys)
    pruned = [each.params["lr"] for each in result.trials if each.status == "pruned"]
    assert pruned and min(pruned) < 1e-5 and "test_perplexity" in result.answer[0]
    (best,) = (each for each in result.trials if each.run_id == result.recommendation.run_id)
    assert best.params["lr"] > 0.1


def test_a_wrong_metric_or_length_is_refused_before_any_trial(sweep):
    with pytest.raises(raydp.InputError, match="no metric f1"):
        sweep(metric="f1")
    with pytest.raises(raydp.InputError, match=r"may be endless. Set steps or samples"):
        sweep(workload=STREAMS)


@pytest.mark.slow
def test_a_stream_trains_alike_on_two_devices_and_can_be_factored(sweep):
    result = sweep(workload=STREAMS, samples=500, plan="factored", sweep={"devices": [1, 2]})
    assert sum("derived" in each.caveats for each in result.trials) == 1
    for trial in result.trials:
        assert "not_equivalent" not in trial.caveats and "sec_per_epoch" not in trial.metrics
        assert trial.metrics["samples_per_sec"] > 0


@pytest.mark.slow
def test_a_sharded_stream_has_the_caveat(sweep):
    result = sweep(workload=STREAMS, args={"kind": "files"}, epochs=2, shard_stream=True, sweep={"devices": [1, 2]})
    assert ["not_equivalent" in each.caveats for each in result.trials] == [False, True]
    assert "its own shard" in " ".join(result.answer)


@pytest.mark.slow
def test_a_stream_goes_on_to_the_same_losses_after_a_replica_is_killed(sweep, client, tmp_path):
    keys = {"workload": STREAMS, "devices": 2, "steps": 30, "checkpoint_seconds": 0.05}
    args = {"kind": "state", "dropout": 0.2, "slow_forward": 0.01}
    fault = {"fault": "kill", "at_step": 20, "on_rank": 1, "once": str(tmp_path / "once")}
    whole, broken = (sweep(args=args | more, **keys).trials[0] for more in ({}, fault))
    assert broken.metrics["restarts"] == 1 and history(client, broken.run_id) == history(client, whole.run_id)


def test_a_workload_that_parses_its_arguments_sees_none(sweep, tmp_path):
    text = "import argparse\nargparse.ArgumentParser().parse_args()\nfrom tests.support.models.toy import build\n"
    (tmp_path / "parses.py").write_text(text)
    assert sweep(workload=f"{tmp_path}/parses.py:build").trials[0].status == "finished"
