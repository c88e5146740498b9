import contextlib
import json

import pytest

from raydp.cli import app


@pytest.fixture
def raydp(capfd, tmp_path):
    """Runs a command in this process, where it has the shared replicas and nothing to import."""

    def run(*words, status=0):
        capfd.readouterr()
        with contextlib.chdir(tmp_path):
            found = app(list(map(str, words)), standalone_mode=False)
        out, err = capfd.readouterr()
        assert (found or 0) == status, err
        return err if status == 2 else json.loads(out) if "--json" in words else out

    return run
