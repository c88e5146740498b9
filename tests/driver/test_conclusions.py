"""What MLflow shows of a sweep's answer: the marked trial, its model, the parent's metrics and the loss overlay."""

import dataclasses
import math
import shlex

import pytest
import torch

from raydp.core.events import Progress, StepTimings
from raydp.executors.loop import LoopExecutor
from raydp.tracking.comparable_runs import load_runs_by_id
from raydp.tracking.store import Store
from tests.support.helpers import ROOT, history
from tests.support.scripted import ScriptedExecutor
from tests.support.slow_on_two import SlowOnTwo

BOWL = f"{ROOT}/tests/support/models/bowl.py:build"


class SameSpeed(LoopExecutor):
    """Trains for real, and reports a second for each step."""

    def run(self, spec, checkpoint):
        for event in super().run(spec, checkpoint):
            steps = len(event.seconds) if isinstance(event, StepTimings) else 0
            yield (
                dataclasses.replace(event, seconds=(1.0,) * steps, steady=(True,) * steps, parts=()) if steps else event
            )


def test_the_parent_shows_the_recommended_configuration_and_links_to_its_marked_trial(sweep, client):
    result = sweep(executor=SlowOnTwo, workload=BOWL, sweep={"devices": [1, 2]})
    parent, (one, two) = client.get_run(result.sweep_id).data, sorted(result.trials, key=lambda t: t.params["devices"])
    assert result.recommendation.run_id == one.run_id
    assert [client.get_run(each.run_id).data.tags.get("recommended") for each in (one, two)] == ["true", None]
    assert f"/runs/{one.run_id}?" in parent.tags["mlflow.note.content"].partition(" · ")[0]
    expected = {"speedup": 1, "scaling_efficiency": 1, "samples_per_sec": 32, "recommended/bleu": 80}
    assert {name: parent.metrics[name] for name in expected} == expected
    assert history(client, result.sweep_id, "speedup/batch 16") == pytest.approx({1: 1, 2: 1 / 3})


def test_a_resumed_sweep_moves_the_mark_and_the_parents_metrics(sweep, client):
    keys = {"executor": ScriptedExecutor, "workload": BOWL}
    first = sweep(sweep={"devices": [1, 2], "lr": [0.1]}, target_accuracy=55, **keys)
    assert client.get_run(first.sweep_id).data.metrics["speedup"] == pytest.approx(1.6)
    second = sweep(sweep={"devices": [1], "lr": [0.2]}, resume=True, **keys)
    marks = [client.get_run(each.recommendation.run_id).data.tags.get("recommended") for each in (first, second)]
    metrics = client.get_run(second.sweep_id).data.metrics
    assert marks == [None, "true"] and (metrics["speedup"], metrics["recommended/bleu"]) == (1, 160)
    assert math.isnan(metrics["recommended/pooled_time_to_target"])


def logged_model(client, run_id):
    import mlflow.pytorch

    (output,) = client.get_run(run_id).outputs.model_outputs
    return mlflow.pytorch.load_model(client.get_logged_model(output.model_id).artifact_location)


def bowl_score(model):
    inputs = torch.full((1, 1), 10**0.5)
    return (model(inputs) - inputs).abs().item()


def test_both_the_recommended_trial_and_the_best_one_have_their_model(sweep, client):
    """The trial of one step is evaluated first and has reached the target by then. The other ends far better."""
    keys = {"lr": 0.04, "batch_size": 8, "target_accuracy": 0.7, "sweep": {"max_steps": [1, 4]}}
    result = sweep(workload=BOWL, executor=SameSpeed, **keys)
    tags, trials = client.get_run(result.sweep_id).data.tags, {each.run_id: each for each in result.trials}
    assert tags["best_run_id"] != tags["recommended_run_id"]
    for run_id in (tags["best_run_id"], tags["recommended_run_id"]):
        assert bowl_score(logged_model(client, run_id)) == pytest.approx(trials[run_id].metrics["test_score"], abs=1e-6)
    assert result.recommendation.weights == f"runs:/{tags['recommended_run_id']}/weights.pt"


