"""`raydp report`, `raydp predict`, the dry run's estimate, and the link that a sweep prints."""

import json
import re
import shutil
import subprocess

import psutil
import pytest

from tests.support import log_samples as samples
from tests.support.helpers import TOY, cli, command, history, until
from tests.support.servers import answers, free_port, kill_tree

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
    assert history(client, swept["sweep_id"], "scaling_efficiency") == expected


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


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_printed_link_shows_the_description_the_report_and_the_runs(run_command, warm):
    from playwright.sync_api import expect, sync_playwright

    port, printed = free_port(), run_command(*JOB, "name=in a browser")
    link = re.search(r"open (http\S+)", printed)[1].replace(":5000/", f":{port}/")
    server = psutil.Popen(command("ui", "--port", port), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        until(lambda: answers(port))
        with sync_playwright() as playwright:
            loopback_alone = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[loopback_alone])
            page = browser.new_page(viewport={"width": 1600, "height": 1000})
            expect.set_options(timeout=60_000)
            page.goto(link, timeout=120_000)
            expect(page.get_by_text("Most accurate: devices=").first).to_be_visible()
            side_by_side = page.get_by_role("link", name="The trials side by side").evaluate("link => link.href")
            assert side_by_side.partition("#")[2] in printed
            page.goto(page.get_by_role("link", name="The report").evaluate("link => link.href"))
            report = page.frame_locator("iframe").first
            expect(report.locator("#answer")).to_contain_text("Most accurate")
            expect(report.locator("#speedup svg")).to_be_visible()
            page.goto(side_by_side)
            for name in ("devices=1 batch=16 lr=0.1", "devices=2 batch=16 lr=0.2", "scaling_efficiency"):
                expect(page.get_by_text(name).first).to_be_visible()
    finally:
        kill_tree(server)
