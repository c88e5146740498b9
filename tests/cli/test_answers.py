"""`raydp report`, `raydp predict`, and the dry run's estimate."""

import json

import pytest

from tests.support import log_samples as samples
from tests.support.helpers import TOY, cli, history

JOB = ["sweep", "lenet", f"workload={TOY}", "batch_size=16", "accelerator=cpu"]


@pytest.fixture
def swept(run_command, warm, request):
    return run_command(*JOB, f"name={request.node.name}", "--json")


def test_the_report_and_the_parent_run_hold_the_answer(run_command, swept, client, tmp_path, request):
    again = run_command("report", request.node.name, "--output", tmp_path, "--json")
    assert again == swept | {"report": str(tmp_path / "report.html")}
    parent = client.get_run(swept["sweep_id"])
    assert swept["recommendation"]["command"] in parent.data.tags["mlflow.note.content"]
    stored = {each.path for each in client.list_artifacts(swept["sweep_id"])}
    assert stored >= {path.name for path in tmp_path.iterdir()} >= {"report.md", "trials.csv", "speedup.svg"}
    expected = {each["params"]["devices"]: each["metrics"]["scaling_efficiency"] for each in swept["trials"]}
    assert history(client, swept["sweep_id"], "scaling_efficiency/batch 16") == expected
    (chosen,) = (each["metrics"] for each in swept["configurations"] if each["recommended"])
    assert parent.data.metrics["scaling_efficiency"] == chosen["scaling_efficiency"]


def test_predictions_and_estimates_from_a_sweep(run_command, swept, tmp_path, request):
    (tmp_path / "nccl.log").write_text(samples.nccl())
    for network in ([], ["--bandwidth", "1Gbit", "--latency", "20us"], ["--network", tmp_path / "nccl.log"]):
        words = ["predict", swept["sweep_id"], "--devices", "4,8", *network]
        four, eight = run_command(*words, "--json")["predictions"]
        assert (four["devices"], eight["devices"]) == (4, 8) and run_command(*words).startswith(
            "Predicted, not measured"
        )
        assert four["interval"][0] < four["samples_per_sec"] < four["interval"][1]

    def estimate(*words):
        return run_command(*JOB, f"name={request.node.name}", *words, "--dry-run", "--json")["estimate"]

    same, longer = estimate("price_per_device_hour=3600"), estimate("epochs=30")
    assert same["cost"] == pytest.approx(same["device_seconds"]) and same["device_seconds"] > same["seconds"] > 0
    assert longer["seconds"] > same["seconds"] and estimate("args.width=8") is None


def test_a_csv_needs_no_store(tmp_path):
    (tmp_path / "rates.csv").write_text("devices,samples_per_sec\n1,100\n2,190\n4,350\n")
    done = cli("predict", tmp_path / "rates.csv", "--devices", "8", "--json", RAYDP_HOME=tmp_path / "home")
    assert 350 < json.loads(done.stdout)["predictions"][0]["samples_per_sec"] < 700
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["predict", "job", "--devices", "0"], "--devices"),
        (["predict", "job", "--devices", "8", "--bandwidth", "100"], "with a unit"),
        (["predict", "job", "--devices", "8", "--bandwidth", "3gbps"], "with a unit"),
        (["predict", "nowhere.csv", "--devices", "8"], "cannot be read"),
        (["report", "no such job"], "There is no sweep"),
    ],
)
def test_bad_input(run_command, client, words, message):
    assert message in run_command(*words, status=2)
