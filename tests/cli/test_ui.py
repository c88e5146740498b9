"""`raydp ui`, and the link into it that a sweep prints."""

import json
import re
import shutil
import subprocess
import urllib.request

import psutil
import pytest

from tests.support.helpers import TOY, command, until
from tests.support.servers import answers, free_port, kill_tree

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ui(client):
    """The process of `raydp ui` on the tests' store, and its port."""
    port = free_port()
    server = psutil.Popen(command("ui", "--port", port), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        until(lambda: answers(port))
        yield server, port
    finally:
        kill_tree(server)


def test_ui_serves_the_store_on_loopback(ui, sweep):
    server, port = ui
    pids = {process.pid for process in (server, *server.children(recursive=True))}
    connections = [each for each in psutil.net_connections() if each.pid in pids]
    assert {each.laddr for each in connections if each.status == "LISTEN"} == {("127.0.0.1", port)}
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/get?run_id={sweep().sweep_id}") as answer:
        assert json.load(answer)["run"]["info"]["status"] == "FINISHED"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_printed_link_shows_the_description_the_report_and_the_runs(ui, run_command, warm):
    from playwright.sync_api import expect, sync_playwright

    printed = run_command("sweep", "lenet", f"workload={TOY}", "batch_size=16", "accelerator=cpu", "name=in a browser")
    link = re.search(r"open (http\S+)", printed)[1].replace(":5000/", f":{ui[1]}/")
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
