import contextlib

import pytest

from tests.support.servers import MlflowServer


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with contextlib.closing(MlflowServer(tmp_path_factory.mktemp("server"))) as server:
        yield server


@pytest.fixture
def new_home(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDP_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
