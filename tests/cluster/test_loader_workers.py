import pytest

from tests.support.helpers import ROOT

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
