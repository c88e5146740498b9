"""`micro_batch: auto`, with a model that really runs out of memory above a number of samples."""

import shlex

import pytest

import raydp
from raydp.core.settings import Settings
from raydp.driver.micro_batches import candidates
from tests.support.helpers import TOY


def sizes(result):
    assert {trial.status for trial in result.trials} == {"finished"}
    return {(trial.params["batch_size"], trial.params.get("micro_batch")) for trial in result.trials}


def test_each_batch_gets_the_largest_size_that_fits_on_all_device_counts(sweep, client):
    axes = {"devices": [1, 2], "batch_size": [8, 16, 64], "lr": [0.1]}
    result = sweep(micro_batch="auto", args={"fits": 12, "batch_norm": True}, sweep=axes)
    assert sizes(result) == {(8, None), (16, 8), (64, 11)}
    assert client.get_run(result.trials[-1].run_id).data.params["micro_batch"] == "11"
    one, two = (trial.metrics["test_loss"] for trial in result.trials[-2:])
    assert one == pytest.approx(two, abs=1e-5)


def test_a_resumed_sweep_keeps_its_size_and_the_command_names_it(run_command, warm, tmp_path):
    (limit := tmp_path / "limit").write_text("5")
    words = ["sweep", "lenet", "name=auto", f"workload={TOY}", f"args.fits={limit}", "micro_batch=auto", "epochs=1"]
    words += ["devices=1", "batch_size=16", "accelerator=cpu"]
    assert "At batch=16, micro_batch is 4." in run_command(*words, "lr=0.1")
    limit.write_text("100")
    result = run_command(*words, "lr=0.1,0.2", "--resume", "--json")
    assert [trial["params"]["micro_batch"] for trial in result["trials"]] == [4, 4]
    command = shlex.split(result["recommendation"]["command"])
    assert [word for word in command if word.startswith("micro_batch")] == ["micro_batch=4"]


def test_the_advice_of_a_trial_that_ran_out_of_memory_works_on_a_resume(sweep):
    keys = {"batch_size": 16, "args": {"fits": 12}, "sweep": {"devices": [1, 2]}}
    assert [trial.status for trial in sweep(**keys).trials] == ["failed", "finished"]
    assert sizes(sweep(micro_batch="auto", resume=True, **keys)) == {(16, 8)}


def test_a_resumed_sweep_drops_a_size_that_would_leave_a_new_device_idle(sweep):
    keys = {"batch_size": 16, "micro_batch": "auto", "args": {"fits": 12}, "share_devices": True}
    assert sizes(sweep(sweep={"devices": [1, 2]}, **keys)) == {(16, 8)}
    assert sizes(sweep(sweep={"devices": [1, 3]}, resume=True, **keys)) == {(16, 6)}


def test_check_runs_no_more_samples_at_once_than_the_sweep_would(run_command):
    for size in (3, "auto"):
        printed = run_command("sweep", "lenet", f"workload={TOY}", "args.fits=3", f"micro_batch={size}", "--check")
        assert "No problem was found" in printed


def test_a_model_that_never_fits_fails_with_the_cause(sweep, capfd):
    (trial,) = sweep(micro_batch="auto", args={"fits": 0}).trials
    assert trial.status == "failed" and "allocate" in trial.reason
    assert "Even one sample runs out of memory" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("counts", "batch", "largest"),
    [
        ([1, 2, 4], {"batch_size": 512}, [43, 64, 128]),
        ([1, 2, 3], {"batch_size": 60}, [4, 5, 10]),
        ([1, 8], {"batch_per_device": 64}, [22, 32, 64]),
        ([4], {"batch_size": 9}, [1, 2]),
    ],
)
def test_no_size_leaves_a_device_idle(counts, batch, largest):
    assert candidates([Settings(devices=count, **batch) for count in counts])[-3:] == largest


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"micro_batch": "Auto"}, "write auto"),
        ({"sweep": {"micro_batch": ["auto", 4]}}, "cannot be on an axis"),
    ],
)
def test_a_wrong_value_is_refused(keys, message):
    with pytest.raises(raydp.InputError, match=message):
        raydp.Job(workload="lenet", **keys)