def test_the_command_the_weights_and_the_model_deliver_a_target_that_did_not_hold(run_command, warm, client, tmp_path):
    """Momentum carries the weight through the minimum at the third step, and out on the other side."""
    words = ["lr=0.01", "momentum=0.9", "batch_size=32", "epochs=5", "target_accuracy=0.5", "accelerator=cpu"]
    (tmp_path / "job.yaml").write_text(f"workload: {BOWL}\nname: did not hold\n")
    result = run_command("sweep", "job.yaml", *words, "stop_at_target=false", "--json")
    (trial,), recommendation = result["trials"], result["recommendation"]
    assert trial["metrics"]["test_score"] > 0.5 and "The score did not hold" in result["answer"][1]
    assert recommendation["weights"] == f"runs:/{trial['run_id']}/weights_at_target.pt"
    assert bowl_score(logged_model(client, trial["run_id"])) <= 0.5
    (again,) = run_command(*shlex.split(recommendation["command"])[1:], "--json")["trials"]
    assert again["metrics"]["test_score"] <= 0.5

    words[4] = "target_accuracy=9"  # which holds, so the model has to be that of the last step
    run_command("sweep", "job.yaml", *words, "--resume", result["sweep_id"])
    assert bowl_score(logged_model(client, trial["run_id"])) == pytest.approx(trial["metrics"]["test_score"])


def test_a_diverged_trial_does_not_stretch_the_loss_overlay_and_keeps_its_losses(sweep, client):
    """At lr=1 each step multiplies the loss by 361."""
    (trial,) = sweep(workload=BOWL, lr=1, epochs=6).trials
    shown = [value for name in ("train_loss", "test_loss") for value in history(client, trial.run_id, name).values()]
    assert trial.status == "diverged" and [value for value in shown if not math.isnan(value)] == [pytest.approx(10)]
    (run,) = load_runs_by_id(Store(), trial.run_id)
    assert [run.losses[step] for step in range(3)] == pytest.approx([10, 3610, 1303210], rel=1e-4)


@pytest.mark.parametrize("losses", [(2.0, 900.0, 800.0, 1.0), (2.0, 1.0, 900.0, 800.0)])
def test_a_spike_that_is_no_divergence_is_logged_as_it_was(sweep, client, losses):
    class Spiking(ScriptedExecutor):
        def run(self, spec, checkpoint):
            for event in super().run(spec, checkpoint):
                if isinstance(event, Progress):
                    yield Progress(first_step=event.first_step // 2, losses=(losses[event.first_step // 2],))
                else:
                    yield event

    (trial,) = sweep(executor=Spiking, workload=BOWL).trials
    assert tuple(history(client, trial.run_id).values()) == losses
    assert list(history(client, trial.run_id, "bleu").values()) == pytest.approx([20, 40, 60, 80])


def test_a_logged_model_has_the_files_that_mlflow_itself_would_write(tmp_path):
    import mlflow.pytorch
    import yaml

    from raydp.cluster.actor import versions
    from raydp.tracking.model_files import model_files

    model, theirs, ours = torch.nn.Linear(2, 1), tmp_path / "theirs", tmp_path / "ours"
    mlflow.pytorch.save_model(model, theirs, serialization_format="pickle", pip_requirements=["torch"])
    files = model_files((theirs / "data/model.pth").read_bytes(), versions() | {"torch": str(torch.__version__)})
    assert set(files) == {str(path.relative_to(theirs)) for path in theirs.rglob("*") if path.is_file()}
    for name, content in files.items():
        (ours / name).parent.mkdir(parents=True, exist_ok=True)
        (ours / name).write_bytes(content)
        assert (
            not name.endswith(".yaml")
            or yaml.safe_load(content).keys() == yaml.safe_load((theirs / name).read_text()).keys()
        )
    served = [mlflow.pyfunc.load_model(folder) for folder in (ours, theirs)]
    assert served[0].metadata.flavors == served[1].metadata.flavors
    assert served[0].predict(torch.ones(1, 2).numpy()) == model(torch.ones(1, 2)).item()
