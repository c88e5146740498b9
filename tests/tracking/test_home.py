"""Homes that are new, broken, oddly named, copied or read-only."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys

import pytest
import sqlalchemy
from mlflow import MlflowClient

import raydp
from raydp.core.formats import NewerFormatError
from raydp.tracking.experiments import named_experiment
from raydp.tracking.outbox import Outbox
from raydp.tracking.recovery import recover
from raydp.tracking.relocation import update_artifact_locations
from raydp.tracking.store import Store
from tests.release.conftest import EXPECTED, RELEASE
from tests.support.helpers import command
from tests.support.scripted import ScriptedExecutor

KILLED = "3256c898963b4654a694223a6ca0aeb8"
GRID = EXPECTED["reports"]["grid"]
ONE, OTHER = (trial["run_id"] for trial in GRID["trials"][:2])
READERS = [
    ["report", "grid"],
    ["predict", "grid", "--devices", "4"],
    ["compare", ONE, OTHER, "--threshold", "99%"],
    ["sweep", RELEASE / "project/grid.yaml", "--dry-run"],
]
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="mounts a folder")


@pytest.fixture
def copied(new_home):
    """A home from another machine, with a sweep whose driver was killed before it had delivered anything."""
    shutil.unpack_archive(RELEASE / "home.tar.xz", new_home)
    return new_home


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if "reports" not in path.parts}


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


@contextlib.contextmanager
def interrupted_at(word):
    """Presses Ctrl-C when MLflow is about to run a statement with `word` in it."""

    def press(connection, cursor, statement, *_):
        if word in statement:
            raise KeyboardInterrupt

    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", press)
    try:
        yield
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", press)


def test_ctrl_c_while_the_database_is_made_leaves_none(new_home):
    with interrupted_at("DROP TABLE metrics"), pytest.raises(KeyboardInterrupt):
        Store()
    assert not (new_home / "mlflow.db").exists()


def test_a_half_made_database_is_made_anew(new_home, tmp_path, run_command):
    with interrupted_at("DROP TABLE metrics"), pytest.raises(sqlalchemy.exc.PendingRollbackError):
        MlflowClient(f"sqlite:///{tmp_path}/half.db")
    new_home.mkdir()
    shutil.copy(tmp_path / "half.db", new_home / "mlflow.db")
    assert "There are no results" in run_command("report", status=2)
    assert named_experiment(Store(), "works")


@pytest.mark.parametrize("damage", ["UPDATE alembic_version SET version_num = 'x'", "DELETE FROM experiments", None])
def test_a_broken_database_that_may_hold_runs_is_never_replaced(copied, damage):
    path = copied / "mlflow.db"
    if damage:
        execute(path, damage)
    else:
        path.write_bytes(bytes(100) + path.read_bytes()[100:])
    before = path.stat().st_ino
    with contextlib.suppress(raydp.InputError):
        Store()
    assert path.stat().st_ino == before and ONE.encode() in path.read_bytes()


def test_everything_stays_inside_a_home_with_an_odd_name(sweep, run_command, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDP_HOME", str(odd := tmp_path / "a%20b?c=d #é"))
    result = sweep(executor=ScriptedExecutor)
    assert run_command("report", "--json")["trials"][0]["run_id"] == result.trials[0].run_id
    assert list(tmp_path.iterdir()) == [odd] and (odd / "mlflow.db").exists() and list(odd.rglob("trial.json"))


@pytest.mark.parametrize(("name", "stray"), [("a%20b", "a b/mlflow.db"), ("a?b", "a")])
def test_a_database_that_a_release_put_outside_the_home_is_found(copied, run_command, monkeypatch, name, stray):
    monkeypatch.setenv("RAYDP_HOME", str(odd := copied.rename(copied.with_name(name))))
    update_artifact_locations()
    (odd.parent / stray).parent.mkdir(exist_ok=True)
    (odd / "mlflow.db").rename(odd.parent / stray)
    assert run_command("compare", ONE, OTHER, "--json", status=None)["loss"]["verdict"] == "match"
    assert Store().named_sweep("grid").info.run_id == GRID["sweep_id"] and (odd / "mlflow.db").exists()


def test_reading_changes_nothing(copied, run_command):
    before = contents(copied)
    for words in READERS:
        assert run_command(*words, "--json")
        assert contents(copied) == before, words


def test_a_report_has_the_results_that_still_wait_for_mlflow(copied, run_command):
    (trial,) = run_command("report", "killed", "--json")["trials"]
    assert trial["status"] == "finished" and list(copied.glob("outbox/*/*/trial.json"))


def test_a_database_from_an_older_mlflow_is_not_upgraded_by_reading(copied, run_command):
    execute(copied / "mlflow.db", "DROP TABLE model_version_tags; UPDATE alembic_version SET version_num = 'old'")
    before = contents(copied)
    assert "another version of MLflow" in run_command("report", status=2) and contents(copied) == before


def kill_a_writer(path):
    script = (
        "import os, sqlite3, sys\n"
        "database = sqlite3.connect(sys.argv[1])\n"
        "database.executescript('PRAGMA cache_size = 1; BEGIN; DELETE FROM metrics; DELETE FROM tags;')\n"
        "os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
    assert path.with_name("mlflow.db-journal").exists()


def test_a_transaction_that_a_killed_writer_left_is_undone_in_a_copy(copied, run_command):
    kill_a_writer(copied / "mlflow.db")
    before = contents(copied)
    assert run_command(*READERS[2], "--json")["loss"]["steps"] == 30 and contents(copied) == before


@pytest.mark.slow
@as_root
@pytest.mark.parametrize("words", READERS, ids=lambda words: words[0])
def test_a_read_only_home(copied, tmp_path, words):
    script = 'mount --bind "$RAYDP_HOME" "$RAYDP_HOME" && mount -o remount,bind,ro "$RAYDP_HOME" && exec "$@"'
    line = ["unshare", "--mount", "sh", "-c", script, "sh", *command(*words, "--json")]
    done = subprocess.run(line, capture_output=True, text=True, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result.get("estimate", True) and os.path.isfile(result.get("report", __file__))


@pytest.mark.slow
@as_root
def test_a_disk_that_fills_while_the_database_is_made(new_home):
    new_home.mkdir()
    script = """mount -t tmpfs -o size=300k none "$RAYDP_HOME"; "$@"; echo status $?
        mount -o remount,size=9m "$RAYDP_HOME"; "$@" >&2; echo status $?"""
    line = ["unshare", "--mount", "sh", "-c", script, "sh", *command("import", RELEASE / "project/nccl.log")]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.stdout == "status 1\nstatus 0\n" and "No space left on device" in done.stderr, done.stderr


def test_an_outbox_with_a_newer_format_is_left_whole_and_holds_nothing_up(copied, run_command, caplog):
    entry = copied / "outbox" / KILLED / "000000014.json"
    entry.write_text(json.dumps(json.loads(entry.read_text()) | {"format": 99}))
    before = contents(entry.parent)
    recover(store := Store())
    assert "a newer raydp wrote" in caplog.text and contents(entry.parent) == before
    assert store.sweep_by_id(KILLED).info.status == "RUNNING"
    with pytest.raises(NewerFormatError):
        Outbox(KILLED)
    assert run_command("report", "grid", "--json")["sweep_id"] == GRID["sweep_id"]


def test_stray_files_in_an_outbox_are_set_aside(copied, caplog):
    folder = copied / "outbox" / KILLED
    (folder / "1 (copy).json").write_text("[]")
    (folder / "folder.json").mkdir()
    recover(store := Store())
    assert caplog.text.count("is damaged") == 2 and store.sweep_by_id(KILLED).info.status == "KILLED"
