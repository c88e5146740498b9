import json

import pytest
import yaml

import raydp
from tests.support.helpers import history

METRICS = {
    *("train_loss", "test_accuracy", "test_loss", "sec_per_epoch", "samples_per_sec", "speedup", "scaling_efficiency"),
    *("wall_seconds", "warmup_seconds", "peak_memory_bytes"),
    *(f"step_ms/{part}" for part in ("data", "forward", "loss", "backward", "allreduce", "optimizer")),
}


def test_what_a_sweep_records(sweep, client):
    result = sweep(epochs=3, sweep={"devices": [1, 2], "lr": [0.01, 0.3]})
    parent = client.get_run(result.sweep_id)
    assert parent.info.status == "FINISHED" and {"version.torch", "version.ray"} <= parent.data.tags.keys()
    job = yaml.safe_load(open(client.download_artifacts(result.sweep_id, "job.yaml")))  # noqa: PTH123, SIM115
    assert job["sweep"] == {"devices": [1, 2], "lr": [0.01, 0.3]}
    by_settings = {(trial.params["devices"], trial.params["lr"]): trial for trial in result.trials}
    for (devices, lr), trial in by_settings.items():
        run = client.get_run(trial.run_id)
        assert (run.info.status, run.info.run_name) == ("FINISHED", f"devices={devices} batch=16 lr={lr}")
        assert run.data.tags["mlflow.parentRunId"] == result.sweep_id and run.data.tags["threads"] == "1"
        assert len(run.data.tags["hosts"].split(",")) == devices
        assert run.data.metrics.keys() >= METRICS and trial.metrics.items() <= run.data.metrics.items()
        assert list(history(client, trial.run_id)) == list(range(30))
        assert list(history(client, trial.run_id, "test_accuracy")) == [10, 20, 30]
        assert run.data.tags["baseline_run_ids"] == ",".join(trial.baseline_run_ids)
        assert set(trial.baseline_run_ids) == {by_settings[1, 0.01].run_id, by_settings[1, 0.3].run_id}
        assert history(client, trial.run_id) == pytest.approx(history(client, by_settings[1, lr].run_id), abs=1e-5)
    seconds = {count: sum(by_settings[count, lr].metrics["sec_per_epoch"] for lr in (0.01, 0.3)) for count in (1, 2)}
    assert by_settings[2, 0.3].metrics["scaling_efficiency"] == pytest.approx(seconds[1] / seconds[2] / 2)
    assert result.recommendation.run_id == by_settings[1, 0.3].run_id


def test_warm_replicas_repeat_a_trial_exactly_whatever_ran_between(sweep, client):
    keys = {"args": {"dropout": 0.3, "batch_norm": True}, "momentum": 0.9}
    first, *_ = sweep(sweep={"devices": [2, 3]}, **keys).trials
    (again,) = sweep(devices=2, **keys).trials
    assert history(client, first.run_id) == history(client, again.run_id)


def test_weak_scaling_and_grids_of_nine(sweep):
    trials = sweep(batch_per_device=8, max_steps=6, sweep={"devices": [1, 2, 3], "seed": [1, 2, 3]}).trials
    assert len({trial.run_id for trial in trials}) == 9
    assert all(trial.params["batch_size"] == 8 * trial.params["devices"] for trial in trials)
    assert all("extrapolated" in trial.caveats and "scaling_efficiency" in trial.metrics for trial in trials)


def test_each_ranks_step_parts_are_stored(sweep, client):
    """`tests/training/test_timing.py` has their values."""
    (trial,) = sweep(devices=2).trials
    with open(client.download_artifacts(trial.run_id, "trial.json")) as file:  # noqa: PTH123
        speed = json.load(file)["speed"]
    shown = {name.removeprefix("step_ms/"): value for name, value in trial.metrics.items() if "step_ms/" in name}
    assert len(speed["step_ms"]) == 2 and shown == speed["step_ms"][speed["busiest_rank"]]
    assert trial.metrics["straggler_ms"] == speed["straggler_ms"]


def test_a_diverged_trial_is_a_result_and_never_the_best(sweep, client):
    result = sweep(devices=2, epochs=3, sweep={"lr": [0.01, 1e30]})
    good, bad = result.trials
    assert (good.status, bad.status, result.recommendation.run_id) == ("finished", "diverged", good.run_id)
    assert not {"test_accuracy", "sec_per_epoch"} & bad.metrics.keys()
    assert client.get_run(result.sweep_id).info.status == "FINISHED"


def test_the_validation_set_decides(sweep):
    result = sweep(args={"validation": True}, epochs=3, sweep={"lr": [1e-4, 0.5]})
    untrained, trained = result.trials
    assert trained.metrics["test_accuracy"] > untrained.metrics["test_accuracy"]
    assert result.recommendation.run_id == untrained.run_id


def test_trials_that_cannot_run_are_skipped_with_the_reason(sweep):
    fits, too_few_micro_batches, too_many = sweep(
        batch_size=70, micro_batch=1, sweep={"devices": [1, 71, 64]}, max_steps=2
    ).trials
    assert (fits.status, too_few_micro_batches.status, too_many.status) == ("finished", "skipped", "skipped")
    assert "64 needs 64 CPU cores, but the cluster has 12" in too_many.reason and too_many.metrics == {}
    assert "70 parts, fewer than the 71 devices" in too_few_micro_batches.reason


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"devices": 64}, "64 CPU cores"),
        ({"accelerator": "cuda"}, "has 0 GPUs"),
        ({"cpus_per_device": 13}, "13 CPU cores, each on one node"),
    ],
)
def test_nothing_fits(sweep, keys, message):
    with pytest.raises(raydp.InputError, match=message):
        sweep(**keys)


def test_uneven_micro_batches_are_marked(sweep):
    assert "uneven" in sweep(devices=2, batch_size=12, micro_batch=4).trials[0].caveats


def test_awkward_text_is_kept_and_secrets_are_not(sweep, client, home):
    args = {"note": "x" * 7000, "bch(ms)": 1, "bch[ms]": 2, "hf_token": "hunter2", "url": "s3://me:hunter2@host/a"}
    result = sweep(name='it\'s "a" `name` [b]', args=args)
    (trial,) = result.trials
    params = client.get_run(trial.run_id).data.params
    assert sorted(value for name, value in params.items() if name.startswith("args.bch")) == ["1", "2"]
    with open(client.download_artifacts(trial.run_id, "trial.json")) as file:  # noqa: PTH123
        assert json.load(file)["trial"]["settings"]["args"]["note"] == "x" * 7000
    # The logged model is the user's own object, which here holds its arguments.
    stored = [path for path in home.rglob("*") if path.is_file() and path.suffix not in (".pth", ".npy")]
    assert "hunter2" not in repr(result) and not any(b"hunter2" in path.read_bytes() for path in stored)
