"""The files that commit fd5a75a wrote. They are never edited: every later release has to read them."""

import json
import shutil
from pathlib import Path

import pytest

RELEASE = Path(__file__).with_name("fd5a75a")
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A copy of the job files and the workload, as the working directory."""
    shutil.copytree(RELEASE / "project", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def old_home(tmp_path, monkeypatch):
    """A copy of the release's RAYDP_HOME, in use for this test."""
    shutil.unpack_archive(RELEASE / "home.tar.xz", tmp_path / "home")
    monkeypatch.setenv("RAYDP_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
