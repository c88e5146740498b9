"""The example notebook on a real kernel, with a few more cells that edit its code and resume."""

import json

import psutil
import pytest

from tests.support.helpers import ROOT, until

RAYLETS = "[each.pid for each in __import__('psutil').Process().children() if each.name() == 'raylet']"
RESUME = (
    'raydp.sweep(raydp.Job(workload=build(width=128), name="wider", lr=0.1, **common), resume=True).trials[0].run_id'
)


@pytest.mark.slow
def test_the_example(tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.setenv("RAYDP_HOME", str(tmp_path / "home"))
    notebook = nbformat.read(ROOT / "jobs/notebook.ipynb", 4)
    definitions, shown = notebook.cells[1].source, notebook.cells[3]
    notebook.cells.insert(4, nbformat.v4.new_code_cell(f"seen = {{'first': {RAYLETS}}}"))
    more = [
        f"{definitions}\n\nseen |= {{'second': {RAYLETS}, 'run': wider.trials[0].run_id, 'same code': {RESUME}}}",
        f"{definitions.replace('ReLU', 'Tanh')}\n\nseen['other code'] = {RESUME}",
        "import json, ray\nprint(json.dumps(seen | {'connected': ray.is_initialized()}))",
    ]
    notebook.cells += map(nbformat.v4.new_code_cell, more)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    page = shown.outputs[-1].data["text/html"]
    assert "<th>validation auc</th>" in page and "Best: devices=" in page and page.count("<img") == 2
    assert "raydp.Job(name=&#39;build&#39;, workload=build," in page
    seen = json.loads(notebook.cells[-1].outputs[-1].text)
    assert len(seen["first"]) == 1 and seen["first"] == seen["second"] and not seen["connected"]
    assert seen["same code"] == seen["run"] != seen["other code"]
    until(lambda: not psutil.pid_exists(seen["first"][0]) or psutil.Process(seen["first"][0]).status() == "zombie", 60)
