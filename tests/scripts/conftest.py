import pytest

import raydp
from raydp.tracking.store import Store


@pytest.fixture
def sweep(warm, request, tmp_path, monkeypatch):
    """Sweeps a command from an empty folder, under the test's name. `text` becomes the file `train.py` there."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")

    def run(text=None, resume=False, **keys):
        if text:
            (tmp_path / "project/train.py").write_text(text)
        defaults = {"name": request.node.name, "accelerator": "cpu", "command": "train.py"}
        return raydp.sweep(raydp.Job(**defaults | keys), resume=resume)

    return run


@pytest.fixture
def stored():
    """Returns a file of a trial's run, as text. By default it is the output of rank 0."""

    def read(trial, name="output/rank-0.log"):
        store = Store()
        return store.artifact(store.find_run(trial.run_id), name).decode()

    return read
