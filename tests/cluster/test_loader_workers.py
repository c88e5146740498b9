import gc
import os
import subprocess
import sys

import pytest
import torch

from raydp.core.events import TrialFinished
from raydp.core.settings import Settings
from raydp.training.devices import Device
from raydp.training.loaded_workload import LoadedWorkload
from tests.support.helpers import ROOT
from tests.support.models import streams
from tests.training.test_streams import events_of

RECORDS = f"{ROOT}/tests/support/models/records.py:build"


def test_workers_that_inherit_an_open_file_read_the_right_records(sweep):
    trials = sweep(workload=RECORDS, sweep={"loader_workers": [0, 3]}).trials
    assert trials[0].metrics["test_loss"] == trials[1].metrics["test_loss"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", ["index 7", "the record is damaged", "in __getitem__"]),
        ("collate", ["The collate function failed", "in collate"]),
        ("crash", ["index 7", "in __getitem__"]),
        pytest.param("hang", ["made no progress", "index 7", "in __getitem__"], marks=pytest.mark.slow),
    ],
)
def test_a_fault_in_a_worker_shows_the_users_line_and_the_sample(sweep, fault, words):
    limits = {"timeout_seconds": 20, "max_restarts": 0} if fault == "hang" else {}
    (trial,) = sweep(workload=RECORDS, args={"fault": fault}, loader_workers=2, batch_size=2, **limits).trials
    assert trial.status == "failed" and "_utils/fetch.py" not in trial.reason
    assert [word for word in (*words, 'records.py", line', "loader_workers=0") if word not in trial.reason] == []


class LikeGpuGarbage:
    """Is part of a cycle, and like a CUDA tensor or event, ends a forked process that frees it."""

    def __init__(self):
        self.cycle, self.owner = self, os.getpid()

    def __del__(self):
        if os.getpid() != self.owner:
            os._exit(1)


def collecting(samples):
    if torch.utils.data.get_worker_info():
        assert gc.isenabled()
        gc.collect()
    return torch.utils.data.default_collate(samples)


@pytest.mark.parametrize("train", [streams.Counting(), [*streams.Counting(20)]], ids=["stream", "list"])
def test_a_worker_frees_none_of_the_replicas_garbage(monkeypatch, train):
    def fork(fork=os.fork):
        LikeGpuGarbage()
        return fork()

    monkeypatch.setattr(os, "fork", fork)
    loaded = LoadedWorkload(streams.workload(train, collate=collecting), Device(1), workers=1)
    assert isinstance(events_of(loaded, Settings(batch_size=10, steps=2))[-1], TrialFinished) and gc.isenabled()


FORKS_BY_ITSELF = """
import gc, os
from raydp.training.forks import protect_forks
os.register_at_fork(after_in_child=lambda: gc.isenabled() and os._exit(1))  # as others', it runs first and may collect
protect_forks()
if not (child := os.fork()):
    os._exit(not (gc.isenabled() and gc.get_freeze_count()))
assert os.waitpid(child, 0)[1] == 0 and gc.isenabled()
"""


def test_a_fork_by_the_users_own_code_cannot_collect_before_it_has_set_the_garbage_aside():
    assert subprocess.run([sys.executable, "-c", FORKS_BY_ITSELF]).returncode == 0
